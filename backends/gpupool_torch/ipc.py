"""Giving another process the same GPU memory, through CUDA IPC.

The memory must outlive every receiver. Through a queue, torch counts the one receiver. A snapshot may have many, and a
Process holds its arguments until it ends, too late to tell torch. For those, gpupool's loan does the counting.
"""

from __future__ import annotations

import os
import weakref
from typing import Any, NamedTuple, cast

import torch

from gpupool import Backend, Transfer
from gpupool_torch import private

_NO_COUNTER = b"/gpupool_uncounted"
_ORIGIN, _LOAN = "_gpupool_origin", "_gpupool_loan"  # attributes of a storage that was opened here
_PLACE = "_gpupool_place"  # and of one that is part of another

_own: weakref.WeakValueDictionary[bytes, torch.UntypedStorage] = weakref.WeakValueDictionary()


class Link(NamedTuple):
    gpu: str
    handle: tuple[Any, ...]
    """What `private.open_ipc_handle` takes."""
    name: bytes
    """How the owner finds its own storage: CUDA cannot open a handle in the process that made it."""
    loan: object = None
    span: tuple[int, int] | None = None
    """The bytes that are meant, if not all."""


def _register(storage: torch.UntypedStorage) -> bytes:
    name = os.urandom(12)
    _own[name] = storage
    return name


def _alias(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """For making a snapshot's handle. torch warns at exit if a storage that it made one for is still alive."""
    return cast(torch.UntypedStorage, storage[:])


def _uncounted(handle: tuple[Any, ...], *, keeps_event: bool = False) -> tuple[Any, ...]:
    """The handle without torch's counter. Without its event too, the sender must wait for its GPU itself."""
    memory, size, offset, _, _, event, has_event = handle
    return memory, size, offset, _NO_COUNTER, 0, event, has_event and keeps_event


class _Count:
    """Stands for the one receiver that torch keeps a handle's memory for, even if its storage is resized or dropped."""

    def __init__(self, handle: tuple[Any, ...]) -> None:
        self._handle, self._pid = handle, os.getpid()

    def __del__(self) -> None:
        try:
            if os.getpid() == self._pid:
                private.release_ipc_counter(self._handle)
        except Exception:  # Python is shutting down
            return


def link(storage: torch.UntypedStorage, gpu: str, transfer: Transfer) -> Link:
    """Raises RuntimeError if this storage cannot be shared."""
    storage, span = vars(storage).get(_PLACE, (storage, None))
    origin: Link | None = vars(storage).get(_ORIGIN)
    if origin is None:
        handle, loan = private.make_ipc_handle(_alias(storage) if span else storage), None
        if transfer.inherited:
            loan, handle = transfer.lend(_Count(handle), gpu), _uncounted(handle, keeps_event=True)
        return Link(gpu, handle, _register(storage), loan, span)
    # This process keeps the memory for the receiver, so it must be the last to end, as a Process's parent is.
    if not transfer.inherited:
        raise RuntimeError("it came from another process, and only a Process's arguments can pass it on")
    torch.cuda.synchronize(storage.device)
    return origin._replace(handle=_uncounted(origin.handle), loan=transfer.lend(storage, gpu), span=span)


def link_snapshot(storage: torch.UntypedStorage, gpu: str) -> Link:
    """For a new storage that the caller lends, and then waits for. Raises RuntimeError if it cannot be shared."""
    handle = private.make_ipc_handle(alias := _alias(storage))
    private.release_ipc_counter(handle)  # torch's count of receivers expects just one, and leaks if that one is killed
    del alias  # only now, or torch would hold it back for that receiver
    return Link(gpu, _uncounted(handle), _register(storage))


def part_of(whole: torch.UntypedStorage, start: int, stop: int) -> torch.UntypedStorage:
    """A storage over some of another's bytes. CUDA shares only whole allocations, so it remembers which."""
    part = cast(torch.UntypedStorage, whole[start:stop])
    vars(part)[_PLACE] = whole, (start, stop)
    return part


class _Borrowed:
    """Holds a loan until the kernels that may read its memory have run: the lender will use that memory again."""

    def __init__(self, loan: object, index: int) -> None:
        self._loan, self._index = loan, index

    def __del__(self) -> None:
        try:
            torch.cuda.synchronize(self._index)
        except Exception:  # a forked child, a spoiled context, or Python is shutting down
            return


def open_link(link: Link, index: int | None) -> torch.UntypedStorage | None:
    """The storage, or None if GPU `index` is not the link's. Raises RuntimeError if CUDA will not open it."""
    own, opened = _own.get(link.name), None
    try:
        if own is None and index is not None and Backend.gpu_id(index) == link.gpu:
            torch.cuda.init()
            opened = private.open_ipc_handle(index, link.handle)
            vars(opened)[_ORIGIN] = link._replace(loan=None)
            if link.loan is not None:
                vars(opened)[_LOAN] = _Borrowed(link.loan, index)
    finally:
        if opened is None and link.loan is None:
            private.release_ipc_counter(link.handle)
    storage = own if opened is None else opened
    return part_of(storage, *link.span) if storage is not None and link.span else storage
