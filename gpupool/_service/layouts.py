"""Items and results as bytes: taking them apart, stacking them into a batch, and splitting a batch's result.

An object becomes a *layout*, which is a tree of plain tuples, and the bytes of its leaves in order. Items can be
stacked if their layouts are equal. A leaf that is pickled starts with its length. All that is known of arrays comes
from the backends.
"""

from __future__ import annotations

import collections
import functools
import pickle
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpupool import _registry
from gpupool._backend import Backend
from gpupool._errors import serialization_error
from gpupool._interrupts import reraise_interrupt
from gpupool._options import is_installed
from gpupool._serialize import bundles, failures
from gpupool._serialize.bundles import ResultPacker

ARRAY, NUMBER, OBJECT, TUPLE, LIST, DICT, PICKLED_KEYS, NAMED_TUPLE = range(8)
"""A layout starts with one of these.

- (ARRAY or NUMBER, backend's name or struct format, dtype, shape, bytes)
- (OBJECT, name of its type), followed by a backend's name for a list that holds its arrays
- (a container, its keys or name, its children's layouts). The last two kinds have a pickled leaf before the children.
"""

Layout = tuple[Any, ...]
Parts = list[bytes | memoryview]
Flat = tuple[Layout, Parts]

_NUMBERS = {
    cls: (NUMBER, code, dtype, (), struct.calcsize(code))
    for cls, code, dtype in [(bool, "?", "bool"), (int, "q", "int64"), (float, "d", "float64")]
}
_PLAIN = frozenset({str, bytes, type(None), bool, int, float, complex})
_LENGTH = struct.Struct("Q")


@functools.lru_cache(256)
def _backend_of(cls: type) -> Backend | None:
    return next((backend for backend in _registry.in_use() if backend.is_array(cls)), None)


_backend_named = functools.cache(_registry.find)
_has_numpy = functools.cache(functools.partial(is_installed, "numpy"))


