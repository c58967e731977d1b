"""Which imported module an object belongs to.

An object belongs to a module that holds it as a global, whatever name the script has for it. In the user's own
modules, so do the data attributes of classes, and the *parts* that a short walk finds inside all of these. Such an
object crosses as a `Reference`, and what is in it crosses as a definition of its own (see `imported`).

An installed module's global counts only if the module's top level binds it and nothing else is seen to. Otherwise it
may be the script's object, which the worker's import of that module would not have.
"""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from gpupool._serialize import aliasing, binding, modules, script
from gpupool._serialize.module_names import is_bound_by_import
from gpupool._serialize.parts import Path, follow, is_data, parts_of
from gpupool._serialize.script import IMPORTED, MISSING, Key
from gpupool._serialize.serials import serial_of


class ModuleObject:
    """An object that a module holds by name, as this process has it."""

    def __init__(self, key: Key, value: Any) -> None:
        self.key, self.value = key, value
        self.parts: dict[Path, object] = {}
        """In a receiver: the parts that it had when it was last known to equal the sender's."""
        self.is_users = self.is_certain = False
        """`is_certain` says that importing the module binds this very object to its name."""
        self.order = 0
        self.has_contents = True
        script.imported[key] = self

    @property
    def name(self) -> str:
        return self.key[2].partition(" ")[0]


class Reference:
    """Unpickles as the receiver's own copy of a module's object, or of a part of one."""

    def __init__(self, owner: ModuleObject, path: Path, obj: object) -> None:
        self.owner, self.path, self.obj = owner, path, obj

    def __reduce__(self) -> tuple[Any, ...]:
        return (_part, (self.owner.key, self.path)) if self.path else (binding.resolve, self.owner.key)

    def is_valid(self) -> bool:
        return follow(self.owner.value, self.path) is self.obj


def _part(key: Key, path: Path) -> object:
    binding.resolve(*key)
    owner: ModuleObject = script.imported[key]
    if path not in owner.parts:
        steps = "".join(f".{step}" if is_attribute else f"[{step!r}]" for is_attribute, step in path)
        raise LookupError(f"{key[1]}.{owner.name}{steps} cannot be pickled, and importing {key[1]} does not make it")
    return owner.parts[path]


def _is_closure(obj: object) -> bool:
    return type(obj) is types.FunctionType and bool(obj.__closure__) and not script.by_name(obj)


def objects_of(module: object, is_users: bool) -> Iterator[tuple[str, object]]:
    """What a module holds by name. A class's attribute has a dotted name."""
    space = modules.namespace_of(module)
    is_data_type: dict[int, bool] = {}
    for name, value in list(space.items()):
        cls = type(value)
        if id(cls) not in is_data_type:
            is_data_type[id(cls)] = is_data(value)
        if type(name) is not str or not (is_users or is_data_type[id(cls)]) or name[:2] == "__":
            continue
        if issubclass(cls, tuple):
            if is_users and parts_of(value):
                yield name, value
        elif is_data_type[id(cls)] or _is_closure(value):
            yield name, value
        elif issubclass(cls, type) and value.__module__ == space["__name__"]:
            for attribute, held in list(vars(value).items()):
                is_table = attribute[0] == "_" == attribute[-1] or attribute == "_abc_impl"
                if is_data(held) and not (is_table or hasattr(type(held), "__get__") or type(held) is tuple):
                    yield f"{name}.{attribute}", held


def held_by(module: str, name: str) -> Any:
    """What a module holds under a name from `objects_of`, or MISSING."""
    first, _, attribute = name.partition(".")
    value = modules.namespace_of(sys.modules.get(module)).get(first, MISSING)
    return getattr(value, "__dict__", {}).get(attribute, MISSING) if attribute else value


_names: dict[int, list[tuple[str, str]]] = {}
"""By id: the modules and names that have held an object. Ids may have been reused since."""
named_ids = _names.keys()
_parts: dict[int, tuple[int, Path]] = {}
"""By id: the id of the object that a part was found in, and the way to it."""
_borrowers: dict[int, dict[int, list[Path]]] = {}
"""By id: the other objects in which an object's parts were found too, with the ways to those parts."""
_objects: dict[int, ModuleObject | None] = {}
"""By id: the objects that have been asked about. None is for one that turned out not to be its module's."""
_indexed: dict[str, int] = {}
"""The modules that have been looked at, numbered in that order."""
_users: dict[str, list[int]] = {}
"""Those of them that are the user's, with the ids of their objects."""
_module_count = 0


