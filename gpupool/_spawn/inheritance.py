"""What a child would have inherited from a fork: the parent's state at the moment of each start."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import io
import os
import resource
import sys
import tempfile
import time
import types
from typing import Any

from gpupool._compat.interpreter import present_environment
from gpupool._ipc.descriptors import Descriptor
from gpupool._kernel_files import read_file

_LIMITS = [
    getattr(resource, f"RLIMIT_{name}") for name in ("NOFILE", "CORE", "AS", "NPROC", "FSIZE", "DATA", "MEMLOCK", "CPU")
]


def _umask() -> int:
    # os.umask can only read it by changing it, under other threads.
    if found := read_file("/proc/self/status").partition(b"\nUmask:")[2]:
        return int(found.split(maxsplit=1)[0], 8)
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _stream(fd: int) -> Descriptor | None:
    try:
        # If the script started with this stream closed, the number may since have gone to one of its files.
        if (sys.__stdout__ if fd == 1 else sys.__stderr__) is None and not os.get_inheritable(fd):
            return None
        os.fstat(fd)
    except OSError:  # a daemon may have closed it
        return None
    return Descriptor(os.dup(fd))


def _delay_broken_pipe(stream: Any) -> None:
    """Have printing to a pipe with no reader fail only after a buffer's worth, as it does in the parent.

    A child writes each line at once. Without this, one line from an initializer would break `script | head`.
    """
    file = getattr(stream.buffer, "raw", stream.buffer)
    write, lost = file.write, 0

    def write_or_drop(data: bytes) -> Any:
        nonlocal lost
        try:
            return write(data)
        except BrokenPipeError:
            lost += len(data)
            if lost > io.DEFAULT_BUFFER_SIZE:
                raise
            return len(data)

    file.write = write_or_drop


@dataclasses.dataclass
class InheritedState:
    environment: dict[str, str]
    directory: Descriptor
    streams: dict[int, Descriptor | None]
    path: list[str]
    argv: list[str]
    package: str | None
    umask: int
    cores: set[int]
    niceness: int
    limits: dict[int, tuple[int, int]]
    recursion_limit: int

    @classmethod
    def capture(cls) -> InheritedState:
        for stream in sys.stdout, sys.stderr:  # so that what was printed first comes out first
            with contextlib.suppress(AttributeError, ValueError, OSError):
                stream.flush()
        return cls(
            environment=present_environment(),
            directory=Descriptor(os.open(".", os.O_PATH)),
            streams={fd: _stream(fd) for fd in (1, 2)},
            path=list(map(str, sys.path)),
            argv=list(map(str, sys.argv)),
            package=getattr(sys.modules["__main__"], "__package__", None),
            umask=_umask(),
            cores=os.sched_getaffinity(0),
            niceness=os.getpriority(os.PRIO_PROCESS, 0),
            limits={limit: resource.getrlimit(limit) for limit in _LIMITS},
            recursion_limit=sys.getrecursionlimit(),
        )

    def apply(self, set_by_imports: dict[str, str]) -> None:
        for fd, source in self.streams.items():
            if source:
                os.dup2(source.fileno(), fd)
        for stream in sys.stdout, sys.stderr:
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        if not sys.stdout.isatty():
            _delay_broken_pipe(sys.stdout)
        present, wanted = present_environment(), set_by_imports | self.environment
        for name in present.keys() - wanted.keys():
            del os.environ[name]
        for name, value in wanted.items() - present.items():
            os.environ[name] = value
        time.tzset()
        tempfile.tempdir = None
        os.fchdir(self.directory.fileno())
        os.umask(self.umask)
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, self.cores)
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.niceness)
        for limit, values in self.limits.items():
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(limit, values)
        sys.path[:], sys.argv[:] = self.path, self.argv
        sys.setrecursionlimit(self.recursion_limit)
        sys.path_importer_cache.clear()
        main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
        vars(main).update(__package__=self.package, __builtins__=builtins)
