"""File descriptors that have one owner and can be sent with a message."""

from __future__ import annotations

import array
import contextlib
import errno
import fcntl
import functools
import os
import select
import socket
import threading
import weakref
from collections.abc import Sequence
from multiprocessing import reduction
from typing import Any, Protocol, TypeVar

from gpupool import _finalizers

_SENDER_HAS_ENDED = (
    "This message holds shared memory, such as a share()'s, and its sender has ended. Keep the sender alive until the "
    "message has been read, or send the object itself"
)


class _Frame(threading.local):
    """The descriptors of the frame that this thread is encoding or decoding."""

    outgoing: dict[Descriptor, int] | None = None
    incoming: list[Descriptor] | None = None


frame = _Frame()


class Descriptor:
    """A descriptor that closes when dropped. Pickling it sends the open file, not the number."""

    __slots__ = ("__weakref__", "_open", "on_drop")
    __del__ = _finalizers.call_on_drop

    def __init__(self, fd: int) -> None:
        self._open = [fd] if fd >= 0 else []
        # The first call does `os.close(self._open.pop())`, and later ones nothing, all without running Python code.
        self.on_drop = functools.partial(next, map(os.close, map(list.pop, [self._open] * len(self._open))), None)

    @property
    def _fd(self) -> int:
        return next(iter(self._open), -1)

    def fileno(self) -> int:
        try:
            return self._open[0]
        except IndexError:
            raise OSError(errno.EMFILE, "A file descriptor is closed, or never arrived: check `ulimit -n`") from None

    def detach(self) -> int:
        """Return a copy that the caller owns: the protocol of multiprocessing's DupFd."""
        return os.dup(self.fileno())

    def close(self) -> None:
        self.on_drop()

    def __reduce__(self) -> tuple[Any, ...]:
        if frame.outgoing is None:  # a queue or a pipe, which cannot carry descriptors itself
            return _fetch, (reduction.DupFd(self.fileno()),)
        return _arrived, (frame.outgoing.setdefault(self, len(frame.outgoing)),)


def _arrived(index: int) -> Descriptor:
    assert frame.incoming is not None
    return frame.incoming[index]


def _fetch(offer: Any) -> Descriptor:
    try:
        return Descriptor(offer.detach())
    except (ConnectionRefusedError, FileNotFoundError) as error:
        raise type(error)(error.errno, _SENDER_HAS_ENDED) from None


_copies: dict[tuple[int, ...], weakref.ref[Descriptor]] = {}


def file_identity(fd: int) -> tuple[int, ...]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE


def send(sock: socket.socket, data: bytes | memoryview, fds: Sequence[int], flags: int = socket.MSG_NOSIGNAL) -> int:
    """As `socket.send_fds`, which ignores its flags."""
    return sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else [], flags)


def wait_readable(sources: Sequence[Any], timeout: float | None) -> bool:
    poll = select.poll()
    for source in sources:
        poll.register(source, select.POLLIN)
    return bool(poll.poll(None if timeout is None else min(max(timeout, 0) * 1000, 2**31 - 1)))


def copy_of(fd: int) -> Descriptor:
    """Duplicate `fd`. Ten thousand queued tasks that hold one Queue share one duplicate."""
    key = (fd, *file_identity(fd))
    reference = _copies.get(key)
    if reference is None or (copy := reference()) is None:
        copy = Descriptor(os.dup(fd))
        _finalizers.put_weakly(_copies, key, copy)
    return copy


def reserve_standard_streams() -> None:
    """Open /dev/null on any of 0, 1 and 2 that is closed, or a socket could get that number, and stray output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)
_unshared: dict[int, weakref.ref[Any]] = {}


def close_on_fork(resource: _C) -> _C:
    """Keep `resource` from children that the user forks: end-of-file is how our peers learn of a death."""
    _finalizers.put_weakly(_unshared, id(resource), resource)
    return resource


def _after_fork() -> None:
    for reference in _unshared.copy().values():
        with contextlib.suppress(OSError):
            if (resource := reference()) is not None:
                resource.close()
    _unshared.clear()


os.register_at_fork(after_in_child=_after_fork)
