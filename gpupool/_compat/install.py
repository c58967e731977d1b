"""Making `multiprocessing` itself use gpupool.

This runs before a script's first line, and in each of its children, so what only starting a child needs is left to
be imported then.
"""

from __future__ import annotations

import concurrent.futures.process
import dataclasses
import functools
import multiprocessing
import multiprocessing.context
import multiprocessing.managers
import sys
from typing import TYPE_CHECKING, Any

from gpupool._api import context
from gpupool._api.executor import ProcessPoolExecutor
from gpupool._compat import forks, other_pools, processes, queues
from gpupool._devices.driver import cuda_started
from gpupool._options import WorkerOptions
from gpupool._script import import_hook
from gpupool._spawn.hooks import start_hooks

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from gpupool._options import WorkerKeywords

_standard: Any = multiprocessing.context
_FACTORIES = "Pool", "Lock", "SimpleQueue", "Pipe", "Manager"


def install(**worker_options: Unpack[WorkerKeywords]) -> None:
    """Take over `multiprocessing`'s default, spawn and forkserver methods, in third-party code too.

    An explicit "fork" is left alone. Call it before any lock or queue is made. Children inherit it.
    """
    _install(WorkerOptions().updated(worker_options))


class _InstalledExecutor(ProcessPoolExecutor):
    """The standard one would work on our context, but it sends tasks as messages, which carry less of the script."""

    def __new__(cls, max_workers: int | None = None, mp_context: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls is _InstalledExecutor and (mp_context or multiprocessing).get_start_method(True) == "fork":
            return concurrent.futures.process.ProcessPoolExecutor(max_workers, mp_context, *args, **kwargs)
        return super().__new__(cls)

    def __init__(self, max_workers: int | None = None, mp_context: Any = None, *args: Any, **kwargs: Any) -> None:
        ours = mp_context if isinstance(mp_context, context.Context) else _standard._concrete_contexts["gpupool"]
        super().__init__(max_workers, ours, *args, **kwargs)


def _popen(process: Any, options: WorkerOptions) -> object:
    from gpupool._api.process import Popen

    return Popen(process, options)


def _context(options: WorkerOptions, **changes: Any) -> context.Context:
    ours = context.Context(dataclasses.replace(options, **changes))
    ours._default_devices = "inherit"  # existing code picks its own GPU
    return ours


def _install(options: WorkerOptions) -> None:
    ours = _context(options)
    processes.take_over_default(_standard, ours)
    _standard._concrete_contexts["gpupool"] = ours

    # Code that took a context or a class before now holds the standard ones, so change those too.
    for cls in _standard.SpawnProcess, _standard.ForkServerProcess:
        cls._Popen = staticmethod(functools.partial(_popen, options=options))
    for name in _FACTORIES:
        setattr(_standard.BaseContext, name, _redirect(name))
    multiprocessing.managers.listener_client["pickle"] = queues.MANAGER_ENDS  # type: ignore[attr-defined]
    for module in multiprocessing, sys.modules.get("torch.multiprocessing"):
        for name in _FACTORIES if module else ():
            setattr(module, name, getattr(_standard._default_context, name))

    concurrent.futures.ProcessPoolExecutor = _InstalledExecutor  # type: ignore[misc]

    import_hook.after("joblib.pool", other_pools.patch_joblib)
    import_hook.after("multiprocess", lambda: other_pools.patch_multiprocess(_context(options, serializer="dill")))
    forks.warn_of_them(cuda_started)

    # What a child starts stays on the child's own GPU, and draws its own random numbers.
    nested = dataclasses.replace(options, devices=None, workers_per_device=None, devices_per_worker=None, seed=None)
    start_hooks[:] = [functools.partial(_install, nested)]


_originals = {name: getattr(_standard.BaseContext, name) for name in _FACTORIES}


def _redirect(name: str) -> Any:
    def factory(self: Any, *args: Any, **kwargs: Any) -> Any:
        method = self._actual_context or self._default_context if self is _standard._default_context else self
        if isinstance(self, context.Context) or method._name not in ("gpupool", "spawn", "forkserver"):
            return _originals[name](self, *args, **kwargs)
        return getattr(_standard._concrete_contexts["gpupool"], name)(*args, **kwargs)

    return functools.wraps(_originals[name])(factory)
