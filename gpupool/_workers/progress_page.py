"""Memory that a worker shares with its parent, so that following each task costs no system call.

Each word has one writer, so there is no lock for a dead worker to hold.

- The worker writes CLAIMED, a task's number, and then reads REVOKED. It starts the task only if the number is
  not below that.
- The parent writes REVOKED, and reads CLAIMED no sooner than a millisecond later. A worker that missed the
  revocation had made its claim before then, so a task beyond CLAIMED will never start there.
- The worker writes DEADLINE, which its forkserver reads (see `watchdog`), and CLOSING once it has left its loop.
- The worker sets FEEDS_QUEUE once it has put something in a queue, and clears it when asked to flush that.
- The rest is the *journal*: the results that the worker has not sent yet, from task JOURNAL_FIRST on. The parent
  reads it only when the worker is dead or its tasks are revoked, so nothing that it reads is being overwritten.
  The worker fences after writing to it, and the parent after reading CLAIMED.
"""

from __future__ import annotations

import ctypes
import io
import marshal
import mmap
import os
import resource
from typing import Any

from gpupool import _libc
from gpupool._ipc.descriptors import Descriptor
from gpupool._ordering import fence
from gpupool._shm import segments
from gpupool._spawn.watchdog import DEADLINE as DEADLINE

CLAIMED, JOURNAL_FIRST, CLOSING, FEEDS_QUEUE = 0, 2, 3, 4
REVOKED = 16  # the parent's word has a cache line of its own
EVERY_TASK = 1 << 62
"""As REVOKED, it stops all tasks. As JOURNAL_FIRST, it says that there is no journal."""
JOURNAL = 256
_SIZE = 1 << 18


class ProgressPage:
    """The parent's side."""

    def __init__(self, file: Descriptor) -> None:
        self._memory = segments.map_view(file.fileno(), os.fstat(file.fileno()).st_size)
        self.words = self._memory[:JOURNAL].cast("q")

    def journal(self, claimed: int) -> tuple[int, list[Any]]:
        """The number of the first task in the journal, and the results from there up to the task `claimed`."""
        fence()
        first = self.words[JOURNAL_FIRST]
        records = io.BytesIO(self._memory[JOURNAL:] if first < claimed else b"")
        return first, [marshal.load(records) for _ in range(first, claimed)]


def create() -> tuple[Descriptor, mmap.mmap]:
    """The worker's side: the file to send to the parent, and its contents."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]  # `ulimit -f` applies to memory files too
    size = max(JOURNAL, min(_SIZE, limit)) if limit >= 0 else _SIZE
    file = Descriptor(_libc.memory_file("gpupool-progress"))
    os.ftruncate(file.fileno(), size)
    memory = mmap.mmap(file.fileno(), size)
    memoryview(memory)[:JOURNAL].cast("q")[JOURNAL_FIRST] = EVERY_TASK
    return file, memory


def unshare(memory: mmap.mmap) -> None:
    """In a process that the worker has forked: put private zeros in the page's place."""
    private = _libc.map_file(-1, len(memory), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _libc.move_mapping(private, ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory))
