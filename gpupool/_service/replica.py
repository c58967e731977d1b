"""What a replica does: take requests from its callers, run them in batches, and find the items that fail.

It never waits for a caller. While a batch runs, the numbers of its calls are in the progress page's journal, which
is how the callers learn who is suspect if the replica dies.
"""

from __future__ import annotations

import array
import contextlib
import dataclasses
import functools
import gc
import marshal
import mmap
import os
import resource
import select
import time
from collections.abc import Callable, Sequence
from typing import Any

from gpupool import _identity
from gpupool._errors import Error, as_death, describe
from gpupool._ipc.channel import Channel, Kind
from gpupool._ipc.descriptors import Descriptor, close_on_fork
from gpupool._serialize import failures
from gpupool._service import layouts, loads, protocol
from gpupool._service.backlog import Backlog, Request
from gpupool._service.model import Model
from gpupool._service.protocol import (
    ACCEPTED,
    ANSWER,
    DECIDED,
    FINGERPRINT,
    MEMORY,
    PREPARE,
    PREPARED,
    REPLIES,
    SPOILED,
)
from gpupool._shm import segments
from gpupool._spawn import cores
from gpupool._spawn.runtime import Runtime
from gpupool._workers.handler import LOAD_SECONDS, GpuFault, Handler
from gpupool._workers.progress_page import CLAIMED, JOURNAL, JOURNAL_FIRST

_SMALLER_SECONDS = 30.0  # how long batches stay small after running out of memory
_SPIN_SECONDS = 3e-4
_MOST_EVENTS = 1024
_NO_NEWS = [(-1, 0)]  # given no event at all, the loop would take the replica for idle, and free its shared memory

serving: str | None = None
"""In a replica, the name of its service."""


@dataclasses.dataclass(frozen=True)
class Settings:
    name: str
    max_batch: int
    max_wait: float
    timeout: float | None
    retries: int
    serializer: str


def main(
    runtime: Runtime,
    settings: Settings,
    initializer: Callable[..., object] | None,
    initargs: Sequence[object],
    collate: Callable[[list[Any]], Any] | None,
) -> None:
    global serving
    serving = settings.name
    with contextlib.suppress(OSError, ValueError):  # each calling thread of each process has a connection
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    _Replica(runtime, settings, functools.partial(initializer, *initargs) if initializer else None, collate).serve()


def _spare_cores() -> float:
    """This replica's share of the cores, or 0 if that is too few to spend any on polling."""
    share = min(len(os.sched_getaffinity(0)), cores.cgroup_quota()) / _identity.this.count
    return share if share >= 4 else 0


@dataclasses.dataclass(eq=False)
class _Connection:
    channel: Channel
    files: dict[int, memoryview] = dataclasses.field(default_factory=dict)
    is_backlogged: bool = False


