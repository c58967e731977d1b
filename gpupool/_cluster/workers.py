"""A pool's workers as Ray actors. The driver's thread owns all of it: Ray's threads only put answers in one queue.

A slot's actor outlives its workers, so a replacement gets the same GPU. If the actor itself is lost, the slot
asks Ray for another, and waits for room while the other slots go on.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import ray

from gpupool._cluster import demand, errors, host
from gpupool._cluster.connection import Connection, connection_lock
from gpupool._cluster.link import Answer, Link
from gpupool._cluster.origin import Origin
from gpupool._cluster.protocol import Command, Event, Reply, all_portable, decode
from gpupool._cluster.store import Store
from gpupool._errors import warn_once
from gpupool._options import WorkerOptions
from gpupool._pool.direct_call import LentWorker
from gpupool._pool.protocol import Report, Work
from gpupool._pool.source import ClusterEvents, Probe
from gpupool._serialize import failures
from gpupool._serialize.bundles import Pickled
from gpupool._serialize.definitions import Definition
from gpupool._serialize.packer import Reach
from gpupool._spawn import relay
from gpupool._spawn.launcher import plugins_for

PLACEMENT_SECONDS = 60.0
_INSTALL_SECONDS = 600.0  # Ray's own limit for building a runtime environment
_CLOSE_SECONDS = 15.0
_REVIEW_SECONDS = 1.0
_IDLE_FLUSH_SECONDS = 0.05

_open: weakref.WeakSet[RayWorkers] = weakref.WeakSet()
os.register_at_fork(after_in_child=_open.clear)


def _live_nodes() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


class RayWorkers:
    batch_seconds = 0.01
    is_local = False

    def __init__(self, address: str, options: WorkerOptions, workers: int | None) -> None:
        demand.check_options(options)
        plugins = plugins_for(options, Reach.CLUSTER)
        origin, self.script_state = Origin.capture(options, plugins), plugins.script_state
        with connection_lock:
            self._connection = Connection(address)
            self._demand = demand.plan(options, workers, list(_live_nodes().values()))
            self._origin: Any = ray.put((origin, self._demand))
            installs = ray.get_runtime_context().runtime_env.keys() & {"pip", "uv", "conda", "image_uri"}
        self.devices: Sequence[Hashable] = [None] * self._demand.workers  # until Ray has chosen
        resources = {"num_cpus": 0, f"num_{self._demand.resource.lower()}s": self._demand.amount}
        # Ray's record of each call costs time, and would show batches, not tasks.
        self._actors: Any = _Actor.options(
            max_concurrency=host.THREADS, max_restarts=0, enable_task_events=False, **resources
        )
        self._patience = PLACEMENT_SECONDS + (_INSTALL_SECONDS if installs else 0)
        self._store = Store()
        self._levels = relay.LevelWatch()
        self.prepare_call: Callable[[], bool] = self._levels.refresh
        self._links: dict[int, Link] = {}
        self._answers: queue.SimpleQueue[Answer | None] = queue.SimpleQueue()
        self.wake: Callable[[], object] = functools.partial(self._answers.put, None)
        self._flush_at: dict[Link, float] = {}
        self._new: list[Link] = []
        self._was_ready: set[int] = set()
        self._review_at = time.monotonic() + _REVIEW_SECONDS
        self._without_room = 0
        self._must_leave = False
        self._closed = threading.Event()
        _open.add(self)

    def open(self, body: Pickled, replays: Sequence[Pickled], events: ClusterEvents) -> None:
        self._body, self._replays, self._events = body, replays, events

    def wait(self, timeout: float | None) -> None:
        now, events = time.monotonic(), self._events
        with connection_lock:
            self._check_connection()
            self._store.sweep()
            for link in [link for link, due in self._flush_at.items() if due <= now]:
                del self._flush_at[link]
                link.flush()
        while self._new:
            events.on_placed(self._new.pop().slot, None, found_room=False)
        left = min(self._flush_at.values(), default=self._review_at) - now
        left = max(0, left if timeout is None else min(left, timeout))
        first = []
        with contextlib.suppress(queue.Empty):
            first.append(self._answers.get(timeout=left))
        with connection_lock:
            self._check_connection()
            self._on_answer(first.pop() if first else None, events)
            for _ in range(self._answers.qsize()):
                self._on_answer(self._answers.get_nowait(), events)
            if time.monotonic() >= self._review_at:
                self._review(events)
        if self._without_room:
            events.on_worker_missing(errors.worker_missing(self._without_room, self._demand))

    def _check_connection(self) -> None:
        if self._must_leave or not self._connection.is_open:
            raise errors.disconnected()

    def _on_answer(self, answer: Answer | None, events: ClusterEvents) -> None:
        if answer is None or self._links.get(answer[0].slot) is not answer[0]:
            return
        link, future = answer
        if (error := future.exception()) is not None:
            if fatal := errors.fatal_start_error(link, error):
                raise fatal
            self._lose(link, str(error), events)
        elif future.result() is not None:
            reply = Reply(*decode(future.result()))
            link.note(reply)
            self._flush_soon(link, _IDLE_FLUSH_SECONDS if link.is_idle else 0)
            for kind, *details in reply.events:
                self._report(link, kind, details, events)

    def _report(self, link: Link, kind: Event, details: list[Any], events: ClusterEvents) -> None:
        if kind == Event.RESULTS:
            events.on_results(link.slot, Report(*details))
        elif kind == Event.RELAYED:
            relay.deliver(*details)
        elif kind == Event.INSPECTED:
            number, claimed = details
            if number == link.inspections:  # an older one may predate tasks that have started since
                events.on_inspected(link.slot, claimed)
        elif kind == Event.PLACED:
            link.node, link.host, link.gpus = details
            self._without_room = max(0, self._without_room - 1)
            events.on_placed(link.slot, (link.node, link.gpus), found_room=True)
        elif kind == Event.READY:
            [link.pid] = details
            self._was_ready.add(link.slot)
            events.on_ready(link.slot)
        elif kind == Event.EXITED:
            claimed, death, timed_out = details
            death.gpus = link.gpus
            death.args = (death.args[0].replace("\n", f" on node {link.host}\n", 1),)
            events.on_exit(link.slot, claimed, death, timed_out)
        elif kind == Event.START_FAILED:
            link.pid, cause = details
            error = errors.cannot_start(link, cause if isinstance(cause, BaseException) else failures.restore(cause))
            events.on_cannot_start(link.slot, error, is_replacement=link.slot in self._was_ready)
        else:
            raise errors.cannot_start(link, *details)

    def _lose(self, link: Link, reason: str, events: ClusterEvents) -> None:
        if self._links.get(link.slot) is link:
            link.kill()  # it may only be out of reach
            events.on_lost(link.slot, errors.lost(link, reason))
            del self._links[link.slot]
            self._flush_at.pop(link, None)

    def _review(self, events: ClusterEvents) -> None:
        """Compare the workers that we have, and want, with the nodes that there are."""
        nodes, now = _live_nodes(), time.monotonic()
        self._review_at = now + _REVIEW_SECONDS
        for link in list(self._links.values()):
            if link.node is not None and link.node not in nodes:  # a large answer may have been lost with it
                self._lose(link, "Ray has marked the node as dead.", events)
        room, wanted = self._demand.room(list(nodes.values())), self._demand.workers
        overdue = sum(link.node is None and now - link.asked_at > self._patience for link in self._links.values())
        self._without_room = max(overdue, wanted - room)
        if self._without_room >= wanted:
            raise errors.no_room(self._demand, waited=self._patience if room else None)
        if self._without_room:
            warn_once(
                f"the cluster has no room for {self._without_room} of the pool's {wanted} workers. The others go on, "
                "and these will join them if room appears."
            )

    def _flush_soon(self, link: Link, delay: float) -> None:
        due = time.monotonic() + delay if delay else 0
        self._flush_at[link] = min(due, self._flush_at.get(link, due))

    def _command(self, link: Link, command: Command, *arguments: object) -> None:
        if link.log_levels is not self._levels.levels:
            link.log_levels = self._levels.levels
            link.add(Command.LOG_LEVELS, link.log_levels)
        link.add(command, *arguments)
        self._flush_at[link] = 0

    def launch(self, slot: int) -> None:
        body, replays = self._body, self._replays
        with connection_lock:
            self._check_connection()
            link = self._links.get(slot)
            if link is None:
                link = self._links[slot] = Link(slot, self._actors.remote(), self._answers.put)
                link.add(Command.BEGIN, host.version(), slot, self._origin)
                self._new.append(link)
            link.pid = None
            link.definitions = body.definition_ids().union(*map(Pickled.definition_ids, replays))
            self._command(link, Command.LAUNCH, self._store.bundle(body), [*map(self._store.bundle, replays)])

    def send(self, slot: int, fields: tuple[Any, ...], definitions: Sequence[Definition]) -> None:
        link, work, packed_definitions = self._links[slot], Work(*fields), []
        if missing := [definition for definition in definitions if definition.id not in link.definitions]:
            with connection_lock:
                self._check_connection()
                packed_definitions = [self._store.pack_for(definition) for definition in missing]
            link.definitions.update(definition.id for definition in missing)
        if not work.all_inline and type(work.items) is list:
            work = work._replace(items=all_portable(work.items))
        self._command(link, Command.WORK, tuple(work), packed_definitions)

    def forget(self, definitions: Sequence[tuple[int, bool]]) -> None:
        for link in self._links.values():
            if held := [entry for entry in definitions if entry[0] in link.definitions]:
                link.definitions.difference_update(definition_id for definition_id, _ in held)
                link.add(Command.FORGET, held)
                self._flush_soon(link, _IDLE_FLUSH_SECONDS)

    def lend(self, slot: int, next_number: int) -> LentWorker | None:
        return None

    def take_back(self, lent: LentWorker) -> None:
        raise AssertionError("a cluster lends no workers")

    def revoke(self, slot: int, below: int) -> None:
        self._command(self._links[slot], Command.REVOKE, below)

    def inspect(self, slot: int) -> None:
        link = self._links[slot]
        link.inspections += 1
        self._command(link, Command.INSPECT, link.inspections)

    def retire(self, slot: int) -> None:
        self._command(self._links[slot], Command.RETIRE)

    def kill(self, slot: int) -> None:
        self._command(self._links[slot], Command.KILL)

    def where(self, slot: int) -> dict[str, Any]:
        return self._links[slot].where()

    def probe(self, slot: int, with_stack: bool) -> Probe | None:
        link = self._links.get(slot)
        if link is None or link.node is None:
            return None
        with connection_lock:
            self._check_connection()
            answer = link.actor.probe.remote(slot, with_stack).future()

        def wait(deadline: float) -> Any:
            concurrent.futures.wait([answer], max(0.0, deadline - time.monotonic()))
            return answer.result() if answer.done() and not answer.exception() else (None, "")

        return wait

    def close(self) -> None:
        closing = []
        try:
            with connection_lock:
                if self._connection.is_open:  # otherwise Ray has ended the actors
                    closing = [link.actor.close.remote().future() for link in self._links.values() if link.node]
            deadline = time.monotonic() + _CLOSE_SECONDS
            while self._connection.is_open and time.monotonic() < deadline:
                if not concurrent.futures.wait(closing, timeout=_REVIEW_SECONDS).not_done:
                    break
            with connection_lock:
                if self._connection.is_open:
                    for link in self._links.values():
                        link.kill()
        finally:
            with connection_lock:
                for collection in closing, self._links, self._flush_at, self._new, self._store:
                    collection.clear()
                self._origin = None
                self._answers, self.wake = queue.SimpleQueue(), int
                for name in "_body", "_events":
                    vars(self).pop(name, None)
            _open.discard(self)
            self._closed.set()

    def leave(self) -> None:
        """From any other thread: have the driver stop, and wait for that."""
        self._must_leave = True
        self.wake()
        self._closed.wait(_CLOSE_SECONDS + 1)


_Actor: Any = ray.remote(host.Host)


@atexit.register  # after Ray's own, so that it runs while there is still a connection
def _leave_all() -> None:
    for workers in list(_open):
        workers.leave()
