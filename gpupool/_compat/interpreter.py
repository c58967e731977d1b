"""Starting another Python like this one, following its imports, and ending it. A part of each is private."""

from __future__ import annotations

import importlib._bootstrap
import multiprocessing.spawn
import os
import resource
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping

_LONGEST_STRING = (1 << 17) - 1  # the kernel's limit on one argument or variable


def command(program: str, *arguments: str) -> list[str]:
    flags = [flag for flag in subprocess._args_from_interpreter_flags() if flag != "-i"]  # type: ignore[attr-defined]
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        flags.append("-B")  # some Pythons leave a truncated .pyc behind, which breaks every later import
    return [os.fsdecode(multiprocessing.spawn.get_executable()), *flags, "-c", program, *arguments]


def search_path() -> list[str]:
    """`sys.path`, for a command line. If that would leave no room, then only the entries that exist."""
    path = list(map(str, sys.path))
    fits = sum(map(_size, path)) < os.sysconf("SC_ARG_MAX") // 2
    return path if fits else list(filter(os.path.exists, dict.fromkeys(path)))


def directory() -> str | None:
    """Where to start it, if not here. Python 3.13.0 cannot load an extension once its directory has been deleted."""
    try:
        os.getcwd()
    except FileNotFoundError:
        return os.sep
    return None


_environment: tuple[dict[bytes, bytes], dict[str, str]] = {}, {}  # as last seen, and decoded


def present_environment() -> dict[str, str]:
    """Unlike dict(os.environ), it is quick, and does not fail if another thread removes a variable meanwhile."""
    global _environment
    stored = getattr(os.environ, "_data", None)
    if not isinstance(stored, dict):  # a test has put something else in its place
        return dict(os.environ)
    known = _environment
    if stored != known[0]:
        stored = stored.copy()
        known = _environment = stored, {os.fsdecode(name): os.fsdecode(value) for name, value in stored.items()}
    return known[1].copy()


def fitting(environment: Mapping[str, str], command: list[str]) -> dict[str, str]:
    """The variables that an exec of `command` has room for, leaving out the largest. A running process has no limit."""
    room = os.sysconf("SC_ARG_MAX") - sum(map(_size, command)) - (1 << 14)
    sizes = {name: _size(f"{name}={value}") for name, value in environment.items()}
    for name in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[name]
        if room < 0 or sizes[name] > _LONGEST_STRING:
            del sizes[name]
    return {name: environment[name] for name in sizes}


def _size(text: str) -> int:
    return len(os.fsencode(text)) + 9  # with its terminator and a pointer to it


def before_threads_are_joined(function: Callable[[], object]) -> None:
    """Call it at exit, when the standard executors finish their work. `atexit` comes after that."""
    threading._register_atexit(function)  # type: ignore[attr-defined]


def after_import(module: str, action: Callable[[], object]) -> None:
    """For a finder: call `action` when the import of `module` ends, or never if this is only a search or a reload.

    The module's lock is freed then. Wrapping its loader instead would show in specs, warnings and tracebacks.
    """
    reference = importlib._bootstrap._module_locks.get(module)  # type: ignore[attr-defined]
    if reference and (lock := reference()):
        weakref.finalize(lock, action).atexit = False
