"""Objects that this process keeps alive for others, such as GPU memory that they have mapped.

A loan's token is one end of a socket pair. The kernel counts its holders, those that are killed included. If what
was lent is a function, a holder can have this process call it, by sending a socket for the result through the token.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import select
import socket
import threading
from typing import Any

from gpupool._ipc import descriptors
from gpupool._ipc.channel import FIRST_OWN_KIND, Channel, socket_pair
from gpupool._ipc.descriptors import Descriptor

_IDLE_SECONDS = 1.0
"""How long the thread waits for another loan, as starting one takes longer than copying a large tensor."""

_lent: dict[int, tuple[socket.socket, Any]] = {}
_parents: list[object] = []
_watcher: select.epoll | None = None
_starting = threading.RLock()
_freeing = threading.Lock()


def lend(obj: object) -> Descriptor:
    """Keep `obj` until the returned token has been closed in every process."""
    with _starting:
        watcher = _running_watcher()
        ours, token = socket_pair(socket.SOCK_SEQPACKET)
        _lent[ours.fileno()] = ours, obj
        watcher.register(ours, select.EPOLLIN)
    return Descriptor(token.detach())


def call(token: Descriptor) -> Any:
    """Have the lender call the function that it lent, and return the result. EOFError if it failed or has gone."""
    ours, theirs = socket_pair()
    with contextlib.closing(Channel(ours)) as channel:
        with theirs, socket.socket(fileno=token.detach()) as lender, contextlib.suppress(ConnectionError):
            descriptors.send(lender, b"?", [theirs.fileno()])
        return channel.receive()[1]


def _answer(function: Any, fd: int) -> None:
    caller = socket.socket(fileno=fd)
    caller.set_inheritable(False)
    caller.setblocking(True)  # whatever socket.setdefaulttimeout says
    with contextlib.closing(Channel(caller)) as channel:
        channel.send(FIRST_OWN_KIND, function())


def _running_watcher() -> select.epoll:
    """One thread serves every loan. The caller holds `_starting`, so the thread cannot end meanwhile."""
    global _watcher
    if _watcher is None:
        watcher = select.epoll()
        threading.Thread(target=_watch, args=(watcher,), name="gpupool-loans", daemon=True).start()
        _watcher = watcher
    return _watcher


def _watch(watcher: select.epoll) -> None:
    global _watcher
    while True:
        events = watcher.poll(None if _lent else _IDLE_SECONDS)
        for fd, _ in events:
            _attend(watcher, fd)
        if not events:
            with _starting:
                if not _lent:
                    _watcher = None
                    watcher.close()
                    return


def _attend(watcher: select.epoll, fd: int) -> None:
    request, reply_fds, _, _ = socket.recv_fds(_lent[fd][0], 1, 1)
    for reply in reply_fds:  # in a thread, so that a caller who stalls holds up nobody else
        threading.Thread(target=_answer, args=(_lent[fd][1], reply), name="gpupool-loans", daemon=True).start()
    if not request:
        with _freeing:
            watcher.unregister(fd)
            _lent.pop(fd)[0].close()


@atexit.register
def _stop_freeing() -> None:
    # Python ends a daemon thread where it stands, and inside a C++ destructor that aborts the process.
    _freeing.acquire(timeout=1)


def _after_fork() -> None:
    """The parent's memory is not the child's to free. Its functions go, as they may hold tokens of other loans."""
    global _watcher, _starting, _freeing
    _parents.extend(obj for _, obj in _lent.values() if not callable(obj))
    _lent.clear()
    _watcher, _starting, _freeing = None, threading.RLock(), threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
