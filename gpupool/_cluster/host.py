"""The Ray actor: it holds one slot's GPU, and passes commands and events between the driver and a local worker.

The driver has at most one `exchange` under way, and only that call touches the worker, so events stay in order.
Commands that come up meanwhile arrive by `post`, on another thread. Ray may reorder calls, so each is numbered.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any

import ray

from gpupool._cluster import remote_worker
from gpupool._cluster.demand import Demand
from gpupool._cluster.origin import NodeLauncher, Origin
from gpupool._cluster.protocol import Command, Event, Reply, all_portable, decode, encode, portable
from gpupool._devices.inventory import VISIBILITY
from gpupool._errors import WorkerDiedError, WorkerStartError
from gpupool._ipc.channel import Kind
from gpupool._pool.local import LocalWorkers
from gpupool._pool.policy import SETTLE
from gpupool._pool.protocol import FORGET, Report, Work
from gpupool._serialize.bundles import Bundle, Pickled
from gpupool._serialize.definitions import PackedDefinition
from gpupool._shm import leases, segments
from gpupool._workers.group import StartFailure
from gpupool._workers.progress_page import CLAIMED

THREADS = 4
"""One each for `exchange`, `post`, `probe` and `close`."""

_HEAD_START = 1.0
_PROBE_SECONDS = 1.0


def version() -> str:
    return str(sys.modules["gpupool"].__version__)


def _fetch(stored: Any) -> Any:
    return ray.get(stored) if isinstance(stored, ray.ObjectRef) else stored


class _Replay(Pickled):
    """Pickled in the user's process, which also keeps track of the definitions that the worker holds."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self.definitions = bundle, {}

    def bundle(self, receiver_gpus: Collection[str] | None) -> Bundle:
        return self._bundle


class _Slot:
    """Carries out the driver's commands on `LocalWorkers` with one worker, and collects their events for it."""

    def __init__(self, launcher: NodeLauncher, slot: int, events: list[tuple[Any, ...]]) -> None:
        self.source = LocalWorkers(launcher, lambda *message: events.append((Event.RELAYED, *message)))
        self._launcher, self._slot, self._events = launcher, slot, events
        self._replays: list[Pickled] = []
        self._is_ready = False
        self._batches = self._first_number = self._inspection = 0
        self._revoked_at = 0.0

    @property
    def is_idle(self) -> bool:
        return self._is_ready and not self._batches

    def execute(self, command: Command, *arguments: Any) -> None:
        if command == Command.LAUNCH:
            self._launch(*arguments)
        elif command == Command.LOG_LEVELS:
            [self._launcher.levels.levels] = arguments
        elif command == Command.FORGET:
            self.source.group.send(self._slot, FORGET, *arguments)
        elif command in (Command.RETIRE, Command.KILL):
            self._is_ready = False
            (self.source.retire if command == Command.RETIRE else self.source.kill)(self._slot)
        elif not self._is_ready:  # the driver had not heard yet that the worker has ended
            return
        elif command == Command.WORK:
            self._work(*arguments)
        elif command == Command.REVOKE:
            self._revoke(*arguments)
        else:
            self._inspect(*arguments)

    def _launch(self, body: Any, replays: Sequence[Any]) -> None:
        self._replays[:] = [_Replay(_fetch(replay)) for replay in replays]
        if not hasattr(self.source, "group"):
            serializer = self._launcher.options.serializer
            pickled = Pickled((remote_worker.main, (_fetch(body), serializer)), {}, "cloudpickle")
            self.source.open(pickled, self._replays, self)
        self.source.launch(self._slot)

    def _work(self, fields: tuple[Any, ...], definitions: Sequence[PackedDefinition | Any]) -> None:
        if not self._batches:
            self._first_number = Work(*fields).first
        self._batches += 1
        self.source.send_packed(self._slot, fields, list(map(_fetch, definitions)))

    def _revoke(self, below: int) -> None:
        # A revocation can catch up with a batch that was slow to cross. Were that turned away whole, it would be
        # sent again, just as slowly, for ever.
        worker, deadline = self.source.group.workers[self._slot], time.monotonic() + _HEAD_START
        while self._batches and worker.page and time.monotonic() < deadline:
            if worker.page.words[CLAIMED] >= self._first_number:
                break
            self.source.wait(SETTLE)
        worker.revoke(below)
        self._revoked_at = time.monotonic()

    def _inspect(self, number: int) -> None:
        time.sleep(max(0.0, self._revoked_at + SETTLE - time.monotonic()))  # the two may have arrived together
        self._inspection = number
        self.source.inspect(self._slot)
        self.source.wait(0)  # now, before a later command can set the worker going again

    # See `source.Events`

    def on_ready(self, slot: int) -> None:
        self._is_ready = True
        self._events.append((Event.READY, self.source.where(slot)["pid"]))

    def on_results(self, slot: int, report: Report) -> None:
        self._batches -= report.final
        if not report.all_inline:
            report = report._replace(outcomes=all_portable(report.outcomes))
        self._events.append((Event.RESULTS, *report))

    def on_inspected(self, slot: int, claimed: int) -> None:
        self._events.append((Event.INSPECTED, self._inspection, claimed))

    def on_exit(self, slot: int, claimed: int, death: WorkerDiedError, timed_out: bool) -> None:
        self._is_ready, self._batches = False, 0
        self._events.append((Event.EXITED, claimed, death, timed_out))
        segments.trim(0)

    def on_start_failure(self, failure: StartFailure) -> None:
        self._events.append((Event.START_FAILED, failure.where.get("pid"), portable(failure.cause)))


