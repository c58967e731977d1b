"""The data in the user's modules that a `func` reads through code which is not sent, and so no update can replace."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

from gpupool._serialize import classes, modules, script
from gpupool._serialize.bytecode import names_in

_CODE = types.FunctionType, types.ModuleType, type


def _is_users(module_name: Any) -> bool:
    return module_name == script.MAIN or modules.is_users(sys.modules.get(module_name))


def _users_classes(value: Any) -> list[type]:
    """Those that a class, or an instance, has its attributes from."""
    cls = value if issubclass(type(value), type) else type(value)
    return [base for base in cls.__mro__ if _is_users(base.__module__)]


def _code_of(value: Any) -> list[Any]:
    """What may run when `value` is called or used."""
    kind = type(value)
    if issubclass(kind, type):
        return [member for cls in _users_classes(value) for member in vars(cls).values()]
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if issubclass(kind, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if kind is property:
        return [value.fget]
    if kind is functools.cached_property:
        return [value.func]
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # it is empty
            return [value.cell_contents]
    if kind in (classmethod, staticmethod) or hasattr(kind, "cache_info"):
        return [getattr(value, "__wrapped__", None)]
    if kind is types.FunctionType:
        return [vars(value).get("__wrapped__"), *(value.__closure__ or ()), *(value.__defaults__ or ())]
    # An instance has been made already, so what only `__init__` reads no longer matters.
    return [member for cls in _users_classes(value) for name, member in vars(cls).items() if name != "__init__"]


def read_by(roots: Iterable[object]) -> dict[str, object]:
    """By ``module.name`` or ``module.Class.name``. It follows names in code, and does not look inside data."""
    todo, seen = list(roots), dict[int, Any]()
    spaces: list[dict[str, Any]] = []
    attributes: set[str] = set()
    data: dict[str, object] = {}

    def reach(space: dict[str, Any], names: Iterable[str]) -> None:
        found = {name: space[name] for name in names if name in space and not name.startswith("__")}
        todo.extend(value for value in found.values() if id(value) not in seen)
        if script.importable(space.get("__name__")):
            data.update((f"{space['__name__']}.{n}", v) for n, v in found.items() if not issubclass(type(v), _CODE))

    while todo:
        value = todo.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            todo += _code_of(value)
            if type(value) is types.FunctionType and _is_users(value.__globals__.get("__name__")):
                names = names_in(value.__code__)
                attributes |= names.attributes
                reach(value.__globals__, names.reads)
                todo += map(sys.modules.get, names.imports)
            elif modules.is_users(value):
                spaces.append(modules.namespace_of(value))
        for space in () if todo else spaces:  # any attribute in the code may be looked up on any of the modules
            reach(space, attributes)
    for cls in {id(cls): cls for value in seen.values() for cls in _users_classes(value)}.values():
        if script.by_name(cls):
            named = ((name, vars(cls)[name]) for name in attributes & vars(cls).keys())
            prefix = f"{cls.__module__}.{cls.__qualname__}"
            data.update((f"{prefix}.{name}", value) for name, value in named if classes.is_data(cls, name, value))
    return data
