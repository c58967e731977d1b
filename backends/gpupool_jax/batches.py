"""JAX's arrays as a service's items and results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from gpupool_jax import arrays
from gpupool_numpy import batches

_KEY_IMPLS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def to_host(array: Any) -> tuple[str, tuple[int, ...], memoryview] | None:
    if type(array).__name__ != "PRNGKeyArray":
        return batches.to_host(array)
    data = batches.to_host(jax.random.key_data(array)) if str(array.dtype) in _KEY_IMPLS else None
    return data and (str(array.dtype), array.shape, data[2])


def from_host(dtype: str, shape: tuple[int, ...], fill: Callable[[memoryview], object], gpu: int | None) -> Any:
    if dtype in _KEY_IMPLS:
        data = jax.device_put(batches.from_host(dtype, shape, fill), arrays.device_at(gpu))
        return jax.random.wrap_key_data(data, impl=_KEY_IMPLS[dtype])
    if not batches.is_numeric(dtype):
        return None
    host = batches.from_host(jax.numpy.dtype(dtype), shape, fill)
    narrow = jax.dtypes.canonicalize_dtype(host.dtype)
    if narrow != host.dtype and narrow.kind in "iu" and (host.astype(narrow) != host).any():
        raise OverflowError(f"JAX would cut an integer down to {narrow}, which cannot hold it. Set jax_enable_x64.")
    return jax.device_put(host, arrays.device_at(gpu))
