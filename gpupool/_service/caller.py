"""One thread's connections to the replicas, and its calls that have not been answered.

A `Caller` has no thread and no lock. If any exception comes out of it, Ctrl-C included, its user closes it and takes
another. So a late reply has nowhere to arrive, and the memory that a replica may still write is never read.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import select
import time
from collections.abc import Iterator
from threading import current_thread, main_thread
from typing import Any

from gpupool._errors import Error, SerializationError
from gpupool._ipc.descriptors import wait_readable
from gpupool._serialize import failures
from gpupool._service import layouts, loads, protocol
from gpupool._service.protocol import ACCEPTED, FINGERPRINT, MEMORY, REQUESTS, Address, Question
from gpupool._service.slots import Slot, Slots
from gpupool._shm import copying

MOST_BYTES = 1 << 28
"""A caller takes no more items while it has this much under way."""
_INLINE_BYTES = 1024  # so that the socket has room for the replies to two full batches
_MOST_LOSSES = 32


def _numbers() -> Iterator[int]:
    """Call numbers from a random start, so that those of different processes do not meet."""
    return itertools.count(int.from_bytes(os.urandom(8), "little") >> 2)


def ask(address: Address, question: Question, *details: object, timeout: float | None = None) -> Any:
    """Return the supervisor's answer. This raises if the service has been closed, or has failed."""
    with contextlib.closing(protocol.connect(address.supervisor, (int(question), *details))) as channel:
        if timeout is not None and not wait_readable([channel], timeout):
            raise TimeoutError
        try:
            failure, answer = channel.receive()[1]
        except EOFError:
            raise protocol.closed() from None
    if failure:
        raise failures.restore(failure)
    return answer


def ask_fingerprint(address: Address) -> Any:
    """Return the first replica's `Model.fingerprint`. If that replica is lost meanwhile, its replacement is asked."""
    for _ in range(3):
        with contextlib.closing(protocol.connect(address.replicas[0])) as channel, contextlib.suppress(EOFError):
            channel.send(FINGERPRINT)
            while (received := channel.receive())[0] == ACCEPTED:
                pass
            return received[1]
        ask(address, Question.STATUS)  # this raises if the service has ended
    raise Error("The service's replica did not answer")


class Call:
    """Once it `is_done`, it has a `result` or an `error`."""

    layout: layouts.Layout
    item: bytes | Slot
    slots: Slots
    number = size = weight = 0
    deaths = 0
    """How many replicas have ended while they were running it. After the first, it runs alone."""
    losses = 0
    """How many have ended while it waited for them, with no batch to blame."""
    is_done = False
    result: Any = None
    error: BaseException | None = None


