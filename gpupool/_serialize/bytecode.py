"""A function's code: its bytes, and the names that it and its nested functions and classes touch."""

from __future__ import annotations

import dis
import itertools
import marshal
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gpupool._serialize.weak import WeakKeys


class Names(NamedTuple):
    reads: frozenset[str]
    assigns: frozenset[str]
    """Through ``global``."""
    attributes: frozenset[str]
    assigns_nonlocal: bool
    imports: frozenset[str]


_cache: WeakKeys[Names] = WeakKeys()
_marshalled: WeakKeys[bytes] = WeakKeys()


def to_bytes(code: types.CodeType) -> bytes:
    """The same bytes each time. marshal's own depend on reference counts, and would look like a change."""
    data = _marshalled.get(code)
    if data is None:
        data = _marshalled[code] = marshal.dumps(code)
    return data


def inner(code: types.CodeType) -> list[types.CodeType]:
    """The code of the functions and classes directly inside `code`."""
    return [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of all the functions and classes inside it."""
    yield code
    for part in inner(code):
        yield from nested(part)


def binds_once(module: types.CodeType, name: str) -> bool:
    """Whether a module's top level may bind `name`, and none of its functions does so through ``global``."""
    inner = (code for code in nested(module) if code is not module and name in code.co_names)
    is_dynamic = ("*",) in module.co_consts or "globals" in module.co_names
    return (name in module.co_names or is_dynamic) and not any(name in names_in(code).assigns for code in inner)


def sets_attribute(outer: types.CodeType, holders: Collection[str], name: str) -> bool:
    """Whether code has ``holder.name = ...`` for one of `holders`, or may do the same by `setattr` or a mock."""
    for code in nested(outer):
        if name in code.co_names:
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for load, store in itertools.pairwise(steps):
                loaded = load.argval[-1] if type(load.argval) is tuple and load.argval else load.argval
                if (store.opname, store.argval) == ("STORE_ATTR", name) and type(loaded) is str and loaded in holders:
                    return True
        texts = (constant for constant in code.co_consts if type(constant) is str)
        if {"setattr", "patch"} & {*code.co_names} and any(text.rpartition(".")[2] == name for text in texts):
            return True
    return False


def names_in(code: types.CodeType) -> Names:
    names = _cache.get(code)
    if names is None:
        reads, assigns, attributes, cells = set(), set(), set(code.co_names), False
        imports = set()
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                reads.add(instruction.argval)
            elif instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                assigns.add(instruction.argval)
            elif instruction.opname in ("STORE_DEREF", "DELETE_DEREF"):
                cells |= instruction.argval in code.co_freevars
            elif instruction.opname == "IMPORT_NAME":
                imports.add(instruction.argval)
        for part in map(names_in, inner(code)):
            reads |= part.reads
            assigns |= part.assigns
            attributes |= part.attributes
            cells |= part.assigns_nonlocal
            imports |= part.imports
        names = Names(frozenset(reads), frozenset(assigns), frozenset(attributes), cells, frozenset(imports))
        _cache[code] = names
    return names


def submodules(values: Iterable[object], attributes: frozenset[str]) -> list[types.ModuleType]:
    """The submodules that code reaches as attributes, which importing their package may not load."""
    found: list[types.ModuleType] = []
    packages = [value.__name__ for value in values if isinstance(value, types.ModuleType)]
    while packages:
        package = packages.pop()
        for name in (f"{package}.{attribute}" for attribute in sorted(attributes)):
            if isinstance(sys.modules.get(name), types.ModuleType) and sys.modules[name] not in found:
                found.append(sys.modules[name])
                packages.append(name)
    return found
