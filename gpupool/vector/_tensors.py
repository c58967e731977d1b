"""`to_device`: observations as torch tensors, copied to a GPU straight from the page-locked buffers."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gpupool._devices.driver import LIBRARY
from gpupool._shm import segments
from gpupool.vector._buffers import Buffers
from gpupool_torch.devices import parse_device

_FOR_ALL_CONTEXTS = 1


def _usable(name: Any) -> torch.device:
    device = parse_device(name)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def _unlock(memory: memoryview, pid: int) -> None:
    if os.getpid() == pid:
        torch.cuda.cudart().cudaHostUnregister(segments.address_of(memory))


class Tensors:
    def __init__(self, device: Any) -> None:
        self._device = _usable(device)
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._sources: list[torch.Tensor | None] = []
        self._unlock: Callable[[], object] = bool

    def attach(self, buffers: Buffers) -> None:
        self._sources = [None if array is None else torch.from_numpy(array) for array in buffers.observations]
        if self._stream is None:
            return
        memory = buffers.file.view
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()  # which makes the context current
            # The driver is called, as a refusal from CUDA's runtime would also fail torch's next kernel.
            lock = ctypes.CDLL(LIBRARY).cuMemHostRegister_v2
            address, size = ctypes.c_void_p(segments.address_of(memory)), ctypes.c_size_t(len(memory))
            if lock(address, size, _FOR_ALL_CONTEXTS) == 0:  # if not, the copies are only slower
                self._unlock = weakref.finalize(self, _unlock, memory, os.getpid())

    def fetch(self, ids: list[int] | None) -> list[Any]:
        """A new tensor for each leaf, or None for a loose one. The workers may overwrite the buffers at once."""
        sources = self._sources if ids is None else [None if s is None else s[ids] for s in self._sources]
        if self._stream is None:
            return [None if s is None else s.to(self._device, copy=ids is None) for s in sources]
        with torch.cuda.stream(self._stream):  # so that the copy does not queue behind the caller's kernels
            tensors = [None if s is None else s.to(self._device, non_blocking=True) for s in sources]
        consumer = torch.cuda.current_stream(self._device)
        for tensor in tensors:
            if tensor is not None:
                tensor.record_stream(consumer)
        self._stream.synchronize()
        return tensors

    def to_host(self, actions: Any) -> Any:
        """Tensors as NumPy arrays, which shared memory can carry, and which start CUDA in no worker."""
        if isinstance(actions, torch.Tensor):
            return (actions.float() if actions.dtype is torch.bfloat16 else actions).numpy(force=True)
        if isinstance(actions, Mapping):
            return {key: self.to_host(part) for key, part in actions.items()}
        if type(actions) is tuple or type(actions) is list:
            return type(actions)(map(self.to_host, actions))
        return actions

    def close(self) -> None:
        self._unlock()
        self._sources = []
