"""Tensors and modules in a service."""

from __future__ import annotations

import ctypes
import functools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

_STAGED_BY_DRIVER = 1 << 16  # CUDA takes a copy of this many bytes at once, for less than page-locked memory costs


class _Memory(ctypes.c_ubyte * (1 << 46)):  # type: ignore[misc]
    """A tensor's memory as a buffer. `Tensor.numpy` would need NumPy, and refuses bfloat16."""

    owner: torch.Tensor


def memory_of(dense: torch.Tensor) -> memoryview:
    if not (size := dense.nbytes):
        return memoryview(bytearray())
    memory = _Memory.from_address(dense.data_ptr())
    memory.owner = dense
    return memoryview(memory).cast("B")[:size]


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_host(tensor: torch.Tensor) -> tuple[str, tuple[int, ...], memoryview] | None:
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    host = tensor.cpu()
    if host.is_conj() or host.is_neg() or not host.is_contiguous():
        host = host.detach().resolve_conj().resolve_neg().contiguous()
    if not host.data_ptr() and host.numel():  # a subclass that only wraps other tensors
        return None
    return _name_of(host.dtype), tuple(host.shape), memory_of(host)


def from_host(dtype: str, shape: tuple[int, ...], fill: Callable[[memoryview], object], gpu: int | None) -> Any:
    if not isinstance(kind := vars(torch).get(dtype), torch.dtype):
        return None
    # torch keeps page-locked memory for reuse, and holds each block back until its copy has finished.
    pins = gpu is not None and math.prod(shape) * kind.itemsize > _STAGED_BY_DRIVER
    host = torch.empty(shape, dtype=kind, device="cpu", pin_memory=pins)
    fill(memory_of(host))
    return host if gpu is None else host.cuda(gpu, non_blocking=True)


def _modules_of(func: Any, seen: dict[int, object]) -> Iterator[torch.nn.Module]:
    """Those behind methods, partials and wrappers such as `torch.compile`, and in the containers that a partial has."""
    if isinstance(func, torch.nn.Module):
        yield func
    elif isinstance(func, functools.partial):
        yield from _modules_of([func.func, func.args, func.keywords], seen)
    elif isinstance(func, (list, tuple, dict)) and id(func) not in seen:
        seen[id(func)] = func
        for part in func.values() if isinstance(func, dict) else func:
            yield from _modules_of(part, seen)
    elif isinstance(func, types.MethodType):
        yield from _modules_of(func.__self__, seen)
    elif isinstance(func, types.FunctionType):
        yield from _modules_of(vars(func).get("__wrapped__"), seen)


def prepare_model(func: Any, device: torch.device) -> Any:
    for module in _modules_of(func, {}):
        # A model that is spread over a replica's several GPUs was placed so on purpose.
        places = {tensor.device for tensor in module.parameters()}
        is_spread = len(places) > 1 and all(place.type == "cuda" for place in places)
        if not is_spread and places != {torch.device("meta")}:  # `functional_call` is given the latter's parameters
            module.to(device)
        module.eval()
    return func
