"""The few system calls that the standard library lacks."""

from __future__ import annotations

import ctypes
import mmap
import os
from ctypes import c_int, c_long, c_size_t, c_ulong, c_void_p

_PR_SET_PDEATHSIG = 1
_MREMAP_MAYMOVE_FIXED = 3
_MFD_CLOEXEC = 1
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_FAILED = -1, c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_libc.mremap.argtypes = (c_void_p, c_size_t, c_size_t, c_int, c_void_p)
_libc.mmap.restype = _libc.mremap.restype = c_void_p
_libc.munmap.argtypes = (c_void_p, c_size_t)
_libc.madvise.argtypes = (c_void_p, c_size_t, c_int)


def memory_file(name: str) -> int:
    """`os.memfd_create`, which conda's Python lacks, having been built for an older C library."""
    if hasattr(_libc, "memfd_create"):
        fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    else:
        fd = _libc.syscall(c_long(_SYS_MEMFD_CREATE[os.uname().machine]), name.encode(), c_long(_MFD_CLOEXEC))
    return _checked(fd)


def _checked(result: int) -> int:
    if result in _FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def map_file(fd: int, size: int, flags: int) -> int:
    """Map a file and return the address. Unlike an `mmap` object, the mapping holds no descriptor."""
    return _checked(_libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0))


def move_mapping(source: int, target: int, size: int) -> None:
    """Put one mapping in the place of another, atomically."""
    _checked(_libc.mremap(source, size, size, _MREMAP_MAYMOVE_FIXED, target))


def free_pages(address: int, size: int) -> None:
    """Give a shared mapping's memory back, whoever else still maps it."""
    _libc.madvise(address, size, mmap.MADV_REMOVE)


unmap = _libc.munmap


def signal_on_parent_death(signum: int) -> None:
    """Have the kernel send `signum` when the *thread* that started this process ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, c_ulong(signum), c_ulong(0), c_ulong(0), c_ulong(0))
