"""A digest that is the same for two equal objects in one process, however each of them was built.

A pickle's own bytes would not do: they show which equal strings are one object, and the order of a set.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import itertools
import math
import types
from collections.abc import Callable
from typing import Any

from gpupool._serialize import contents, files, reducers
from gpupool._serialize.packer import Packer, Reach

_ATOMS = frozenset({int, float, bool, type(None), tuple})
_MOST_OBJECTS, _MOST_BYTES = 50_000, 1 << 22
_SAMPLED_OBJECTS, _SAMPLED_ITEMS, _SAMPLED_TEXT = 10_000, 64, 1024
_CONTAINERS = dict, list, tuple, set, frozenset, collections.deque


class _TooLarge(BaseException):
    pass


class _Digester(Packer):
    def __init__(self, name_of: Callable[[object], object], is_limited: bool) -> None:
        super().__init__(reach=Reach.CLUSTER)  # which never duplicates a descriptor
        self._name_of = name_of
        self._numbers: dict[int, tuple[int, object]] = {}
        self._objects_left = _MOST_OBJECTS if is_limited else math.inf
        self._bytes_left = _MOST_BYTES if is_limited else math.inf

    def _new_pickler(self) -> Any:
        pickler = self._make_pickler(self._stand_in)
        pickler.fast = True  # no memo: `_stand_in` numbers the objects whose identity matters
        return pickler

    def _spend(self, objects: int, size: int) -> None:
        self._objects_left -= objects
        self._bytes_left -= size
        if self._objects_left < 0 or self._bytes_left < 0:
            raise _TooLarge

    def _stand_in(self, obj: Any) -> object:
        cls = type(obj)
        self._spend(1, len(obj) if cls in (str, bytes, bytearray) else 0)
        if cls in _ATOMS or cls is str or cls is bytes:
            return None
        if issubclass(cls, type):
            return f"{obj.__module__} {obj.__qualname__}"
        if (name := self._name_of(obj)) is not None:
            return name
        if id(obj) in self._numbers:
            return self._numbers[id(obj)][0]
        self._numbers[id(obj)] = len(self._numbers), obj
        if cls is set or cls is frozenset:
            self._spend(len(obj), 0)
            return tuple(sorted(obj, key=repr))
        if cls is types.FunctionType:
            code = obj.__code__
            return (
                obj.__module__,
                obj.__qualname__,
                code.co_firstlineno,
                code.co_code,
                obj.__defaults__,
                obj.__closure__,
            )
        return None

    def _reduce(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is types.FunctionType or issubclass(cls, type):  # pickle has been given a reduction's callable
            return str, (obj.__qualname__,)
        if not (files.is_file(cls) or reducers.fresh(obj)):
            with contextlib.suppress(Exception):
                reduction = super()._reduce(obj)
                if reduction is NotImplemented:
                    reducer: Any = copyreg.dispatch_table.get(cls)
                    reduction = reducer(obj) if reducer else obj.__reduce_ex__(5)
                return (str, (reduction,)) if isinstance(reduction, str) else reduction
        return str, (cls.__qualname__,)  # a connection or the like, of which each process has its own

    def buffer(self, nbytes: int, fill: Callable[[memoryview], object]) -> object:
        self._spend(0, nbytes)
        return super().buffer(nbytes, fill)


class _Sampler(_Digester):
    def __init__(self, name_of: Callable[[object], object]) -> None:
        super().__init__(name_of, is_limited=False)
        self._count = itertools.count()

    def _stand_in(self, obj: Any) -> object:
        cls = type(obj)
        if next(self._count) >= _SAMPLED_OBJECTS:
            return 0
        if cls in (str, bytes, bytearray) and len(obj) > _SAMPLED_TEXT:
            return len(obj), obj[:: len(obj) // _SAMPLED_TEXT + 1]
        if issubclass(cls, _CONTAINERS) and len(obj) > _SAMPLED_ITEMS:
            return len(obj), _some_items(obj)
        if all(hasattr(cls, name) for name in ("__array__", "shape", "tolist")):
            return self._name_of(obj) or _some_elements(obj)
        return super()._stand_in(obj)


def _some_items(container: Any) -> list[object]:
    """From both ends, since a model's last layers may be all that learn."""
    items = container.items() if isinstance(container, dict) else container
    ends = iter(items), (iter if isinstance(items, (set, frozenset)) else reversed)(items)
    return [item for end in ends for item in itertools.islice(end, _SAMPLED_ITEMS // 2)]


def _some_elements(array: Any) -> str:
    shape = tuple(array.shape)
    each = max(1, round(_SAMPLED_ITEMS ** (1 / max(1, sum(length > 1 for length in shape)))))
    try:
        return repr((shape, array[tuple(slice(None, None, -(-length // each) or 1) for length in shape)].tolist()))
    except Exception:  # a sparse tensor, or one with no data
        return repr(shape)


def sample_digest(obj: object, name_of: Callable[[object], object]) -> bytes | None:
    """Of a part of `obj`, so that the cost does not grow with its size. It may miss a change."""
    return _digest(_Sampler(name_of), obj)


def digest(held: contents.Contents, name_of: Callable[[object], object], *, is_limited: bool = False) -> bytes | None:
    """None if it cannot be taken, or if it `is_limited` and the contents are large.

    `name_of` gives a name for an object that is not to be looked into, and otherwise None.
    """
    return _digest(_Digester(name_of, is_limited), tuple(held))


def _digest(digester: _Digester, obj: object) -> bytes | None:
    try:
        return digester.draft(obj).digest()
    except (Exception, _TooLarge):
        return None
    finally:
        digester.close()
