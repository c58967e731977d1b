"""Asking the CUDA driver about this process, without starting it or making a context.

The driver is asked, and not a framework, because any library may have started it.
"""

from __future__ import annotations

import ctypes
import os
import uuid
from collections.abc import Callable

LIBRARY = "libcuda.so.1"
_NOT_STARTED = 3
_STARTED = (0, 100)  # success, and "no device"
# These say that there is nothing to wait for: the driver or the context is gone, or a stream is being captured.
_HARMLESS = frozenset({0, _NOT_STARTED, 4, 100, 201, 709, *range(900, 910)})


def _started() -> tuple[ctypes.CDLL, int] | None:
    """The driver and its number of GPUs, if it has started in this process."""
    try:
        driver = ctypes.CDLL(LIBRARY, os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return None
    count = ctypes.c_int()
    return (driver, count.value) if driver.cuDeviceGetCount(ctypes.byref(count)) in _STARTED else None


def cuda_started() -> bool:
    """A framework's own flag would miss calls such as torch.cuda.is_available()."""
    return _started() is not None


_uuids: list[tuple[str, ...]] = []


def gpu_uuids() -> tuple[str, ...] | None:
    """The GPUs that CUDA found when it started, without "GPU-" or "MIG-". None if it has not started."""
    if not _uuids and (started := _started()):
        driver, count = started
        read = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
        buffers = [ctypes.create_string_buffer(16) for _ in range(count)]
        if not any(read(buffer, device) for device, buffer in enumerate(buffers)):
            _uuids.append(tuple(str(uuid.UUID(bytes=buffer.raw)) for buffer in buffers))
    return _uuids[0] if _uuids else None


def _is_active(driver: ctypes.CDLL, device: int) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    # This call can itself fail on a spoiled context, which the caller must get to see.
    return bool(driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)) or active.value)


def gpus_with_context() -> list[int]:
    """The indexes of the GPUs on which this process has a primary context."""
    started = _started()
    return [device for device in range(started[1]) if _is_active(started[0], device)] if started else []


def _synchronize(driver: ctypes.CDLL, count: int) -> int:
    """Wait for the current context and every primary one, and return the first lasting error, or 0."""
    current, primary = ctypes.c_void_p(), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(current))
    codes = [driver.cuCtxSynchronize()] if current else []
    for device in range(count):
        if not _is_active(driver, device):
            continue
        codes.append(driver.cuDevicePrimaryCtxRetain(ctypes.byref(primary), device))
        if codes[-1]:
            continue
        if primary.value != current.value:  # another thread or another library works in it
            driver.cuCtxSetCurrent(primary)
            codes.append(driver.cuCtxSynchronize())
            driver.cuCtxSetCurrent(current)
        driver.cuDevicePrimaryCtxRelease_v2(device)
    return next((code for code in codes if code not in _HARMLESS), 0)


def error_message(driver: ctypes.CDLL, code: int) -> str:
    meaning = ctypes.c_char_p()
    driver.cuGetErrorString(code, ctypes.byref(meaning))
    return f"CUDA error {code}: {(meaning.value or b'unknown error').decode()}"


def health_check() -> Callable[[], None] | None:
    """A function that waits for this process's GPU work, and raises if a context is spoiled. None without a driver.

    The library is loaded here, which does not start it, so that the function is one quick call until CUDA starts.
    """
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError:
        return None
    if not hasattr(driver, "cuDevicePrimaryCtxRelease_v2"):  # older than CUDA 11
        return None
    count = ctypes.c_int()
    get_count, into_count = ctypes.PyDLL(LIBRARY).cuDeviceGetCount, ctypes.byref(count)

    def check() -> None:
        if get_count(into_count) != _NOT_STARTED and (code := _synchronize(driver, count.value)):
            raise RuntimeError(error_message(driver, code))

    return check