def _with_length(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


@functools.lru_cache(64)
def _pickled_class(cls: type, serializer: str) -> bytes:
    return _with_length(bundles.dumps(cls, serializer, "copy"))


def _is_struct_of_arrays(obj: tuple[Any, ...]) -> bool:
    return hasattr(obj, "n_sequence_fields") and any(map(_backend_of, map(type, obj)))


@functools.lru_cache(64)
def _named_tuple_like(cls: Any) -> type:
    """For the likes of what `torch.max` returns, which would have its receiver import the framework."""
    return collections.namedtuple(cls.__name__, cls.__match_args__, module="gpupool")


class FailurePacker(ResultPacker):
    """Packs an exception for any relative. A caller may lack the script's classes, so they go with it."""

    def __init__(self, serializer: str) -> None:
        self._serializer = serializer

    def pack(self, obj: object, name: str = "result") -> bytes:
        return bundles.dumps(obj, self._serializer, "copy", name)


class Flattener:
    def __init__(self, serializer: str, name: str, *, for_stacking: bool) -> None:
        """For stacking, any mapping is a dict and a list is a leaf. Otherwise the object must come back as it was.

        `name` is what an error calls the objects.
        """
        self._serializer, self._name, self._for_stacking = serializer, name, for_stacking

    def _pickle(self, obj: object) -> bytes:
        return _with_length(bundles.dumps(obj, self._serializer, "copy", self._name))

    def flatten(self, obj: Any, parts: Parts) -> Layout:
        """Append the object's bytes to `parts`, some as views of its own memory."""
        cls: Any = type(obj)
        if cls in _NUMBERS and (cls is not int or -(1 << 63) <= obj < 1 << 63):
            parts.append(struct.pack(_NUMBERS[cls][1], obj))
            return _NUMBERS[cls]
        if cls in _PLAIN:
            parts.append(_with_length(pickle.dumps(obj, 5)))
            return OBJECT, cls.__name__
        if (backend := _backend_of(cls)) and (host := backend.to_host(obj)):
            parts.append(host[2])
            return ARRAY, backend.name, host[0], host[1], len(host[2])
        if cls is list and _PLAIN.issuperset(map(type, obj)):
            parts.append(_with_length(pickle.dumps(obj, 5)))
            return OBJECT, "list"
        is_container = cls in (dict, tuple) or (isinstance(obj, Mapping) if self._for_stacking else cls is list)
        if is_container or (isinstance(obj, tuple) and (hasattr(cls, "_fields") or _is_struct_of_arrays(obj))):
            kind, label, children = self._open(obj, parts)
            return kind, label, tuple([self.flatten(child, parts) for child in children])
        parts.append(self._pickle(obj))
        for backend in map(_backend_of, map(type, obj)) if cls is list else ():
            if backend and backend.name != "numpy":  # its caller expects results of the same kind
                return OBJECT, "list", backend.name
        return OBJECT, cls.__qualname__

    def _open(self, container: Any, parts: Parts) -> tuple[int, object, Sequence[Any]]:
        if isinstance(container, Mapping):
            keys = tuple(container.keys())
            children = [container[key] for key in keys]
            if {str, int}.issuperset(map(type, keys)):
                return DICT, keys, children
            parts.append(self._pickle(keys))
            return PICKLED_KEYS, repr(keys), children
        cls: Any = type(container)
        if hasattr(cls, "n_sequence_fields"):
            cls = _named_tuple_like(cls)
        if not hasattr(cls, "_fields"):
            return LIST if cls is list else TUPLE, None, container
        parts.append(_pickled_class(cls, self._serializer))
        return NAMED_TUPLE, (cls.__qualname__, cls._fields), container

    def split(self, result: Any, count: int, path: str = "") -> list[Flat]:
        """Divide what `func` returned among the `count` items of its batch."""
        cls: Any = type(result)
        if (backend := _backend_of(cls)) and (host := backend.to_host(result)):
            dtype, shape, data = host
            _check_length(shape[0] if shape else None, count, path)
            size = len(data) // count
            layout = ARRAY, backend.name, dtype, shape[1:], size
            return [(layout, [data[row * size : (row + 1) * size]]) for row in range(count)]
        if isinstance(result, (Mapping, tuple)):
            head: Parts = []
            kind, label, children = self._open(result, head)
            keys = result.keys() if isinstance(result, Mapping) else range(len(result))
            if not len(children):
                if path:  # such as an `info` with nothing in it
                    return [((kind, label, ()), head)] * count
                _check_length(0, count, path)
            columns = [self.split(child, count, f"{path}[{key!r}]") for key, child in zip(keys, children, strict=True)]
            return [
                ((kind, label, tuple([layout for layout, _ in row])), [*head, *(p for _, parts in row for p in parts)])
                for row in zip(*columns, strict=True)
            ]
        if result is None and path:  # such as an output that a model was not asked for
            result = [None] * count
        if not isinstance(result, (list, range)) and not (hasattr(cls, "__array_interface__") and result.shape):
            raise TypeError(
                f"func's result{path} is of type {type(result).__name__}, which cannot be split among a batch's items. "
                "Leave it out, or give an array or a list with an entry for each item, or a dict or tuple of those."
            )
        _check_length(len(result), count, path)
        all_parts: list[Parts] = [[] for _ in range(count)]
        return [(self.flatten(entry, parts), parts) for entry, parts in zip(result, all_parts, strict=True)]


def _check_length(length: int | None, count: int, path: str) -> None:
    if length != count:
        found = "no first axis" if length is None else f"length {length}"
        advice = "Return one result for each item, along the first axis. A list is split by entry, and a tuple is not."
        raise ValueError(f"func's result{path} has {found}, for a batch of {count}. {advice}")


@functools.lru_cache(256)
def framework_of(layout: Layout) -> str:
    """The backend of the first array that is not NumPy's, or else NumPy's."""
    if layout[0] == OBJECT and len(layout) > 2:
        return str(layout[2])
    if layout[0] < TUPLE:
        return str(layout[1]) if layout[0] == ARRAY else "numpy"
    return next((name for name in map(framework_of, layout[2]) if name != "numpy"), "numpy")


@functools.lru_cache(256)
def has_pickles(layout: Layout) -> bool:
    return layout[0] in (OBJECT, PICKLED_KEYS, NAMED_TUPLE) or (layout[0] >= TUPLE and any(map(has_pickles, layout[2])))


def _load(data: memoryview | bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        reraise_interrupt(error)
        raise failures.load_error("A service's item or result", error) from error


_load_class = functools.lru_cache(64)(_load)


class Reader:
    """Reads the bytes of one object, or of several with the same layout side by side. It keeps no view of them.

    Arrays are made by `backend` on `gpu`, or by default by the framework that they came from, on the CPU.
    """

    def __init__(self, sources: list[Any], backend: Backend | str | None = None, gpu: int | None = None) -> None:
        self._sources, self._offset = sources, 0
        self._backend, self._gpu = _backend_named(backend) if isinstance(backend, str) else backend, gpu

    def read(self, layout: Layout, *, stacked: bool) -> Any:
        kind = layout[0]
        if kind == ARRAY or (kind == NUMBER and stacked and _has_numpy()):
            return self._array(layout, (len(self._sources), *layout[3]) if stacked else layout[3])
        if kind < TUPLE:
            if kind == NUMBER:
                values = [struct.unpack_from(layout[1], source, self._offset)[0] for source in self._sources]
                self._offset += layout[4]
            else:
                values = list(map(_load, self._pickles()))
            return values if stacked else values[0]
        keys = _load(self._pickles()[0]) if kind == PICKLED_KEYS else layout[1]
        cls = _load_class(bytes(self._pickles()[0])) if kind == NAMED_TUPLE else tuple
        children = [self.read(child, stacked=stacked) for child in layout[2]]
        if kind in (DICT, PICKLED_KEYS):
            return dict(zip(keys, children, strict=True))
        return children if kind == LIST else tuple.__new__(cls, children)

    def _pickles(self) -> list[memoryview]:
        start = self._offset + _LENGTH.size
        ends = [(memoryview(s), start + _LENGTH.unpack_from(s, self._offset)[0]) for s in self._sources]
        self._sources, self._offset = [source[end:] for source, end in ends], 0
        return [source[start:end] for source, end in ends]

    def _array(self, layout: Layout, shape: tuple[int, ...]) -> Any:
        kind, origin, dtype, _, size = layout
        start, sources = self._offset, self._sources
        end = self._offset = start + size

        def fill(target: memoryview) -> None:
            at = 0
            for source in sources:
                target[at : at + size] = source[start:end]
                at += size

        backend = self._backend or _backend_named(origin if kind == ARRAY else "numpy")
        return _new_array(backend, dtype, shape, fill, self._gpu)


def _new_array(
    backend: Backend, dtype: str, shape: tuple[int, ...], fill: Callable[[memoryview], object], gpu: int | None
) -> Any:
    try:
        if (array := backend.from_host(dtype, shape, fill, gpu)) is not None:
            return array
        return _backend_named("numpy").from_host(dtype, shape, fill, None)
    except TypeError as error:
        raise serialization_error(f"NumPy cannot hold an array of {dtype}. Cast it first.", error) from error


def to_backend(batch: Any, backend: Backend, gpu: int | None) -> Any:
    """Turn the arrays in what `collate` returned into this backend's, on its device."""
    cls: Any = type(batch)
    if (origin := _backend_of(cls)) and (host := origin.to_host(batch)):
        return _new_array(backend, host[0], host[1], lambda target: target.__setitem__(slice(None), host[2]), gpu)
    if cls in (list, tuple) or (isinstance(batch, tuple) and hasattr(cls, "_fields")):
        children = [to_backend(child, backend, gpu) for child in batch]
        return children if cls is list else tuple.__new__(cls, children)
    if isinstance(batch, (dict, collections.UserDict)):  # in place, so that a tokenizer's own class is kept
        for key in list(batch):
            batch[key] = to_backend(batch[key], backend, gpu)
    return batch
