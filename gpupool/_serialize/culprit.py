"""When pickling fails, finding the object to blame and the way to it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpupool._errors import SerializationError, describe, serialization_error
from gpupool._interrupts import reraise_interrupt
from gpupool._serialize.packer import Packer

_SEARCH_SECONDS = 2.0
_MEANT_TO_BE_SHARED = {f"multiprocessing.{name}" for name in ("synchronize", "sharedctypes", "queues")}
_TORCHSCRIPT = "TorchScript has no pickle. Send the original and script it there, or a path for torch.jit.load."
_ADVICE = {  # by the name of the culprit's type
    "ScriptModule": _TORCHSCRIPT,
    "ScriptFunction": _TORCHSCRIPT,
    "ScriptMethod": _TORCHSCRIPT,
    "generator": "Make it a list, or create it in the process that uses it (in an initializer, say).",
    "coroutine": "An `async def` function cannot be a task: call it through asyncio.run in a plain function.",
}


def _parts(obj: Any) -> Iterator[tuple[str, object]]:
    if isinstance(obj, Mapping):
        yield from ((f"[{key!r}]", value) for key, value in obj.items())
    elif isinstance(obj, (list, tuple, set, frozenset)):
        yield from ((f"[{index}]", value) for index, value in enumerate(obj))
    elif isinstance(obj, types.FunctionType):
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            yield f".<captured>.{name}", cell.cell_contents
        yield ".__defaults__", obj.__defaults__
    elif isinstance(obj, types.MethodType):
        yield ".__self__", obj.__self__
    elif isinstance(obj, functools.partial):
        yield from ((".func", obj.func), (".args", obj.args), (".keywords", obj.keywords))
    elif isinstance(obj, BaseException):
        yield ".args", obj.args
    if any(cls.__module__.startswith("multiprocessing.") for cls in type(obj).__mro__):
        return  # the primitive is the culprit, not its insides
    names = itertools.chain(getattr(obj, "__dict__", ()), getattr(obj, "__slots__", ()))
    state = obj.__getstate__() if isinstance(getattr(obj, "__getstate__", None), types.MethodType) else None
    for name in state if isinstance(state, dict) else names:
        yield f".{name}", state[name] if isinstance(state, dict) else getattr(obj, name, None)


def find(roots: Mapping[str, object], like: Packer) -> tuple[str, object]:
    """Return the path to the innermost object that cannot be pickled, and that object."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    packer, visited = Packer(like.serializer, reach=like.reach, renews_locks=like.renews_locks), {}

    packer.references = {address: found for address, found in like.references.items() if found.owner is not like.inside}

    def search(parts: Iterator[tuple[str, object]]) -> tuple[str, object] | None:
        with contextlib.suppress(Exception):  # looking inside an odd object may fail too
            for step, part in parts:
                if id(part) in visited or time.monotonic() > deadline:
                    continue
                visited[id(part)] = part
                try:
                    packer.draft(part)
                except Exception:
                    skipped = [p for _, p in _safe_parts(part) if id(p) in visited and id(p) in on_path]
                    on_path.add(id(part))
                    inner = search(_parts(part))
                    on_path.discard(id(part))
                    if inner is not None:
                        return step + inner[0], inner[1]
                    if not skipped:  # otherwise it failed only by pointing back at its owner
                        return step, part
        return None

    on_path: set[int] = set()
    try:
        return search(iter(roots.items())) or next(iter(roots.items()))
    finally:
        packer.close()


def _safe_parts(obj: object) -> list[tuple[str, object]]:
    try:
        return list(_parts(obj))
    except Exception:
        return []


def explain(
    error: BaseException, roots: Mapping[str, object], like: Packer, also: tuple[type, ...] = ()
) -> SerializationError:
    """Turn a failure to pickle `roots`, given by name, into an error that says where and what to do."""
    if isinstance(error, SerializationError):
        return error
    reraise_interrupt(error)
    path, culprit = find(roots, like)
    message = f"Cannot send {path}, of type {type(culprit).__qualname__}, to another process ({describe(error)})."
    if advice := _ADVICE.get(type(culprit).__name__.rpartition(".")[2]):
        message += f"\n{advice}"
    elif type(culprit).__module__ not in _MEANT_TO_BE_SHARED:  # for those, the cause gives the fix
        message += "\nCreate it in the process that uses it (in an initializer, say), or leave it out in __getstate__."
    return serialization_error(message, error, also, path=path, exc=repr(error), value=path)


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", "func"))


def name_arguments(function: Callable[..., object], args: Any, kwds: Mapping[str, object]) -> dict[str, object]:
    """A call's arguments under the names that the function gives them."""
    import inspect

    try:
        return dict(inspect.signature(function).bind_partial(*args, **kwds).arguments) or {"args": args}
    except (TypeError, ValueError):
        return {"args": args, **kwds}
