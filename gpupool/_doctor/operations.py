"""In a worker: one small computation, through the bare driver or through a framework."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from gpupool import _identity
from gpupool._devices.driver import LIBRARY
from gpupool._errors import DeviceError

# Each needs a kernel, which is what shows a build that is too old for its GPU. Any other backend has been
# asked to `start`, and has its health checked after the task.
_SUMS_OF_FOUR_ONES: dict[str, Callable[[Any, Any], object]] = {
    "cupy": lambda cupy, device: cupy.ones(4).sum().item(),
    "jax": lambda jax, device: jax.device_put(jax.numpy.ones(4), device).sum().item(),
    "mxnet": lambda mxnet, device: mxnet.nd.ones(4, device).sum().asscalar(),
    "numpy": lambda numpy, device: numpy.ones(4).sum(),
    "torch": lambda torch, device: torch.ones(4, device=device).sum().item(),
}


def through_framework() -> str:
    """Use this worker's named backend, and return its framework's version."""
    backend = _identity.this.backend
    assert backend is not None
    module = sys.modules.get(backend.module)
    operation, device = _SUMS_OF_FOUR_ONES.get(backend.module), _identity.current_device()
    if operation and (backend.module, str(device)) != ("cupy", "cpu"):  # without a GPU, all it can do is import
        total = operation(module, device)
        if total != 4:
            raise DeviceError(f"four ones added up to {total}")
    return str(getattr(module, "__version__", ""))


def through_driver() -> str:
    """Have this worker's GPU fill a word of its memory, and read it back."""
    driver = ctypes.CDLL(LIBRARY)

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            meaning = ctypes.c_char_p()
            driver.cuGetErrorName(code, ctypes.byref(meaning))
            raise DeviceError(f"{name} failed with {(meaning.value or b'an unknown error').decode()} ({code})")

    context, address, word = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_uint32()
    pattern, size = 0x600D_CAFE, ctypes.c_size_t(ctypes.sizeof(word))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(address), size)
    call("cuMemsetD32_v2", address, ctypes.c_uint32(pattern), ctypes.c_size_t(1))
    call("cuMemcpyDtoH_v2", ctypes.byref(word), address, size)
    if word.value != pattern:
        raise DeviceError(f"wrote {pattern:#x} to the GPU, and read {word.value:#x}")
    return ""