class Encoder:
    """Turns items into calls, on any thread. Each call has its own copy of the item."""

    def __init__(self, address: Address) -> None:
        self._flatten = layouts.Flattener(address.serializer, "item", for_stacking=address.stacks).flatten
        self._numbers = _numbers()
        self.slots = Slots()
        self.result_size = self._last_size = 0
        """How much room to leave for a result, going by the last ones."""

    def note_result(self, size: int) -> None:
        """One large result reserves nothing, and small ones soon end it: each call under way holds that much memory."""
        self.result_size = min(max(size, self.result_size * 7 // 8), 4 * min(size, self._last_size))
        self._last_size = size

    def encode(self, item: object) -> Call:
        call = Call()
        parts: layouts.Parts = []
        try:
            call.layout = self._flatten(item, parts)
        except SerializationError as error:
            call.is_done, call.error = True, error
            return call
        call.number, call.size = next(self._numbers), sum(map(len, parts))
        call.weight, call.slots = call.size + self.result_size, self.slots
        if call.weight <= _INLINE_BYTES or (slot := call.slots.take(call.weight)) is None:
            call.item = b"".join(parts)
            return call
        call.item, at = slot, 0
        for part in parts:
            copying.copy(slot.view[at : at + len(part)], part)
            at += len(part)
        return call


class _Connection:
    def __init__(self, address: Address, index: int) -> None:
        self.index, self.channel = index, protocol.connect(address.replicas[index])
        self.generation: int | None = None
        self.calls: dict[int, Call] = {}
        self.files: set[int] = set()
        self.is_backlogged = False


class Caller:
    def __init__(self, address: Address, encoder: Encoder | None = None) -> None:
        self._address, self.encoder = address, encoder or Encoder(address)
        self._connections: dict[int, _Connection] = {}
        self._loads = loads.rows(address.loads, len(address.replicas))

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].channel.close()

    def send(self, calls: list[Call]) -> None:
        if len(self._loads) == 1:
            self._loads[0][loads.WAITING] += len(calls)
            self._send(0, calls)
            return
        chosen: dict[int, list[Call]] = {}
        for call in calls:
            chosen.setdefault(loads.choose(self._loads), []).append(call)
        for index, share in chosen.items():
            self._send(index, share)

    def _send(self, index: int, calls: list[Call]) -> None:
        if (connection := self._connections.get(index)) is None:
            connection = self._connections[index] = _Connection(self._address, index)
        requests = []
        for call in calls:
            place: Any = call.item
            if type(place) is Slot:
                if place.file_number not in connection.files:
                    connection.files.add(place.file_number)
                    connection.channel.send(MEMORY, (place.file_number, place.file, place.file_size), block=False)
                place = place.file_number, place.start, place.start + call.size, place.start + len(place.view)
            connection.calls[call.number] = call
            requests.append((call.number, call.layout, place, call.deaths > 0))
        connection.is_backlogged = not connection.channel.send(REQUESTS, requests, block=False)

    def complete(self, call: Call) -> None:
        """Send the only call that is under way, and wait for its answer."""
        self.send([call])
        connection = next(each for each in self._connections.values() if call.number in each.calls)
        seconds = loads.seconds_to_poll(self._loads[connection.index])
        # One thread at most polls, as several would fight over the GIL.
        polls_until = time.monotonic() + seconds if seconds and current_thread() is main_thread() else 0.0
        while not (call.is_done or connection.is_backlogged or connection.channel.closed):
            if polls := time.monotonic() < polls_until:
                os.sched_yield()
            self._read(connection, block=not polls)
        while not call.is_done:
            self.receive()

    def receive(self, wakeup: int | None = None, timeout: float | None = None) -> list[Call]:
        """Wait for news, and return the calls that it finished. The descriptor `wakeup` ends the wait too."""
        busy = [connection for connection in self._connections.values() if connection.calls]
        for connection in busy:
            if connection.channel.closed:
                return self._recover(connection)
        if wakeup is None and len(busy) == 1 and not busy[0].is_backlogged:  # one system call in place of two
            return self._read(busy[0], block=True)
        poll = select.poll()
        for connection in busy:
            poll.register(connection.channel, select.POLLIN | select.POLLOUT * connection.is_backlogged)
        if wakeup is not None:
            poll.register(wakeup, select.POLLIN)
        ready = dict(poll.poll(None if timeout is None else 1000 * timeout))
        return [call for each in busy if each.channel.fileno() in ready for call in self._read(each, block=False)]

    def _read(self, connection: _Connection, *, block: bool) -> list[Call]:
        if connection.is_backlogged:
            connection.is_backlogged = not connection.channel.flush(block=False)
        finished = []
        for kind, message in connection.channel.read(block=block) or ():
            if kind == ACCEPTED:
                connection.generation = message
                continue
            for number, layout, data in message:
                finished.append(call := connection.calls.pop(number))
                if layout is None:
                    call.error = failures.restore(data)
                else:
                    self._decode(call, layout, data)
                _finish(call)
        return finished

    def _decode(self, call: Call, layout: layouts.Layout, data: Any) -> None:
        if type(data) is int and type(call.item) is Slot:
            data = call.item.view[call.size : call.size + data]
        self.encoder.note_result(len(data))
        framework = layouts.framework_of(call.layout) if self._address.converts else None
        try:
            call.result = layouts.Reader([data], framework).read(layout, stacked=False)
        except (SerializationError, OverflowError) as error:  # any other may come from a signal handler
            call.error = error

    def _recover(self, connection: _Connection) -> list[Call]:
        """Send a lost replica's calls again, except one that it was running alone for the last time."""
        del self._connections[connection.index]
        connection.channel.close()
        cause, running = ask(self._address, Question.END, connection.index, connection.generation)
        failed, again = [], []
        for call in connection.calls.values():
            call.deaths += call.number in running
            call.losses += not running
            if call.deaths > 1 + self._address.retries or call.losses > _MOST_LOSSES:
                call.error = _error_from(cause)
                _finish(call)
                failed.append(call)
            else:
                again.append(call)
        if again:
            self.send(again)
        return failed


def _finish(call: Call) -> None:
    item, call.item, call.is_done = call.item, b"", True
    if type(item) is Slot:
        call.slots.give_back(item)
    del call.slots


def _error_from(cause: failures.Failure | bytes | None) -> BaseException:
    if cause is None:
        return Error("The service's replicas keep dropping this connection. Check `ulimit -n`.")
    return pickle.loads(cause) if isinstance(cause, bytes) else failures.restore(cause)
