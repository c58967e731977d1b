"""A pool's workers on this machine: a `WorkerGroup`, and which definitions each worker holds."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from gpupool._ipc.descriptors import Descriptor
from gpupool._pool.direct_call import LentWorker
from gpupool._pool.protocol import FORGET, REPLAYS, WORK, Report
from gpupool._pool.source import Events, Probe
from gpupool._serialize.bundles import Pickled
from gpupool._serialize.definitions import Definition, PackedDefinition
from gpupool._spawn import relay, stack_dumps
from gpupool._spawn.launcher import Launcher
from gpupool._workers.group import StartFailure, State, Worker, WorkerGroup
from gpupool._workers.progress_page import CLAIMED
from gpupool._workers.status import resident_memory


class LocalWorkers:
    """A `WorkerSource`. The thread that holds a lent worker also uses `send`, for that worker alone."""

    batch_seconds = 0.002
    is_local = True
    group: WorkerGroup
    wake: Callable[[], object] = int

    def __init__(self, launcher: Launcher, deliver: Callable[[int, Any], object] = relay.deliver) -> None:
        self._launcher, self._deliver = launcher, deliver
        self.devices: Sequence[Any] = [launcher.gpus_of(index) for index in range(launcher.count)]
        self.prepare_call: Callable[[], bool] = launcher.levels.refresh
        self.script_state = launcher.script_state
        self._held: dict[int, set[int]] = {}
        self._to_inspect: list[Worker] = []
        self._lent: int | None = None
        self._to_forget: collections.deque[Sequence[tuple[int, bool]]] = collections.deque()
        """For the lent worker, whose holder passes them on."""

    def open(self, body: Pickled, replays: Sequence[Pickled], events: Events) -> None:
        self._body, self._replays, self._events = body, replays, events
        self.group = WorkerGroup(self._launcher, body, self, self._deliver)
        self.wake = self.group.wake

    def wait(self, timeout: float | None) -> None:
        group = self.group
        group.dispatch(group.poll(0 if self._to_inspect else timeout))
        while self._to_inspect:
            worker = self._to_inspect.pop()
            if worker.page:
                claimed = worker.page.words[CLAIMED]
                group.read_all(worker)
                self._read_journal(worker, claimed)
                self._events.on_inspected(worker.index, claimed)

    def _read_journal(self, worker: Worker, claimed: int) -> None:
        first, outcomes = worker.page.journal(claimed) if worker.page else (0, [])
        if outcomes:
            self._events.on_results(worker.index, Report(first, outcomes, False, 0.0, 0, False, 0))

    # What the group reports (see `group.Owner`)

    def on_start(self, worker: Worker) -> None:
        index, pickles = worker.index, (self._body, *self._replays)
        self._held[index] = set().union(*map(Pickled.definition_ids, pickles))
        gpus = self._launcher.visible_uuids(self.devices[index])
        self.group.send(index, REPLAYS, [pickled.bundle(gpus) for pickled in self._replays])

    def on_ready(self, worker: Worker, message: None) -> None:
        self._events.on_ready(worker.index)

    def on_message(self, worker: Worker, kind: int, message: Any) -> None:
        self._events.on_results(worker.index, Report(*message))

    def on_exit(self, worker: Worker) -> None:
        claimed = worker.page.words[CLAIMED] if worker.page else 0
        self._read_journal(worker, claimed)
        self._events.on_exit(worker.index, claimed, worker.child.death(), worker.child.timed_out)

    def on_start_failure(self, failure: StartFailure) -> None:
        self._events.on_start_failure(failure)

    # What the driver asks for

    def launch(self, slot: int) -> None:
        self.group.start(slot)

    def send(self, slot: int, work: tuple[Any, ...], definitions: Sequence[Definition]) -> None:
        if self._to_forget and slot == self._lent:
            self._catch_up(slot)
        held, lacking = self._held[slot], []
        for definition in definitions:
            if definition.id not in held:
                gpus = self._launcher.visible_uuids(self.devices[slot]) if definition.adapt else None
                lacking.append(definition.pack_for(gpus))
                held.add(definition.id)
        self.send_packed(slot, work, lacking)

    def send_packed(self, slot: int, work: tuple[Any, ...], definitions: list[PackedDefinition]) -> None:
        group = self.group
        if work[-1] is not None:
            group.enforce_deadlines(work[-1])
        group.workers[slot].revoke(0)  # it is sent nothing while it holds a revoked task
        group.send(slot, WORK, (work, list(map(tuple, definitions))))  # plain tuples are quicker to pickle

    def forget(self, definitions: Sequence[tuple[int, bool]]) -> None:
        for slot in self._held:
            if slot == self._lent:
                self._to_forget.append(definitions)
            else:
                self._forget(slot, definitions)

    def _forget(self, slot: int, definitions: Sequence[tuple[int, bool]]) -> None:
        held = self._held[slot]
        if dropped := [entry for entry in definitions if entry[0] in held]:
            held.difference_update(definition_id for definition_id, _ in dropped)
            self.group.send(slot, FORGET, dropped)

    def _catch_up(self, slot: int) -> None:
        while self._to_forget:
            self._forget(slot, self._to_forget.popleft())

    def lend(self, slot: int, next_number: int) -> LentWorker | None:
        worker = self.group.workers[slot]
        if worker.is_backlogged or worker.state is not State.READY:
            return None
        self.group.detach(worker)
        self._lent = slot
        return LentWorker(worker, functools.partial(self.send, slot), next_number)

    def take_back(self, lent: LentWorker) -> None:
        worker, self._lent = lent.worker, None
        self.group.attach(worker)
        if lent.is_sound:
            self._catch_up(worker.index)
            self.group.handle(worker, lent.unread)
        else:
            self._to_forget.clear()
            self.group.kill(worker.index, unheard=True)

    def revoke(self, slot: int, below: int) -> None:
        self.group.workers[slot].revoke(below)

    def inspect(self, slot: int) -> None:
        self._to_inspect.append(self.group.workers[slot])

    def retire(self, slot: int) -> None:
        self.group.retire(slot)

    def kill(self, slot: int) -> None:
        self.group.kill(slot)

    def where(self, slot: int) -> dict[str, Any]:
        return self.group.workers[slot].child.where()

    def probe(self, slot: int, with_stack: bool) -> Probe | None:
        worker = self.group.workers.get(slot)
        if worker is None or worker.state is State.ENDED or (pid := worker.child.pid) is None:
            return None
        if not (with_stack and worker.child.crash_log):
            return lambda deadline: (resident_memory(pid), "")
        crash_log = Descriptor(os.dup(worker.child.crash_log.fileno()))  # the worker's own closes when it ends
        stack_dumps.request(pid)
        return lambda deadline: (resident_memory(pid), stack_dumps.collect(pid, crash_log.fileno(), deadline))

    def close(self) -> None:
        if hasattr(self, "group"):
            self.group.stop()
        self._to_inspect.clear()
        for name in "_body", "_events", "wake":
            vars(self).pop(name, None)
