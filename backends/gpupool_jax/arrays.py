"""How JAX's arrays and devices cross. An array goes as NumPy data, with what JAX's own pickles lose."""

from __future__ import annotations

import contextlib
from typing import Any

import jax
import numpy

from gpupool import Backend

_PROBE = numpy.zeros((), numpy.float32)


def _gpus() -> list[Any]:
    return jax.local_devices() if jax.default_backend() == "gpu" else []


def device_at(index: int | None) -> Any:
    """The GPU with this CUDA number, or the CPU if there is none, or JAX was told to leave it alone."""
    gpus = [] if index is None else [gpu for gpu in _gpus() if gpu.local_hardware_id == index]
    return gpus[0] if gpus else jax.local_devices(backend="cpu")[0]


def touch_gpus() -> None:
    """JAX cannot be asked whether a context is spoiled, but a transfer to one fails."""
    for gpu in _gpus():
        jax.device_put(_PROBE, gpu).block_until_ready()


def _id_of(device: Any) -> str | None:
    return Backend.gpu_id(device.local_hardware_id) if device.platform == "gpu" else None


def _find_device(gpu: str | None) -> Any:
    return device_at(None if gpu is None else Backend.gpu_index(gpu))


def reduce(obj: Any) -> Any:
    if isinstance(obj, jax.Device):
        return _find_device, (_id_of(obj),)
    if obj.weak_type:  # made from Python scalars; only JAX's own pickle can make one again
        return NotImplemented
    devices = obj.devices()
    whole = len(devices) == 1  # a sharded array is gathered, since the receiver has other devices
    gpu = _id_of(*devices) if whole else None
    return _rebuild, (numpy.asarray(obj), gpu, whole and obj.committed)


def _allowing(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """JAX would silently halve a 64-bit array in a process that has not enabled x64."""
    if jax.dtypes.canonicalize_dtype(dtype) == dtype:
        return contextlib.nullcontext()
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # it moved in JAX 0.8
    return home.enable_x64(True)  # type: ignore[no-any-return]


def _rebuild(host: Any, gpu: str | None, committed: bool) -> Any:
    with _allowing(host.dtype):
        if committed:
            array = jax.device_put(host, _find_device(gpu))
        elif gpu is None:
            array = jax.device_put(host)
        else:  # on its own GPU, yet free to be combined with arrays from the others
            with jax.default_device(_find_device(gpu)):
                array = jax.device_put(host)
    return array.block_until_ready()
