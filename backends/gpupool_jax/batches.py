"""JAX's arrays as a service's items and results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from gpupool_jax import arrays
from gpupool_numpy import batches


@functools.cache
def _key_types() -> dict[str, tuple[str, tuple[int, ...]]]:
    """By the dtype of `jax.random.key`: its implementation, and the shape of one key's data."""
    found = {}
    for impl in "threefry2x32", "rbg", "unsafe_rbg":
        key = jax.eval_shape(functools.partial(jax.random.key, 0, impl=impl))
        found[str(key.dtype)] = impl, jax.eval_shape(jax.random.key_data, key).shape
    return found


def to_host(array: Any) -> tuple[str, tuple[int, ...], memoryview] | None:
    if type(array).__name__ != "PRNGKeyArray":
        return batches.to_host(array)
    data = batches.to_host(jax.random.key_data(array)) if str(array.dtype) in _key_types() else None
    return data and (str(array.dtype), array.shape, data[2])


def from_host(dtype: str, shape: tuple[int, ...], fill: Callable[[memoryview], object], gpu: int | None) -> Any:
    if dtype.startswith("key<"):
        impl, data_shape = _key_types()[dtype]
        return jax.random.wrap_key_data(from_host("uint32", shape + data_shape, fill, gpu), impl=impl)
    if not batches.is_numeric(dtype):
        return None
    host = batches.from_host(jax.numpy.dtype(dtype), shape, fill)
    narrow = jax.dtypes.canonicalize_dtype(host.dtype)
    if narrow != host.dtype and narrow.kind in "iu" and (host.astype(narrow) != host).any():
        raise OverflowError(f"JAX would cut an integer down to {narrow}, which cannot hold it. Set jax_enable_x64.")
    return jax.device_put(host, arrays.device_at(gpu))
