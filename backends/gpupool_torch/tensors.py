"""How tensors cross: as a copy of their own elements, or as the same memory where the user asked for that."""

from __future__ import annotations

import ctypes
import functools
import operator
import os
import re
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any, cast

import torch
from torch.multiprocessing import reductions

from gpupool import Backend, DeviceError, Transfer
from gpupool_torch import batches, ipc, private
from gpupool_torch.notices import warn_once
from gpupool_torch.snapshots import Snapshot

_RESIZABLE = 1 << 18  # up to this size a tensor gets ordinary storage, which `resize_` and `out=` can grow
_IN_WSL = os.path.exists("/dev/dxg")  # where a CUDA IPC handle can be made, and may then fail to open

_private: dict[int, object] = {}
"""The ids of storages known not to be shared. A WeakSet's callback is in Python, which would drop a Ctrl-C."""

if torch.__version__ < "2.3":  # it compares as a version, not as text
    warn_once(f"torch {torch.__version__} is too old for some tensors to cross. Install 2.3 or later.")


def reduce(obj: Any, transfer: Transfer) -> Any:
    if isinstance(obj, torch.Tensor):
        return _reduce_tensor(obj, transfer)
    if isinstance(obj, torch.Generator):
        return (getattr, (torch, "default_generator")) if obj is torch.default_generator else NotImplemented
    if isinstance(obj, torch.TypedStorage):
        return private.typed, (private.untyped(obj), obj.dtype)
    return _reduce_storage(obj, transfer)


def _reduce_tensor(obj: torch.Tensor, transfer: Transfer) -> Any:
    if private.has_gradient_hooks(obj):
        warn_once(
            "a tensor's gradient hooks do not cross to another process. Register them there, in an initializer or in "
            "the task."
        )
    if type(obj) is not torch.Tensor:  # torch rebuilds a subclass or a Parameter around a plain tensor or a storage
        return NotImplemented
    if obj.layout is not torch.strided:
        return _rebuild_sparse, obj.__reduce_ex__(5)
    if not (obj.is_cpu or obj.is_cuda) or obj.is_quantized or obj.is_nested:
        return NotImplemented
    with private.without_overrides():
        tensor = obj.detach()
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        if private.is_zero_tensor(tensor):
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        storage, offset = tensor.untyped_storage(), tensor.storage_offset()
        rebuild: Callable[..., torch.Tensor] = _rebuild_tensor
        source: object = storage
        if _lacks_memory(tensor, storage):
            rebuild, source = _rebuild_emptied, _Elements(_bytes_of(storage)[:0], transfer)
        elif not (is_linked(storage, transfer) and tensor.numel()):
            if transfer.inherited and _needs_storage(tensor, storage, transfer):
                if tensor.nbytes == storage.nbytes() and _is_dense(tensor):
                    transfer.memo["torch", id(storage)] = (
                        _Elements.of(tensor, transfer),
                        storage,
                    )  # for `_reduce_storage`
            elif transfer.inherited and _span(tensor) < tensor.numel():  # its elements overlap, as `unfold`'s do
                source, offset = _Elements.of(tensor.as_strided((_span(tensor),), (1,)), transfer), 0
            else:
                tensor = tensor if _is_dense(tensor) else tensor.contiguous()
                source, offset = _Elements.of(tensor, transfer), 0
    arguments = source, tensor.dtype, offset, tuple(tensor.shape), tensor.stride(), obj.requires_grad
    return rebuild, arguments, vars(obj) or None, None, None, _set_attributes