class _Replica(Handler):
    def __init__(self, runtime: Runtime, settings: Settings, initialize: Any, collate: Any) -> None:
        super().__init__(runtime)
        self._settings, self._initialize, self._collate = settings, initialize, collate
        self._backlog = Backlog(settings.max_wait, by_layout=collate is None)
        self._connections: dict[int, _Connection] = {}
        self._max_batch = max(1, min(settings.max_batch, (len(self.page) - JOURNAL) // 8 - 1))  # the journal's room
        self._limit, self._limit_ends_at = self._max_batch, 0.0
        self._next: list[Request] = []
        self._made_early: tuple[list[Request], tuple[Any, int]] | None = None
        """The requests in `_next` and their batch, if it was made while the GPU ran the one before."""
        self._size_at_last_look = 0
        self._is_spoiled = self._has_warned = self._was_gap_short = False
        self.words[JOURNAL_FIRST] = 0

    def start(self) -> None:
        if self._initialize:
            self._initialize()
            self.exit_if_forked()
        self._generation, inlet, page, bundle = self.receive()
        self._inlet = close_on_fork(protocol.open_socket(inlet))
        self._load = loads.rows(page, _identity.this.count)[_identity.this.index]
        self._model = Model(self.runtime, bundle, self._collate, self._settings.serializer)
        self.runtime.results = layouts.FailurePacker(self._settings.serializer)
        self.watch(self._inlet.fileno(), self._accept)
        spare_cores = 0 if self._model.gpu is None else _spare_cores()
        self._may_spin = spare_cores > 0
        loads.reset(self._load, 0 if self._settings.max_wait else spare_cores)

    def handle(self, kind: int, message: Any) -> None:
        self.set_deadline(self._settings.timeout and self._settings.timeout + LOAD_SECONDS)
        if kind != PREPARE:
            self._model.decide(message)
            self.send(DECIDED)
            gc.collect()  # a hook puts a model in a cycle, and the collector is not moved by its GPU memory
            return
        self._journal([])
        failure = None
        try:
            self._model.prepare(message)
            self.check_health("The update")
        except BaseException as error:
            failure = self._capture(error)
        self.words[CLAIMED] = 0
        self.send(PREPARED, failure)

    # Callers

    def _accept(self) -> None:
        try:
            while accepted := protocol.accept(self._inlet):
                connection = self._connections[accepted[0].fileno()] = _Connection(accepted[0])
                self.watch(connection.channel.fileno(), functools.partial(self._attend, connection))
                connection.channel.send(ACCEPTED, self._generation, block=False)
                self._attend(connection)
        except EOFError:
            self.unwatch(self._inlet.fileno())

    def _attend(self, connection: _Connection) -> None:
        channel, now = connection.channel, time.monotonic()
        if connection.is_backlogged:
            self._set_backlogged(connection, not channel.flush(block=False))
        for kind, message in channel.read() or ():
            if kind == MEMORY:
                self._map(connection, *message)
                continue
            if kind == FINGERPRINT:
                self._send_fingerprint(connection)
                continue
            for number, layout, place, is_alone in message:
                room = None
                if type(place) is tuple:
                    if (file := connection.files.get(place[0])) is None:
                        error = Error("The replica could not map the item's memory. Check `ulimit -n` and `ulimit -v`.")
                        self._reply(connection, [(number, None, failures.capture(error, self.runtime.results))])
                        continue
                    place, room = file[place[1] : place[2]], file[place[2] : place[3]]
                self._backlog.add(Request(connection, number, layout, place, room, is_alone, now))
        if channel.closed:
            self.unwatch(channel.fileno())
            del self._connections[channel.fileno()]
            channel.close()
            self._backlog.discard(connection)

    def _map(self, connection: _Connection, number: int, file: Descriptor, size: int) -> None:
        with contextlib.suppress(OSError):  # the requests that need it fail
            connection.files[number] = segments.map_view(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def _send_fingerprint(self, connection: _Connection) -> None:
        self.set_deadline(self._settings.timeout and self._settings.timeout + LOAD_SECONDS)
        answer = self._model.fingerprint(self._initialize)
        self._set_backlogged(connection, not connection.channel.send(ANSWER, answer, block=False))

    def _reply(self, connection: _Connection, replies: list[tuple[int, Any, Any]]) -> None:
        if connection.channel.send(REPLIES, replies, block=False) == connection.is_backlogged:
            self._set_backlogged(connection, not connection.is_backlogged)

    def _set_backlogged(self, connection: _Connection, is_backlogged: bool) -> None:
        if not connection.channel.closed:
            connection.is_backlogged = is_backlogged
            self.epoll.modify(connection.channel, select.EPOLLIN | select.EPOLLOUT * is_backlogged)

    # Batches

    def wait(self, timeout: float) -> list[tuple[int, int]]:
        """Run a batch if one is due. The loop then gets only what has come meanwhile, and calls this again."""
        if not (self._backlog.size or self._next):
            self._load[loads.WAITING] = 0.0
            return self._wait_idle(timeout)
        # Reading takes time, in which the callers that were just answered come back. Without this second look they
        # would miss the batch, and callers would settle into two halves that take turns.
        if self._size_at_last_look < self._backlog.size < self._limit and len(self._connections) > 1 and not self._next:
            self._size_at_last_look = self._backlog.size
            if events := self.epoll.poll(0, _MOST_EVENTS):
                return events
        self._size_at_last_look = 0
        now = time.monotonic()
        if now >= self._limit_ends_at:
            self._limit = self._max_batch
        requests, self._next = self._next or self._backlog.take(self._limit, now), []
        if requests:
            self._serve(requests)
        else:  # epoll would round the wait up to a millisecond
            select.select([self.epoll], [], [], min(max(self._backlog.due_at(self._limit) - now, 0), 3600))
        has_more = (self._backlog.size or self._next) and not self._is_spoiled
        return (has_more and self.epoll.poll(0, _MOST_EVENTS)) or _NO_NEWS

    def _wait_idle(self, timeout: float) -> list[tuple[int, int]]:
        """A core that has slept is slow to wake and slow for a while after, so do not sleep through a short gap."""
        began = time.monotonic()
        events: list[tuple[int, int]] = []
        while self._was_gap_short and not events and time.monotonic() - began < _SPIN_SECONDS:
            os.sched_yield()
            events = self.epoll.poll(0, _MOST_EVENTS)
        events = events or self.epoll.poll(timeout, _MOST_EVENTS)
        self._was_gap_short = self._may_spin and time.monotonic() - began < 2 * _SPIN_SECONDS
        return events

    def _serve(self, requests: list[Request], tries: int = 0) -> bool:
        """Answer these requests, splitting them as need be. Return whether any was answered with an error."""
        if self._is_spoiled:  # their callers will send them to the next replica
            return True
        if len(requests) > self._limit:
            return self._serve_halves(requests)
        try:
            self._run(requests)
            return False
        except BaseException as error:
            self._made_early = None
            failure, summary = self._capture(error), describe(error)
        if self.gpu_fault == GpuFault.SPOILED:
            self._is_spoiled = True
            self.send(SPOILED, failure)
            return True
        self.words[CLAIMED] = 0
        loads.end_batch(self._load)
        is_out_of_memory = self.gpu_fault == GpuFault.OUT_OF_MEMORY
        if is_out_of_memory:
            self.recover()
        if len(requests) == 1:
            if is_out_of_memory and tries < self._settings.retries:
                return self._serve(requests, tries + 1)
            self._reply(requests[0].connection, [(requests[0].number, None, failure)])
            return True
        if is_out_of_memory:
            self._limit, self._limit_ends_at = (len(requests) + 1) // 2, time.monotonic() + _SMALLER_SECONDS
        has_culprit = self._serve_halves(requests)
        if not (has_culprit or is_out_of_memory):
            self._warn_of_splitting(summary)
        return has_culprit

    def _serve_halves(self, requests: list[Request]) -> bool:
        middle = (len(requests) + 1) // 2
        return self._serve(requests[:middle]) | self._serve(requests[middle:])

    def _warn_of_splitting(self, summary: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self.send(Kind.NOTICE, f"a service's batch failed, and its items passed in smaller batches ({summary})")

    def _journal(self, numbers: list[int]) -> None:
        record = marshal.dumps(array.array("q", numbers).tobytes())
        if JOURNAL + len(record) <= len(self.page):
            self.page[JOURNAL : JOURNAL + len(record)] = record
            self.words[CLAIMED] = 1

    def _run(self, requests: list[Request]) -> None:
        model = self._model
        self.set_deadline(self._settings.timeout)
        self._journal([request.number for request in requests])
        loads.begin_batch(self._load, len(requests), self._backlog.size)
        made, self._made_early = self._made_early, None
        batch, length = made[1] if made and made[0] is requests else model.make_batch(requests, self._limit)
        result = model.run(batch)
        del made, batch
        if self.is_forked:
            self.exit_if_forked()
        if model.gpu is not None and len(requests) == self._limit > 1 and not (self._next or self._collate):
            self._make_next_batch()
        results = model.split(result, length)
        self.check_health("The batch")
        self.words[CLAIMED] = 0
        loads.end_batch(self._load)
        self._answer(requests, results)

    def _make_next_batch(self) -> None:
        """Use the time in which the GPU works. No code of the user's may run here, or it would be blamed wrongly."""
        for fd, _ in self.epoll.poll(0, _MOST_EVENTS):
            if fd in self._connections:
                self._attend(self._connections[fd])
        self._next = self._backlog.take_full(self._limit)
        if self._next and not layouts.has_pickles(self._next[0].layout):
            with contextlib.suppress(Exception):  # it will fail again in its own turn
                self._made_early = self._next, self._model.make_batch(self._next, self._limit)

    def _answer(self, requests: list[Request], results: list[layouts.Flat]) -> None:
        replies: dict[_Connection, list[tuple[int, Any, Any]]] = {}
        for request, (layout, parts) in zip(requests, results, strict=False):  # the padding's results are left over
            room, data = request.room, 0
            if room is None or sum(map(len, parts)) > len(room):
                data = b"".join(parts)  # type: ignore[assignment]
            else:
                for part in parts:
                    room[data : data + len(part)] = part
                    data += len(part)
            replies.setdefault(request.connection, []).append((request.number, layout, data))
        self.flush_output()
        for connection, its_replies in replies.items():
            self._reply(connection, its_replies)

    def _capture(self, error: BaseException) -> failures.Failure:
        self.exit_if_forked(error)
        if not isinstance(error, Exception):
            error = as_death(error, f"func tried to end its replica ({describe(error)})\nRaise an Exception instead.")
            failures.annotate(error, worker=_identity.this.index, pid=os.getpid())
        elif isinstance(error, StopIteration):  # it would end a caller's loop without a word
            error, cause = RuntimeError("func raised StopIteration"), error
            error.__cause__ = cause
        return self.failure(error)
