"""Sparing a replacement worker the seconds of imports that the first workers have spent.

A worker says when it imports one of the `VETTED` packages. Replacements are then forked from a branch that has the
parts of them that the parent has. These packages read hundreds of variables as they are imported, so the branch has
the workers' environment, and is not used once any worker has changed its own before such an import.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import logging
import os
import pickle
import random
import sys
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from types import FrameType

from gpupool._compat.interpreter import after_import, present_environment
from gpupool._ipc.channel import Channel, Kind
from gpupool._options import WorkerOptions
from gpupool._script import import_hook
from gpupool._serialize import modules
from gpupool._spawn import branch, generators
from gpupool._spawn.logs import named_loggers

VETTED = frozenset({"lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics", "transformers"})
"""Importing these starts no thread, keeps no file open, reads no variable that pins a worker, and seeds no generator
of its own. Their dependencies vary, so a branch also checks for itself that it is still safe to fork."""
_SET_BY_IMPORTS = "PYTORCH_NVML_BASED_CUDA_CHECK", "TORCHINDUCTOR_CACHE_DIR", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"
_SLOW_SECONDS = 2.0  # of CPU time, so that a busy machine brings no hint


def _package(module: str) -> str:
    return module.partition(".")[0]


# In a worker


def _environment() -> dict[str, str]:
    environment = present_environment()
    for name in _SET_BY_IMPORTS:
        environment.pop(name, None)
    return environment


def _is_inside_import() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        name = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and isinstance(name, str) and name not in ("__main__", "__mp_main__"):
            return True
        frame = frame.f_back
    return False


class VettedImportWatch:
    """A finder that finds nothing. It tells the parent whether a branch could have made this worker's imports."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._environment, self._path = _environment(), list(sys.path)
        self._is_shareable: bool | None = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # A search for the package itself may only be a test of whether it is installed.
        if path is not None and _package(name) in VETTED and self._is_shareable is not False:
            is_shareable = _environment() == self._environment and sys.path[: len(self._path)] == self._path
            if is_shareable is not self._is_shareable and not self._channel.closed:
                self._is_shareable = is_shareable
                self._channel.send(Kind.IMPORTING, is_shareable)


class _InVetted:
    def __contains__(self, module: object) -> bool:
        return _package(str(module)) in VETTED


def keep_random_state() -> None:
    """Their dependencies draw numbers as they are imported, which only some workers, and some tasks, would see."""

    @contextlib.contextmanager
    def restoring(module: str) -> Iterator[None]:
        state = random.getstate()
        yield
        random.setstate(state)

    import_hook.watch(_InVetted(), restoring)


class SlowImportWatch:
    """A finder that finds nothing. It times a replacement's imports, and gives one hint if a package is slow."""

    def __init__(self, channel: Channel, preload: Collection[str]) -> None:
        self._channel, self._preload = channel, preload
        self._seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
        self._has_hinted = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if not (self._has_hinted or name in self._preload or _is_inside_import()):
            after_import(name, functools.partial(self._count, name, threading.get_ident(), time.thread_time()))

    def _count(self, module: str, thread: int, began: float) -> None:
        # Another thread that had waited for this import has its own clock.
        if thread != threading.get_ident() or module not in sys.modules:
            return
        package = _package(module)
        self._seconds[package] += time.thread_time() - began
        if self._seconds[package] >= _SLOW_SECONDS and not (self._has_hinted or self._channel.closed):
            self._has_hinted = True
            hint = f"each replaced worker spends seconds importing {package}. preload=[{module!r}] imports it once."
            self._channel.send(Kind.NOTICE, hint)


# In the branch


def _import(names: Sequence[str]) -> bool:
    old, had_handlers = generators.find_generators(()), {log for log in named_loggers() if log.handlers}
    for name in names:
        with contextlib.suppress(Exception, SystemExit):  # a worker that needs it will report why
            importlib.import_module(name)
    new = [generator for generator in generators.find_generators(()) if generator not in old]
    os.register_at_fork(after_in_child=functools.partial(generators.reseed, new))
    # Lightning adds its handlers only if the root has none, as here. A worker's records go to the parent's instead.
    for log in named_loggers():
        if log not in had_handlers and any(isinstance(handler, logging.StreamHandler) for handler in log.handlers):
            log.handlers.clear()
            log.propagate = True
    return True


# In the user's process


class SharedImports:
    """What one group's workers have said of their imports."""

    def __init__(self, options: WorkerOptions) -> None:
        self._modules: list[str] = []
        # The first two must run before any import. And imports draw random numbers, ahead of an initializer's.
        is_seeded = options.seed is not None and options.has_initializer
        self._is_possible = not (options.setup is not None or options.script_mode == "import" or is_seeded)

    def wants_reports(self) -> bool:
        return self._is_possible and any(package in sys.modules for package in VETTED)

    def note(self, is_shareable: bool) -> None:
        self._is_possible &= is_shareable
        if not self._modules:
            installed = VETTED - modules.users().keys()  # a package of the user's may have such a name
            self._modules = [name for name in list(sys.modules) if _package(name) in installed]

    def __bool__(self) -> bool:
        return self._is_possible and bool(self._modules)

    def plan(self, environment: dict[str, str]) -> bytes | None:
        """The branch for workers with this environment."""
        try:
            surroundings = environment, os.getcwd(), list(map(str, sys.path)), list(map(str, sys.argv))
        except OSError:  # the directory has been deleted
            return None
        return pickle.dumps(branch.Plan(*surroundings, [functools.partial(_import, self._modules)], 0))
