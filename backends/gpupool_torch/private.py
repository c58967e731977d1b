"""Every private name of torch that this backend uses, so that a new torch is checked against one file."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import parametrize

without_overrides = torch._C.DisableTorchFunction
"""A context in which neither a subclass nor a default device changes what torch's functions do."""


def has_cuda_context(index: int) -> bool:
    """Every public way to ask would create the context."""
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


def synchronize(index: int) -> None:
    """Once CUDA has started. The public function spends most of its time choosing a device, even the current one."""
    if index == torch._C._cuda_getDevice():
        torch._C._cuda_synchronize()
    else:
        torch.cuda.synchronize(index)


def when_cuda_starts(action: Callable[[], object]) -> None:
    """Run `action` now if CUDA has started, and otherwise when it does."""
    torch.cuda._lazy_call(action)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is one of autograd's zeros, which have no memory."""
    return tensor._is_zerotensor()


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    with without_overrides():
        return bool(tensor._backward_hooks or getattr(tensor, "_post_accumulate_grad_hooks", None))


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """The public method warns that typed storages are deprecated, and so does the public constructor."""
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def stop_tracking_sparse(tensor: torch.Tensor) -> None:
    """torch keeps each unpickled sparse tensor for `torch.load` to validate, which here would be for ever."""
    waiting = torch._utils._sparse_tensors_to_validate
    waiting[:] = [other for other in waiting if other is not tensor]


def restore_parametrized_class(module: torch.nn.Module, names: list[str]) -> None:
    """Give a parametrized module its own class. The public way would also run the parametrization."""
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)


# Sharing a storage's memory is public only through torch's own pickler, which shares every tensor that it sees.


def shared_fd(storage: Any) -> int:
    """The descriptor of a storage in shared memory, or -1 if it keeps none."""
    return int(storage._get_shared_fd())


def share_fd(storage: Any) -> tuple[int, int]:
    """A shared CPU storage's descriptor and size."""
    fd, size = storage._share_fd_cpu_()
    return fd, size


def make_ipc_handle(storage: Any) -> tuple[Any, ...]:
    return tuple(storage._share_cuda_()[1:])


def open_ipc_handle(index: int, handle: tuple[Any, ...]) -> torch.UntypedStorage:
    return torch.UntypedStorage._new_shared_cuda(index, *handle)


def release_ipc_counter(handle: tuple[Any, ...]) -> None:
    """Tell the owner that the one receiver which torch expects will not use the memory."""
    torch.UntypedStorage._release_ipc_counter_cuda(*handle[3:5])


def set_default_group(group: Any, world_size: int, backend: str) -> None:
    """`init_process_group` would connect to the other ranks, and its fake backend lets collectives do nothing."""
    world = torch.distributed.distributed_c10d._world
    world.default_pg = group
    world.pg_map[group], world.pg_names[group] = (backend, None), group.group_name  # type: ignore[assignment]
    world.pg_group_ranks[group] = {rank: rank for rank in range(world_size)}


def before_loader_worker_runs(action: Callable[[], object]) -> None:
    """Patch the function that the stock loader's workers run, before one is unpickled. It has no hook of ours."""
    module = torch.utils.data._utils.worker
    loop = module._worker_loop

    @functools.wraps(loop)
    def run(*args: Any, **kwargs: Any) -> None:
        action()
        loop(*args, **kwargs)

    module._worker_loop = run
