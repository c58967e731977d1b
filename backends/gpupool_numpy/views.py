"""Arrays over memory that the user made shared, or over a mapped file, where a fork would have shared them."""

from __future__ import annotations

import mmap
import os
import warnings
from typing import Any

import numpy

from gpupool import Transfer


def reduce(array: Any, transfer: Transfer) -> Any:
    """A reduction that gives the receiver the same memory, or None if the array has its own."""
    owner = array
    while isinstance(owner, (numpy.ndarray, memoryview, _Window)):
        owner = owner.base if isinstance(owner, numpy.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap):
        portable = _mapped_file(owner, transfer)
    else:  # a multiprocessing.RawArray, or a tensor after share_memory_()
        portable = owner if hasattr(owner, "_wrapper") or getattr(owner, "is_shared", bool)() else None
    if portable is None:
        return None
    layout = array.dtype, array.shape, array.strides, array.flags.writeable
    details = {k: v for k, v in vars(array).items() if k != "_mmap"} if type(array) is numpy.memmap else None
    return _view, (portable, _address(array) - _address(owner), *layout, details)


def _address(memory: Any) -> int:
    array = numpy.frombuffer(memory, "u1") if isinstance(memory, mmap.mmap) else numpy.asarray(memory)
    return int(array.__array_interface__["data"][0])


class _MappedFile:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_again, self._arguments


def _mapped_file(memory: mmap.mmap, transfer: Transfer) -> _MappedFile | None:
    """Neither an mmap nor an array over a SharedMemory knows its file, but the kernel does."""
    if "mappings" not in transfer.memo:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            transfer.memo["mappings"] = {int(line.partition("-")[0], 16): line.rstrip("\n") for line in maps}
    address = _address(memory)
    if address not in transfer.memo:
        _, access, offset, _, _, path = [*transfer.memo["mappings"].get(address, "").split(None, 5), *[""] * 6][:6]
        found = None
        if access.endswith("s") and os.path.isfile(path):
            found = _MappedFile(path, os.stat(path).st_ino, int(offset, 16), len(memory), "w" in access)
        elif access == "rw-s":
            message = "gpupool: an array's shared memory has no name, so workers get a copy. Use gpupool.RawArray."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        transfer.memo[address] = found
    return transfer.memo[address]  # type: ignore[no-any-return]


def _map_again(path: str, inode: int, offset: int, size: int, writable: bool) -> mmap.mmap:
    with open(path, "r+b" if writable else "rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise FileNotFoundError(f"{path} has been replaced since the parent mapped it")
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ, offset=offset)


class _Window:
    """What NumPy builds an array from, and keeps alive as its base."""

    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self.obj, self.__array_interface__ = owner, interface


def _view(owner: Any, offset: int, dtype: Any, shape: Any, strides: Any, writable: bool, details: Any) -> Any:
    data = _address(owner) + offset, not writable
    interface = {"version": 3, "data": data, "shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}"}
    array = numpy.asarray(_Window(owner, interface)).view(dtype)
    if details is not None:
        array = array.view(numpy.memmap)
        vars(array).update(details, _mmap=owner)
    return array
