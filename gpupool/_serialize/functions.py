"""Pickling a function by value, so that it runs in the right globals when it arrives.

cloudpickle gives each function a private copy of its globals, which silently loses what an initializer
assigns. Here a script's function joins the receiver's lasting namespace, and a module's lambda joins that
module, like the module's other functions.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import linecache
import marshal
import os
import sys
import types
from typing import TYPE_CHECKING, Any

from gpupool._compat import notebook
from gpupool._serialize import binding, module_names, script, type_hints
from gpupool._serialize.bytecode import Names, names_in, submodules, to_bytes
from gpupool._serialize.fingerprints import fingerprint
from gpupool._serialize.script import GLOBAL, SOURCE

if TYPE_CHECKING:
    from gpupool._serialize.packer import Packer

_COMPUTED_LOOKUPS = frozenset({"globals", "eval", "exec"})
_ATTRIBUTES = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"


def _build(code: bytes, space: str | dict[str, Any], closure: Any, is_token: bool) -> types.FunctionType:
    if isinstance(space, str):
        space = script.namespace(space) if is_token else vars(importlib.import_module(space))
    space.setdefault("__builtins__", builtins)
    return types.FunctionType(marshal.loads(code), space, None, None, closure)


def _fill(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    attributes, own, private_globals, _submodules = state
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(own)
    function.__globals__.update(private_globals)


def _new_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


def reduce_cell(cell: types.CellType) -> Any:
    """Cells keep their identity, so closures that share a variable still do."""
    try:
        return _new_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _new_cell, ()


_REBUILDERS: frozenset[object] = frozenset({_build, _fill, _new_cell, _fill_cell, binding.resolve})
"""They are in most pickles, so it pays to know without asking that they go by name."""


def _single_dispatch(default: Any, registry: dict[type, Any]) -> Any:
    function = functools.singledispatch(default)
    for cls, implementation in registry.items():
        function.register(cls, implementation)
    return function


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _as_global(function: Any, packer: Packer) -> Any:
    """Refer to a script's top-level function by name, so that it is one object in each process."""
    space = vars(sys.modules[script.MAIN])
    if function.__module__ != script.MAIN:
        space = getattr(getattr(function, "__wrapped__", function), "__globals__", space)
    key = None if function is packer.root else script.global_key(function, space)
    if key is None:
        return None
    packer.needs.add(key)
    return binding.resolve, key


def reduce_cache_wrapper(wrapper: Any, packer: Packer) -> Any:
    if script.by_name(wrapper):
        return NotImplemented
    return _as_global(wrapper, packer) or (_cached, (wrapper.__wrapped__, wrapper.cache_parameters()))


def _home(space: dict[str, Any], names: Names, packer: Packer) -> tuple[str | None, bool]:
    """Where a function's globals are in the receiver: a module's name, a token, or None for a private copy."""
    is_module = script.is_module_namespace(space)
    if is_module and script.importable(space["__name__"]):
        used = (space[name] for name in names.reads if name in space)
        self_contained = all(isinstance(value, types.ModuleType) for value in used)
        unknown = any(name not in space and not hasattr(builtins, name) for name in names.reads)
        if self_contained and not (unknown or names.assigns or names.reads & _COMPUTED_LOOKUPS):
            return None, False  # the same behaviour, without importing the module
        return space["__name__"], False
    if not (is_module or names.assigns or space.get("__name__") == script.MAIN or script.known_token(space)):
        return None, False  # generated code, such as a namedtuple's
    token = script.token_for(space)
    if packer.upward and any((GLOBAL, token, name) in script.owned for name in names.reads):
        return None, False  # it reads this worker's own state, which the receiver does not share
    return token, True


def _is_harmless(value: object) -> bool:
    """Whether sending it unasked costs little, and would not hand any global over to the worker."""
    assigns = isinstance(value, types.FunctionType) and names_in(value.__code__).assigns
    return fingerprint(value) is not None and not assigns


def reduce_function(function: types.FunctionType, packer: Packer) -> Any:
    if function in _REBUILDERS or script.by_name(function):
        return NotImplemented
    if reference := _as_global(function, packer):
        return reference
    if not function.__closure__ and (reference := module_names.reduce_library_function(function)):
        return reference
    code, space = function.__code__, function.__globals__
    if space is vars(functools) and isinstance(vars(function).get("registry"), types.MappingProxyType):
        return _single_dispatch, (vars(function)["__wrapped__"], dict(vars(function)["registry"]))

    names = names_in(code)
    used = {name: space[name] for name in sorted(names.reads) if name in space}
    home, is_token = _home(space, names, packer)
    if home is not None and is_token:
        reads = names.reads
        by_name = "__subclasses__" in names.attributes or ("modules" in names.attributes and "__name__" in reads)
        if by_name or reads & _COMPUTED_LOOKUPS:  # it could name anything: send the code and the constants
            simple = {name for name, value in list(space.items()) if name[:1] != "_" and _is_harmless(value)}
            packer.optional.update((GLOBAL, home, name) for name in simple - reads)
        if "get_ipython" in reads:
            packer.optional.update((GLOBAL, home, name) for name in notebook.names_in_magics(code) if name in space)
        packer.needs.update((GLOBAL, home, name) for name in reads)
        packer.assigns.update((GLOBAL, home, name) for name in names.assigns)
    if code.co_filename in linecache.cache and not os.path.exists(code.co_filename):
        packer.needs.add((SOURCE, code.co_filename, ""))  # a notebook cell, which tracebacks will quote

    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    attributes["__annotations__"] = hints = type_hints.of(function)
    if hints and home is not None and is_token:
        packer.optional.update((GLOBAL, home, name) for name in type_hints.quoted_names(hints, space))
    captured = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            captured.append(cell.cell_contents)
    basics = {name: space[name] for name in ("__name__", "__package__") if name in space}
    target = home or packer.memo.setdefault(("globals", id(space)), basics)
    modules = submodules([*used.values(), *captured], names.attributes) if names.attributes else []
    state = attributes, dict(vars(function)), {} if home else used, modules
    return _build, (to_bytes(code), target, function.__closure__, is_token), state, None, None, _fill