class Host:
    def __init__(self) -> None:
        self._calls: dict[int, Sequence[tuple[Any, ...]]] = {}
        self._executed = 0
        self._events: list[tuple[Any, ...]] = []
        self._worker: _Slot | None = None
        self._lock = threading.Lock()
        self._closing = False

    def exchange(self, call: Any) -> Any:
        """Carry out a call's commands, wait for events, and return a `Reply`. Both cross encoded."""
        self._calls.update([decode(call)])
        with self._lock:
            try:
                self._serve()
            except Exception as error:
                self._events.append(
                    (Event.HOST_FAILED, error.__cause__ if isinstance(error, WorkerStartError) else error)
                )
            events = [(int(kind), *details) for kind, *details in self._events]
            self._events.clear()
            return encode(tuple(Reply(events, self._executed if self._worker and self._worker.is_idle else None)))

    def post(self, call: Any) -> None:
        """Leave commands for the exchange that is under way, or else for the next."""
        self._calls.update([decode(call)])
        if self._worker:
            self._worker.source.wake()

    def probe(self, slot: int, with_stack: bool) -> tuple[int | None, str]:
        """The worker's memory and stack. It changes nothing here, so it may run during an `exchange`."""
        with contextlib.suppress(OSError):  # the worker has just ended
            source = self._worker.source if self._worker else None
            if source and hasattr(source, "group") and (probe := source.probe(slot, with_stack)):
                return probe(time.monotonic() + _PROBE_SECONDS)
        return None, ""

    def close(self) -> None:
        """Kill the worker and all that it started, before Ray gives the GPU to anyone else."""
        self._closing = True
        if self._worker:
            self._worker.source.wake()
        with self._lock:
            if self._worker:
                self._worker.source.close()

    def _serve(self) -> None:
        while not self._closing:
            while self._executed in self._calls:
                self._execute(self._calls.pop(self._executed))
                self._executed += 1
            if self._events or self._worker is None:
                return
            holds_memory = segments.holds_any() or leases.holds_any()
            began = time.monotonic()
            self._worker.source.wait(segments.IDLE_SECONDS if holds_memory else None)
            if time.monotonic() - began >= segments.IDLE_SECONDS:
                segments.trim()
                leases.trim(everything=True)

    def _execute(self, commands: Sequence[tuple[Any, ...]]) -> None:
        for command, *arguments in commands:
            if command == Command.BEGIN:
                self._begin(*arguments)
            elif self._worker:
                self._worker.execute(command, *arguments)

    def _begin(self, users_version: str, slot: int, stored: Any) -> None:
        context = ray.get_runtime_context()
        node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        gpus = tuple(map(str, context.get_accelerator_ids().get("GPU", ())))
        self._events.append((Event.PLACED, node["NodeID"], node["NodeManagerAddress"], gpus))
        if users_version != version():
            raise ImportError(f"this node has gpupool {version()}, not {users_version}. Install the same everywhere")
        origin: Origin
        demand: Demand
        origin, demand = _fetch(stored)
        os.environ[VISIBILITY] = ",".join(gpus)
        if os.environ.get("OMP_NUM_THREADS") == "1":  # Ray's doing, which would pass for the user's
            del os.environ["OMP_NUM_THREADS"]
        options = origin.apply_on_node(keep_directory=bool(context.runtime_env.get("working_dir")))
        threads = demand.threads(node["Resources"])
        launcher = NodeLauncher(
            origin, options, count=demand.workers, gpus=gpus, sharers=demand.sharers, threads=threads
        )
        if gpus and not launcher.gpus_of(slot):
            why = f"the {options.backend.name} installed there is a CPU-only build" if options.backend else ""
            why = why if launcher.placement.hides_gpus else "its NVIDIA driver does not show them"
            notice = f"Ray counts GPUs on node {node['NodeManagerAddress']}, but {why}, so its workers use the CPU."
            self._events.append((Event.RELAYED, Kind.NOTICE, notice))
        self._worker = _Slot(launcher, slot, self._events)