def _span(tensor: torch.Tensor) -> int:
    """The number of elements from its first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return int(sum(map(operator.mul, tensor.shape, tensor.stride())) - sum(tensor.stride()) + 1)


def _lacks_memory(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    """Whether its storage has been resized away, as FSDP does to the parameters that are not in use."""
    return bool(tensor.numel() and (tensor.storage_offset() + _span(tensor)) * tensor.element_size() > storage.nbytes())


def _needs_storage(tensor: torch.Tensor, storage: torch.UntypedStorage, transfer: Transfer) -> bool:
    """Whether to send an inherited tensor as a view of its whole storage, which other globals can then share."""
    size = tensor.element_size()
    start, length = cast(int, tensor.storage_offset()) * size, _span(tensor) * size
    is_all = length == storage.nbytes()
    return bool(tensor.numel()) and (transfer.shares_memory(storage, start, start + length, is_all=is_all) or is_all)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one block, in any order, as a transposed or channels-last tensor's do."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def is_linked(storage: torch.UntypedStorage, transfer: Transfer) -> bool:
    """Whether the receiver gets the very same memory."""
    if transfer.kind == "snapshot":
        return False
    if (place := storage.device.type) == "cuda":
        return transfer.kind == "link" and transfer.receiver_sees(_gpu_of(storage, transfer)) is not False
    return place == "cpu" and (_torch_shares(storage) or _shared_file(storage, transfer) is not None)


def _torch_shares(storage: torch.UntypedStorage) -> bool:
    try:
        return storage.is_shared() and private.shared_fd(storage) >= 0  # `from_file` keeps no descriptor
    except RuntimeError:  # under the file_system strategy, it has a name instead
        return True


def _shared_file(storage: torch.UntypedStorage, transfer: Transfer) -> tuple[object, int] | None:
    """Where a storage is, if torch was given its memory, and that is a RawArray, a mapped file or the like."""
    if not transfer.inherited or storage.resizable() or id(storage) in _private:
        return None
    # Pinned memory is shared by the driver, not the user. Asking comes last, as an older torch starts CUDA for it.
    place = transfer.shared_file(storage.data_ptr(), copy_is_fine=lambda: _bytes_of(storage).is_pinned())
    if place is None:
        # Asking is slow, and each call asks about every global.
        _private[id(storage)] = weakref.ref(storage, functools.partial(_private.pop, id(storage)))
    return place


def _gpu_of(data: Any, transfer: Transfer) -> str:
    if (key := ("torch", data.device)) not in transfer.memo:  # asking takes longer than pickling a tensor
        transfer.memo[key] = Backend.gpu_id(data.device.index)
    return cast(str, transfer.memo[key])


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _flat(dense: torch.Tensor) -> torch.Tensor:
    start = cast(int, dense.storage_offset()) * dense.element_size()
    return _bytes_of(dense.untyped_storage())[start : start + dense.nbytes]


def _reduce_storage(storage: torch.UntypedStorage, transfer: Transfer) -> Any:
    if known := transfer.memo.get(("torch", id(storage))):
        return _same, (known[0],)
    if storage.device.type not in ("cpu", "cuda"):
        return NotImplemented
    if not (is_linked(storage, transfer) and storage.nbytes()):
        return _same, (_Elements.of(_bytes_of(storage), transfer),)
    if storage.device.type == "cpu":
        if not _torch_shares(storage):
            return _from_file, (_shared_file(storage, transfer), storage.nbytes())
        if torch.multiprocessing.get_sharing_strategy() == "file_system":
            return reductions.reduce_storage(storage)
        fd, size = private.share_fd(storage)
        reductions.shared_cache[reductions.fd_id(fd)] = reductions.StorageWeakRef(storage)
        return reductions.rebuild_storage_fd, (torch.UntypedStorage, DupFd(fd), size)
    gpu = _gpu_of(storage, transfer)
    try:
        link = ipc.link(storage, gpu, transfer)
    except RuntimeError as error:
        _warn_of_copy(str(error).partition("\n")[0])
        return _same, (_Elements.of(_bytes_of(storage), transfer),)
    is_certain = transfer.receiver_sees(gpu) and not _IN_WSL
    return _open_link, (link, None if is_certain else _host_buffer(_bytes_of(storage), transfer))


def _warn_of_copy(reason: str) -> None:
    reason = re.sub(r"0x[0-9a-f]+", "...", reason)  # an address would make each warning a new one
    warn_once(
        f"a CUDA tensor crosses as a copy, so neither process will see the other's writes. CUDA IPC cannot share it "
        f"({reason}). Send tensor.cpu() if a copy is what you want."
    )


def _host_buffer(dense: torch.Tensor, transfer: Transfer) -> object:
    if not dense.numel():
        return bytearray()

    def fill(target: memoryview) -> None:
        if dense.is_cuda:
            torch.frombuffer(target, dtype=torch.uint8).copy_(_flat(dense))
        else:  # torch's own copy would start OpenMP threads, after which the user's process cannot fork
            transfer.copy_bytes(target, batches.memory_of(dense))

    return transfer.buffer(dense.nbytes, fill)


class _Elements:
    """A dense tensor's bytes, which unpickle as a storage. Tensors over the same bytes share one."""

    def __init__(self, dense: torch.Tensor, transfer: Transfer) -> None:
        self._dense, self._transfer = dense, transfer

    @classmethod
    def of(cls, dense: torch.Tensor, transfer: Transfer) -> _Elements:
        key = "torch", dense.device, dense.data_ptr(), dense.nbytes
        known: _Elements | None = transfer.memo.get(key)
        if known is None or not dense.nbytes:
            known = transfer.memo[key] = cls(dense, transfer)
        return known

    def __reduce__(self) -> tuple[Any, ...]:
        dense, transfer = self._dense, self._transfer
        gpu = _gpu_of(dense, transfer) if dense.is_cuda else None
        if (
            gpu is not None
            and transfer.kind == "snapshot"
            and dense.nbytes
            and transfer.receiver_sees(gpu) is not False
        ):
            if (snapshot := transfer.memo.get(("torch", gpu))) is None:
                snapshot = transfer.memo["torch", gpu] = Snapshot(dense.device, gpu, transfer)
            return snapshot.add(dense)
        return from_host, (_host_buffer(dense, transfer), gpu)


