"""A short cut for `Pool.apply`: the caller talks to an idle worker itself, which saves two thread switches.

The driver lends one worker, and stops watching it. Only the thread that has claimed the `LentWorker`, a caller or
the driver, uses that worker's channel. A caller keeps to the plain case. On anything else (a slow task, output, a
death, Ctrl-C) it hands the worker back with the call in it, and the driver carries on from there.

A caller must not be the first to use a shorter timeout, since announcing that to the forkservers touches every worker.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpupool._ipc.framing import Message
from gpupool._pool.calls import Call, Handle
from gpupool._pool.protocol import RESULTS, Style
from gpupool._serialize.definitions import Definition
from gpupool._workers.group import Worker

SECONDS = 0.01
"""How long a caller waits for its reply, and how long the driver leaves an unused worker lent."""

_APPLY = int(Style.APPLY)


class HandBack(NamedTuple):
    """Posted in place of an item and its handle, for a call that the lent worker has been sent already."""

    item: Any
    handle: Handle
    lent: LentWorker


class LentWorker:
    def __init__(
        self, worker: Worker, send: Callable[[tuple[Any, ...], Sequence[Definition]], None], next_number: int
    ) -> None:
        self.worker, self._send, self.next_number = worker, send, next_number
        self._claims: dict[None, object] = {}
        self.wanted = False
        """Set by the driver, to keep callers from using it again. Its holder writes all the other attributes."""
        self.call: Call | None = None
        """The call that the worker has been sent, and has not answered."""
        self.handed_back = False
        self.is_sound = True
        """False if an interrupt may have cut a message in two."""
        self.unread: list[Message] = []
        worker.child.channel.set_read_timeout(SECONDS)

    def claim(self, token: object) -> bool:
        # Not a lock: after an interrupt at any point, `is_held_by` still tells the truth.
        return self._claims.setdefault(None, token) is token

    def is_held_by(self, token: object) -> bool:
        return self._claims.get(None) is token

    def release(self) -> None:
        self._claims.clear()

    def run(self, call: Call, item: Any) -> list[Any] | None:
        """Run one task. Return its outcome, in a list, or None if the driver must take over."""
        self.is_sound, self.call = False, call
        bound, definitions = call.needs
        self._send(
            (self.next_number, [item], False, call.function.id, bound, _APPLY, True, 0, 0, call.timeout), definitions
        )
        messages = None if self.worker.is_backlogged else self.worker.child.channel.read(block=True)
        outcomes = None
        if messages and len(messages) == 1 and messages[0][0] == RESULTS:
            _, outcomes, _, _, gpu_fault, _, _ = messages[0][1]
            outcomes = None if gpu_fault else outcomes
        if outcomes:
            self.next_number += 1
            self.call = None
        else:
            self.unread = messages or []
        self.is_sound = True
        return outcomes or None
