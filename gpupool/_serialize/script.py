"""The code that a worker cannot import, and the names by which both sides know it.

A *script namespace* holds the globals of code that must travel by value: `__main__`, a notebook, a module
that is not on the path. It has a token that means the same namespace in every process. A by-value class has
an id that does the same. A pickle refers to either by a *key*, and what a key stands for travels apart from
the pickle, as a definition (see `exporter` and `importer`).
"""

from __future__ import annotations

import builtins
import linecache
import os
import sys
import threading
import types
from typing import Any

import cloudpickle

from gpupool import _late_imports
from gpupool._errors import current_frames
from gpupool._serialize import bytecode, modules
from gpupool._serialize.weak import WeakKeys, WeakValues

MAIN = "__main__"
GLOBAL, SOURCE, SHARED, IMPORTED = "global", "source", "shared", "imported"
SKELETON, CLASS, ATTRIBUTE = "skeleton", "class", "attribute"
MISSING: Any = object()

Key = tuple[str, str, str]
"""A kind; then a namespace's token, a class's id, a file's name or a module's name; then a name, or "".

A SHARED key has the handle's id in second place. An IMPORTED key's name is "<attribute> <sender's pid> <serial>".
"""

_modules: dict[str, types.ModuleType] = {}
_namespaces: dict[str, dict[str, Any]] = {}
_tokens: dict[int, str] = {}
_on_path: set[str] = set()

classes: WeakValues[type] = WeakValues()
class_ids: WeakKeys[str] = WeakKeys()
shared: WeakValues[Any] = WeakValues()
imported: WeakValues[Any] = WeakValues()
"""An `owners.ModuleObject` for each key of that kind."""

owned: set[Key] = set()
"""The globals that belong to this worker, because code that it was sent assigns them."""


def importable(name: str | None) -> bool:
    """Whether importing `name` in a worker gives the module that it names here."""
    if not name or name == MAIN or not (name in sys.modules or _late_imports.restore(name)):
        return False
    by_value = cloudpickle.list_registry_pickle_by_value()
    if by_value and any(f"{name}.".startswith(f"{package}.") for package in by_value):
        return False
    if name not in _on_path:
        package = name
        while package:
            # A module that starts a pool as it is imported is a script: importing it again would run it.
            if getattr(getattr(sys.modules.get(package), "__spec__", None), "_initializing", False):
                return False
            package = package.rpartition(".")[0]
        if not (modules.is_ours(name) or modules.is_found_again(name)):  # workers have ours, whatever the path says
            return False
        _on_path.add(name)
    return True


def by_name(obj: Any) -> bool:
    """Whether a function or class can be pickled by its name, as the standard pickler does."""
    module = getattr(obj, "__module__", None)
    if not isinstance(module, str) or not importable(module):
        return False
    found = sys.modules[module]
    for attribute in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, attribute, MISSING)
    return found is obj


def is_module_namespace(space: dict[str, Any]) -> bool:
    return getattr(sys.modules.get(space.get("__name__", "")), "__dict__", None) is space


def known_token(space: dict[str, Any]) -> str | None:
    return MAIN if space is vars(sys.modules[MAIN]) else _tokens.get(id(space))


def token_for(space: dict[str, Any]) -> str:
    token = known_token(space)
    if token is None:
        token = f"{space.get('__name__') or ''} {space.get('__package__') or ''} {os.urandom(8).hex()}"
        token = _tokens.setdefault(id(space), token)
        _namespaces[token] = space
    return token


def token_for_module(module: types.ModuleType) -> str:
    """For one that cannot be imported. It is remembered, since a worker may send it back."""
    token = token_for(vars(module))
    _modules.setdefault(token, module)
    return token


def namespace(token: str) -> dict[str, Any]:
    if token == MAIN:
        return vars(sys.modules[MAIN])
    if token not in _namespaces:
        name, package, _ = token.rsplit(" ", 2)
        stand_in = _modules[token] = types.ModuleType(name)
        vars(stand_in).update(__package__=package, __builtins__=builtins)
        _namespaces[token] = vars(stand_in)
        _tokens[id(vars(stand_in))] = token
    return _namespaces[token]


def module(token: str) -> types.ModuleType:
    space = namespace(token)
    return _modules.get(token) or sys.modules[space["__name__"]]


def global_key(obj: Any, space: dict[str, Any]) -> Key | None:
    """The key of a function that a script namespace holds under the function's own name."""
    name = getattr(obj, "__qualname__", "")
    if space.get(name) is not obj:
        return None
    token = known_token(space)
    return None if token is None or (GLOBAL, token, name) in owned else (GLOBAL, token, name)


def code() -> list[types.CodeType]:
    """The script's code, as far as it can be had without its source: what is running, its functions and methods."""
    space, found = namespace(MAIN), []
    frame: types.FrameType | None = current_frames().get(threading.main_thread().ident or 0)
    while frame:
        if frame.f_globals is space:
            found.append(frame.f_code)
        frame = frame.f_back
    for value in list(space.values()):
        is_own_class = issubclass(type(value), type) and value.__module__ == MAIN
        for member in list(vars(value).values()) if is_own_class else [value]:
            if type(member) is types.FunctionType and member.__globals__ is space:
                found.append(member.__code__)
    return found


def mentioned_globals() -> list[object]:
    """The values of the globals that any of the script's functions may name."""
    names: set[str] = set()
    for outer in code():
        names.update(*(inner.co_names for inner in bytecode.nested(outer) if inner.co_name != "<module>"))
    return [value for name, value in list(namespace(MAIN).items()) if name in names]


def lookup(key: Key) -> Any:
    """What `key` stands for in this process now, or MISSING."""
    kind, where, name = key
    if kind == GLOBAL:
        return namespace(where).get(name, MISSING)
    if kind == ATTRIBUTE:
        return getattr(classes.get(where), "__dict__", {}).get(name, MISSING)
    if kind == IMPORTED:
        return getattr(imported.get(key), "value", MISSING)
    if kind == SOURCE:
        return linecache.cache.get(where, MISSING)
    return (shared if kind == SHARED else classes).get(where, MISSING)


def assign(key: Key, value: Any) -> None:
    """Give a global, or a class's attribute, a value that `lookup` gave. MISSING unbinds a global."""
    kind, where, name = key
    if kind == GLOBAL and value is MISSING:
        namespace(where).pop(name, None)
    elif kind == GLOBAL:
        namespace(where)[name] = value
    elif value is not MISSING and (cls := classes.get(where)) is not None:
        setattr(cls, name, value)