def _place(gpu: str | None) -> int | None:
    return None if gpu is None or torch.version.cuda is None else Backend.gpu_index(gpu)


def from_host(buffer: Any, gpu: str | None) -> torch.UntypedStorage:
    with private.without_overrides():  # a default device must not apply here
        flat = torch.frombuffer(buffer, dtype=torch.uint8) if len(buffer) else torch.empty(0, dtype=torch.uint8)
        index = _place(gpu)
        if index is not None:
            return flat.to(torch.device("cuda", index)).untyped_storage()
        if len(buffer) >= _RESIZABLE:
            return flat.untyped_storage()
        storage = torch.UntypedStorage(len(buffer), device="cpu")
        ctypes.memmove(storage.data_ptr(), flat.data_ptr(), len(buffer))  # without OpenMP, as in `_host_buffer`
        return storage


def _from_file(place: tuple[Any, int], size: int) -> torch.UntypedStorage:
    with private.without_overrides(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parent has been told if it is read-only
        return torch.frombuffer(place[0], dtype=torch.uint8, offset=place[1], count=size).untyped_storage()


def _open_link(link: ipc.Link, copy: Any) -> torch.UntypedStorage:
    try:
        storage = ipc.open_link(link, _place(link.gpu))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        if copy is None:
            raise DeviceError(
                f"A tensor was sent for sharing on {link.gpu}, but CUDA IPC does not work here ({reason}). Send "
                "tensor.cpu(), or use gpupool.share(), which falls back on a copy."
            ) from error
        _warn_of_copy(reason)
        storage = None
    if storage is not None:
        return storage
    if copy is None:
        raise DeviceError(
            f"A tensor was sent for sharing on {link.gpu}, which this process cannot see. Start the receiver before "
            "putting the tensor in the queue, or send tensor.cpu()."
        )
    return from_host(copy, link.gpu)


def _rebuild_sparse(rebuild: Any, arguments: tuple[Any, ...]) -> Any:
    tensor = rebuild(*arguments)
    private.stop_tracking_sparse(tensor)
    return tensor


def _same(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return storage


def _rebuild_tensor(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor


def _rebuild_emptied(storage: torch.UntypedStorage, *layout: Any) -> torch.Tensor:
    tensor = _rebuild_tensor(storage, *layout)  # which grows the storage, with whatever was in that memory
    storage.resize_(0)
    return tensor


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
