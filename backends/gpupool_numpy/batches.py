"""NumPy's arrays as a service's items and results. The backends that convert by way of NumPy use this too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_KEY_WORDS = {"key<fry>": 2, "key<rbg>": 4, "key<urbg>": 4}  # JAX's random keys, as `jax.random.key_data` gives them


def is_numeric(dtype: str) -> bool:
    return dtype.startswith(("bool", "int", "uint", "float", "bfloat", "complex"))


@functools.lru_cache(256)
def _name(dtype: Any) -> str | None:
    if dtype.kind in "mMSU":
        return str(dtype.str)
    return dtype.name if is_numeric(dtype.name) else None


def bytes_of(array: Any) -> memoryview:
    """The memory of a C-contiguous array."""
    try:
        return memoryview(array).cast("B")
    except (TypeError, ValueError):  # it is empty, or its dtype has no format that Python knows
        return memoryview(array.reshape(-1).view("u1"))


def to_host(array: Any) -> tuple[str, tuple[int, ...], memoryview] | None:
    import numpy

    array = numpy.asarray(array, None if array.dtype.isnative else array.dtype.newbyteorder("="), "C")
    name = _name(array.dtype)
    return None if name is None else (name, array.shape, bytes_of(array))


def from_host(dtype: Any, shape: tuple[int, ...], fill: Callable[[memoryview], object]) -> Any:
    import numpy

    if type(dtype) is str and dtype in _KEY_WORDS:
        dtype, shape = "uint32", (*shape, _KEY_WORDS[dtype])
    is_bfloat16 = type(dtype) is str and dtype == "bfloat16"  # which NumPy lacks: it is the upper half of a float32
    array = numpy.empty(shape, numpy.uint16 if is_bfloat16 else dtype)
    fill(bytes_of(array))
    return numpy.asarray(array.astype(numpy.uint32) << numpy.uint32(16)).view(numpy.float32) if is_bfloat16 else array
