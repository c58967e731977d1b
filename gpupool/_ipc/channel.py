"""One end of a socket pair that carries frames.

Any thread may send; one thread at a time may receive. A peer that has gone is no error on either path:
sends are dropped and `closed` turns true, and the owner learns the reason from the process's exit status.
"""

from __future__ import annotations

import array
import collections
import enum
import mmap
import socket
import struct
import threading
from collections.abc import Callable, Iterator

from gpupool._ipc import descriptors, framing
from gpupool._ipc.descriptors import Descriptor, close_on_fork, reserve_standard_streams
from gpupool._ipc.framing import Message

_READ_SIZE = 1 << 17
_MOST_READS = 1024  # more than a socket holds, even if each message has a descriptor and so needs its own read
_ANCILLARY_SIZE = socket.CMSG_SPACE(framing.GROUP * 4)
# As plain ints: arithmetic on the flag enums costs more than the system call.
_DONT_WAIT, _NO_SIGNAL = int(socket.MSG_DONTWAIT), int(socket.MSG_NOSIGNAL)
_CLOSE_ON_EXEC, _TRUNCATED = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)


class Kind(enum.IntEnum):
    """The kinds of message that any child may send or get."""

    SETUP = 0
    READY = 1
    START_FAILED = 2
    OUTPUT = 3
    LOG = 4
    LOG_LEVELS = 5
    NOTICE = 6
    STOP = 7
    IMPORTING = 8
    FLUSH_QUEUES = 9


FIRST_OWN_KIND = 32
"""Each face numbers its own kinds of message from here."""


def socket_pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    reserve_standard_streams()
    ours, theirs = map(close_on_fork, socket.socketpair(socket.AF_UNIX, kind))
    for end in ours, theirs:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return ours, theirs


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._decoder = framing.Decoder()
        self._buffer = memoryview(mmap.mmap(-1, _READ_SIZE, mmap.MAP_PRIVATE))  # a bytearray would touch every page
        self._unread: collections.deque[Message] = collections.deque()
        self._unsent: collections.deque[framing.Piece] = collections.deque()
        self._send_lock = threading.RLock()
        self._flushing = False
        self.closed = False
        self.flush_patiently: Callable[[], object] | None = None
        """If set, a blocking `send` on the main thread waits through this when the socket is full."""
        close_on_fork(self)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self.closed = True
        self._socket.close()
        self._unsent.clear()
        self._unread.clear()
        self._decoder = framing.Decoder()

    def set_read_timeout(self, seconds: float) -> None:
        """Have a blocking `read` give up, and return None, after this long (under a second)."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(seconds * 1e6)))

    @property
    def has_unread(self) -> bool:
        """Whether `receive` has a message at hand, which polling the socket would not show."""
        return bool(self._unread)

    def send(self, kind: int, message: object = None, *, block: bool = True) -> bool:
        """Queue a message and `flush`."""
        if self._socket.fileno() < 0:  # in a forked child, where the lock may be held for good
            return True
        pieces = framing.encode(kind, message)
        with self._send_lock:
            self._unsent.extend(pieces)
            if block and self.flush_patiently and threading.current_thread() is threading.main_thread():
                if not (self.flush(block=False) or self._flushing):
                    self.flush_patiently()
                return not self._unsent
            return self.flush(block=block)

    def flush(self, *, block: bool = True) -> bool:
        """Write what is queued, and return whether all of it has gone."""
        flags = _NO_SIGNAL if block else _NO_SIGNAL | _DONT_WAIT
        unsent = self._unsent
        with self._send_lock:
            if self._flushing:  # a signal handler or a finalizer that logs: the outer call sends it
                return False
            self._flushing = True
            try:
                while unsent:
                    data, fds = unsent[0]
                    if fds:
                        sent = descriptors.send(self._socket, data, [fd.fileno() for fd in fds], flags)
                    else:
                        sent = self._socket.send(data, flags)
                    if sent == len(data):
                        unsent.popleft()
                    else:
                        unsent[0] = memoryview(data)[sent:], []
            except BlockingIOError:
                return False
            except ConnectionError:
                unsent.clear()
            finally:
                self._flushing = False
        return True

    def read(self, *, block: bool = False) -> list[Message] | None:
        """Read once, and return the messages that this completes. None means there was nothing to read."""
        flags = _CLOSE_ON_EXEC if block else _CLOSE_ON_EXEC | _DONT_WAIT
        try:
            size, ancillary, status, _ = self._socket.recvmsg_into([self._buffer], _ANCILLARY_SIZE, flags)
        except BlockingIOError:
            return None
        except ConnectionError:
            size = 0
        if not size:
            self.closed = True
            return None
        group = None
        if ancillary or status & _TRUNCATED:
            group = [Descriptor(fd) for *_, numbers in ancillary for fd in array.array("i", numbers)]
        return self._decoder.feed(self._buffer[:size], group)

    def arrived(self) -> Iterator[Message]:
        """The messages that are here already. It ends even if the peer never stops sending."""
        for _ in range(_MOST_READS):
            if self.closed or (messages := self.read()) is None:
                return
            yield from messages

    def receive(self) -> Message:
        """Wait for the next message. It reads ahead, so use up `has_unread` before turning to `read`."""
        while not self._unread:
            messages = self.read(block=True)
            if messages is None:
                raise EOFError("the other process has gone")
            self._unread.extend(messages)
        return self._unread.popleft()
