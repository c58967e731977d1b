"""Standard types that pickle and cloudpickle refuse, or bring back wrong."""

from __future__ import annotations

import _thread
import contextlib
import contextvars
import copyreg
import dataclasses
import functools
import os
import random
import threading
import types
import typing
from collections.abc import Callable
from typing import Any

from gpupool import _registry
from gpupool._backend import Backend
from gpupool._compat import primitives
from gpupool._finalizers import entry_ref
from gpupool._ipc.descriptors import Descriptor
from gpupool._serialize import cloudpickle_private, mocks, script, slots
from gpupool._serialize.functions import reduce_cell


def _rebuild_exception(cls: type[BaseException], base: type[BaseException], args: tuple[Any, ...]) -> Any:
    error = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def _fill_exception(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        object.__setattr__(error, name, value)  # past a frozen dataclass's guard


def reduce_exception(error: BaseException) -> Any:
    """Rebuild an exception without its class's __init__, which need not take the exception's `args`."""
    cls = type(error)
    base = next(c for c in cls.__mro__ if c.__module__ == "builtins" and issubclass(c, BaseException))
    hooks = "__reduce__", "__reduce_ex__", "__setstate__"
    if cls is base or any(getattr(cls, hook) is not getattr(base, hook) for hook in hooks):
        return NotImplemented
    standard: Any = error.__reduce__()
    _, args, *rest = standard
    if hasattr(base, "exceptions"):  # a group, whose subclass may take other arguments
        args = error.message, error.exceptions  # type: ignore[attr-defined]
    state = {**(rest[0] or {} if rest else {}), **slots.values_of(error)}
    return _rebuild_exception, (cls, base, args), state, None, None, _fill_exception


def _reduce_cached_property(cached: functools.cached_property[Any]) -> Any:
    return functools.cached_property, (cached.func,), {"attrname": cached.attrname}  # without its lock


def _reduce_new_type(alias: Any) -> Any:
    return NotImplemented if script.by_name(alias) else (typing.NewType, (alias.__name__, alias.__supertype__))


def _reduce_type_alias(alias: Any) -> Any:
    return NotImplemented if script.importable(alias.__module__) else (type(alias), (alias.__name__, object))


def _reduce_environment(environment: object) -> Any:
    names = [name for name in ("environ", "environb") if getattr(os, name) is environment]
    return (getattr, (os, names[0])) if names else NotImplemented


def rebuild_arena(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """The memory behind a `Value` or an `Array`. multiprocessing never closes the file that each task is sent."""
    arena = rebuild(*arguments)
    arena._gpupool_file = Descriptor(arena.fd)
    return arena


def _new_lock() -> object:
    return threading.Lock()


def _new_context_variable(name: str, default: tuple[object, ...]) -> object:
    return contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)


def fresh(value: object) -> tuple[Any, ...] | None:
    """For an object that belongs to one process, such as a thread lock: a reduction that makes a new one."""
    if type(value) is contextvars.ContextVar:
        with contextlib.suppress(LookupError):
            return _new_context_variable, (value.name, (value.get(),))
        return _new_context_variable, (value.name, ())
    make = _PER_PROCESS.get(type(value))
    return (make, ()) if make else None


def backend_for(cls: type) -> Backend | None:
    """The backend that pickles instances of `cls`, if any does."""
    known = _registry.reducer_by_type
    entry = known.get(id(cls))
    if entry is None:
        backend = next((backend for backend in _registry.in_use() if backend.reduces(cls)), None)
        entry = known[id(cls)] = backend, entry_ref(cls, known, id(cls))
    return entry[0]


def has_reducer(cls: type) -> bool:
    """Whether instances of `cls` are pickled by something other than their own methods."""
    tables = BY_TYPE, _PER_PROCESS, copyreg.dispatch_table, primitives.reducers
    is_special = backend_for(cls) or mocks.is_mock(cls) or hasattr(cls, "_gpupool_shared_id")
    return bool(is_special) or any(cls in table for table in tables)


def _new_instance(cls: type) -> object:
    return object.__new__(cls)


def new_leaks(cls: type) -> bool:
    """Equinox's __new__ holds each instance until its __init__ returns, and so holds an unpickled one for ever.

    Only a held one may assign its fields, so a class with a __setstate__ keeps it.
    """
    return str(getattr(cls.__new__, "__module__", "")).startswith("equinox.") and not hasattr(cls, "__setstate__")


def reduce_instance(obj: Any) -> Any:
    """Rebuild an instance without its class's __new__, if that leaks or has arguments that pickle would not pass.

    `jax.custom_vjp` has such arguments.
    """
    cls = type(obj)
    if mocks.is_mock(cls):
        return mocks.reduce(obj)
    new = cls.__new__
    if type(new) is not types.FunctionType or hasattr(cls, "__getnewargs__") or hasattr(cls, "__getnewargs_ex__"):
        return NotImplemented
    needs_arguments = new.__code__.co_argcount - len(new.__defaults__ or ()) > 1
    makers = (vars(base)["__new__"] for base in cls.__mro__[:-1] if "__new__" in vars(base))
    if not (needs_arguments or new_leaks(cls)) or not all(isinstance(maker, staticmethod) for maker in makers):
        return NotImplemented
    reduction = NotImplemented if cls in copyreg.dispatch_table else obj.__reduce_ex__(5)
    if type(reduction) is not tuple or reduction[0] is not copyreg.__newobj__:  # type: ignore[attr-defined]
        return reduction
    if type(reduction[2]) is dict and not hasattr(cls, "__setstate__"):  # pickle's look for that would call __getattr__
        return _new_instance, (cls,), *reduction[2:], _set_attributes
    return _new_instance, (cls,), *reduction[2:]


def _set_attributes(obj: object, state: dict[str, Any]) -> None:
    vars(obj).update(state)


_PER_PROCESS: dict[type, Callable[[], object]] = {
    _thread.LockType: _new_lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}

BY_TYPE: dict[type, Callable[[Any], Any]] = {
    **cloudpickle_private.reducers(),
    types.CellType: reduce_cell,
    # `from random import randint` holds the global generator. A copy would make every worker draw the same.
    random.Random: lambda obj: (getattr, (random, "_inst")) if obj is vars(random)["_inst"] else NotImplemented,
    type(os.environ): _reduce_environment,
    type(dataclasses.MISSING): lambda _: (getattr, (dataclasses, "MISSING")),
    functools.cached_property: _reduce_cached_property,
    typing.NewType: _reduce_new_type,
}
if hasattr(typing, "TypeAliasType"):
    BY_TYPE[typing.TypeAliasType] = _reduce_type_alias
