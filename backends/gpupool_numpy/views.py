"""Arrays over memory that the user made shared, or over a mapped file, where a fork would have shared them."""

from __future__ import annotations

import mmap
from typing import Any

import numpy

from gpupool import Transfer


def reduce(array: Any, transfer: Transfer) -> Any:
    """A reduction that gives the receiver the same memory, or None if the array has its own."""
    owner = array
    while isinstance(owner, (numpy.ndarray, memoryview, _Window)):
        owner = owner.base if isinstance(owner, numpy.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap):
        place = transfer.shared_file(_address(array))
    elif hasattr(owner, "_wrapper") or _is_shared_tensor(owner, transfer):  # the first is a RawArray
        place = owner, _address(array) - _address(owner)
    else:
        place = None
    if place is None:
        return None
    layout = array.dtype, array.shape, array.strides, array.flags.writeable
    details = {k: v for k, v in vars(array).items() if k != "_mmap"} if type(array) is numpy.memmap else None
    return _view, (*place, *layout, details)


def _is_shared_tensor(owner: Any, transfer: Transfer) -> bool:
    if not hasattr(owner, "untyped_storage"):
        return False
    from gpupool_torch import tensors

    return tensors.is_linked(owner.untyped_storage(), transfer)


def _address(memory: Any) -> int:
    array = numpy.frombuffer(memory, "u1") if isinstance(memory, mmap.mmap) else numpy.asarray(memory)
    return int(array.__array_interface__["data"][0])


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
