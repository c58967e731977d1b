"""The known backends: those installed as entry points, and those that the program registered."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable

from gpupool._backend import Backend
from gpupool._errors import describe, warn_once

_backends: dict[str, Backend] = {}
_broken: dict[str, Exception] = {}
_discovered = False

reducer_by_type: dict[int, tuple[Backend | None, object]] = {}
"""A cache of `Backend.reduces` by the class's id, which the pickler fills."""


def register_backend(backend: Backend | type[Backend]) -> None:
    """Add a backend, or replace the one of the same name, for workers that start from now on."""
    instance = backend() if isinstance(backend, type) and issubclass(backend, Backend) else backend
    if not isinstance(instance, Backend):
        raise TypeError(f"register_backend takes a gpupool.Backend or a subclass of it, not {backend!r}")
    if not instance.name:
        raise ValueError(f"{type(instance).__name__} needs a `name`, such as its framework's module")
    _backends[instance.name.lower()] = instance
    _broken.pop(instance.name.lower(), None)
    reducer_by_type.clear()


def adopt(backends: Iterable[Backend]) -> None:
    """In a worker: take the parent's backends, which spares a scan of the installed packages."""
    global _discovered
    _discovered = True
    for backend in backends:
        register_backend(backend)


def _discover() -> None:
    from importlib.metadata import entry_points

    points = entry_points(group="gpupool.backends")
    if not points:
        warn_once("its backends were not found, so workers are not seeded. Install it with pip.")
    for point in points:
        if point.name.lower() not in _backends:
            try:
                register_backend(point.load())
            except Exception as error:  # one broken plug-in must not stop those who do not use it
                _broken[point.name.lower()] = error
                warn_once(f"the backend {point.name!r} failed to load ({describe(error)})")


def known() -> list[Backend]:
    global _discovered
    if not _discovered:
        _discover()
        _discovered = True
    return list(_backends.values())


def in_use() -> list[Backend]:
    return [backend for backend in known() if _is_imported(backend.module)]


def _is_imported(module: str) -> bool:
    if getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False):
        with contextlib.suppress(Exception):
            __import__(module)  # which waits, if another thread is importing it: half of torch can abort the process
    return sys.modules.get(module) is not None  # None is how a test hides a package


def find(choice: object) -> Backend:
    if isinstance(choice, type) and issubclass(choice, Backend):
        choice = choice()
    if isinstance(choice, Backend):
        return choice
    names = ", ".join(sorted(repr(backend.name) for backend in known()))
    problem = f"backend={choice!r} is not known. Use one of {names}, or a gpupool.Backend."
    if not isinstance(choice, str):
        raise TypeError(problem)
    name = choice.strip().lower()
    name = {"pytorch": "torch"}.get(name, name)
    if name in _broken:
        raise ValueError(f"backend={choice!r} failed to load: {describe(_broken[name])}") from _broken[name]
    if name not in _backends:
        raise ValueError(problem)
    return _backends[name]
