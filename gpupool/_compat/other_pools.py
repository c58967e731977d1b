"""What `install` must change in packages that bring their own pools. Each function runs once its package is loaded."""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import multiprocessing.reduction
import sys
import types
from typing import Any

from gpupool._api.pool import Pool
from gpupool._compat import processes
from gpupool._compat.queues import Wrapped

_CODE = type, types.FunctionType, type(functools.cache(int))
_FACTORIES = (
    *("Manager", "Pipe", "Lock", "RLock", "Condition", "Semaphore", "BoundedSemaphore", "Event", "Barrier"),
    *("Queue", "JoinableQueue", "SimpleQueue", "RawValue", "RawArray", "Value", "Array"),
)


def patch_joblib() -> None:
    """Its "multiprocessing" backend has a pickler of its own, which names functions that a clean worker lacks.

    That pickler must stay, as it is what keeps a memmap among the arguments shared.
    """
    from gpupool._serialize import script

    def reducer_override(pickler: object, obj: object) -> Any:
        if not isinstance(obj, _CODE) or script.by_name(obj) or multiprocessing.get_start_method(True) == "fork":
            return NotImplemented
        return Wrapped(obj, "cloudpickle").__reduce__()

    sys.modules["joblib.pool"].CustomizablePickler.reducer_override = reducer_override


class _MultiprocessPool(Pool):
    """Hugging Face's datasets reads two private attributes of the standard pool."""

    _pool = ()  # it compares their ids to notice a death, which our results report instead
    _ctx: Any


def patch_multiprocess(ours: Any) -> None:
    """`multiprocess` is a copy of multiprocessing that pickles with dill. Its default and spawn methods become ours."""
    package: Any = sys.modules["multiprocess"]
    theirs, standard = package.context, sys.modules["multiprocessing.context"]
    processes.take_over_default(theirs, ours)

    def make_pool(*args: Any, **kwargs: Any) -> _MultiprocessPool:
        pool = _MultiprocessPool(*args, **{**kwargs, "context": ours})
        pool._ctx = ours
        return pool

    ours.Pool = make_pool

    def redirect(name: str) -> Any:
        def factory(*args: Any, **kwargs: Any) -> Any:
            return getattr(theirs._default_context.get_context(), name)(*args, **kwargs)

        return factory

    for name in "Pool", *_FACTORIES:
        setattr(package, name, redirect(name))

    # Its own keys, locks and pipes can be pickled only while it believes that a child is being started.
    theirs._tls = standard._tls
    connection: Any = importlib.import_module("multiprocess.connection")
    multiprocessing.reduction.register(connection.Connection, connection.reduce_connection)

    def current_process() -> Any:
        """A pool's worker is a standard process, and one that was made with their `Process` is theirs."""
        own = package.process.current_process()
        return own if own._identity or not multiprocessing.parent_process() else multiprocessing.current_process()

    package.current_process = current_process