def _index(name: str, module: object) -> None:
    is_users = modules.is_users(module)
    _indexed.setdefault(name, len(_indexed))
    held = list(objects_of(module, is_users))
    for attribute, value in held:
        _names.setdefault(id(value), []).append((name, attribute))
    if is_users:
        _users[name] = [id(value) for _, value in held]
        for _, value in held:
            _index_parts(value)


def _index_parts(root: object) -> None:
    for path, part in parts_of(root, _names).items():
        first = _parts.setdefault(id(part), (id(root), path))[0]
        if first == id(root):
            _parts[id(part)] = first, path
        else:
            _borrowers.setdefault(first, {}).setdefault(id(root), []).append(path)


def index_new_modules(*, only_users: bool = False) -> None:
    global _module_count
    count = len(sys.modules)
    if count == _module_count:
        return
    # `sys.modules` is in the order in which imports finished, so an object's maker comes before those that import it.
    for name, module in (modules.users() if only_users else sys.modules.copy()).items():
        if name in _indexed or modules.is_ours(name):
            continue
        space = modules.namespace_of(module)
        if space.get("__name__") != name or name in (script.MAIN, "builtins"):
            continue
        if getattr(space.get("__spec__"), "_initializing", False):
            count = 0
        else:
            _index(name, module)
    _module_count = 0 if only_users else count


def index_users_modules() -> None:
    """Look afresh at the user's modules, as a fork would when workers are asked for."""
    global _module_count
    for name in list(_users):
        for address in _users.pop(name, ()):
            if holders := [holder for holder in _names.pop(address, ()) if holder[0] != name]:
                _names[address] = holders
        _indexed.pop(name, None)
    for address, owner in list(_objects.items()):
        if owner is None or held_by(owner.key[1], owner.name) is not owner.value:
            _objects.pop(address, None)
    _parts.clear()
    _borrowers.clear()
    _module_count = 0
    index_new_modules(only_users=True)


def _choose(address: int) -> ModuleObject | None:
    holders = [(m, name) for m, name in _names[address] if id(held_by(m, name)) == address and script.importable(m)]
    if not holders:
        return None
    value = held_by(*holders[0])
    is_closure = _is_closure(value)
    if not (is_closure or issubclass(type(value), tuple) or aliasing.has_identity(value)):
        return None
    holders.sort(key=lambda holder: holder[0] in _users)
    certain = next((holder for holder in holders if is_bound_by_import(*holder)), None)
    chosen = certain or next((holder for holder in holders if holder[0] in _users and not is_closure), None)
    if chosen is None or (chosen[0] not in _users and not script.importable(type(value).__module__)):
        return None
    serial = serial_of(value)
    key = IMPORTED, chosen[0], f"{chosen[1]} {os.getpid()} {serial.number}"
    owner: ModuleObject = script.imported.get(key) or ModuleObject(key, value)
    owner.is_users, owner.is_certain, owner.order = chosen[0] in _users, certain is not None, _indexed[chosen[0]]
    return owner


def _owner_at(address: int) -> ModuleObject | None:
    if address not in _objects and address in _names:
        _objects[address] = _choose(address)
    return _objects.get(address)


def find(obj: object) -> Reference | None:
    """A reference to `obj` if it belongs to a module that has been indexed."""
    address = id(obj)
    if (owner := _owner_at(address)) is not None:
        return Reference(owner, (), obj)
    if address not in _parts or (owner := _owner_at(_parts[address][0])) is None:
        return None
    if follow(owner.value, _parts[address][1]) is not obj:  # it has moved or left, or its id has been reused
        del _parts[address]
        _index_parts(owner.value)
        if address not in _parts:
            return None
    return Reference(owner, _parts[address][1], obj) if aliasing.has_identity(obj) else None


def borrowers_of(owner: ModuleObject) -> Iterator[ModuleObject]:
    """The modules' other objects that hold parts of this one, as an optimizer holds a model's parameters."""
    for address, paths in list(_borrowers.get(id(owner.value), {}).items()):
        if (other := _owner_at(address)) is not None:
            found = (find(follow(other.value, path)) for path in paths)
            if any(reference and reference.owner is owner for reference in found):
                yield other


def may_own(address: int) -> bool:
    return address in _names or address in _parts


def among(addresses: Iterable[int]) -> set[int]:
    """Those of these ids that may belong to a module."""
    return (_names.keys() & addresses) | (_parts.keys() & addresses)


def named_among(addresses: Iterable[int]) -> set[int]:
    """The same, without the parts."""
    return _names.keys() & addresses


def named_by_script() -> list[tuple[str, str]]:
    """The modules' objects that the script holds as globals which its functions mention."""
    held = [value for value in script.mentioned_globals() if is_data(value)]
    if held:
        index_new_modules()
    return [(found.owner.key[1], found.owner.name) for found in map(find, held) if found]
