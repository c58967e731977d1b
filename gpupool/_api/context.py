"""gpupool as a multiprocessing context, for any library that accepts one.

`import gpupool` loads this module, to register the start method, so it imports the rest only when used.
"""

from __future__ import annotations

import multiprocessing.context

from gpupool._compat.processes import register_start_method

TYPE_CHECKING = False  # importing typing would take longer than all the rest
if TYPE_CHECKING:
    from multiprocessing import synchronize
    from typing import Any

    from typing_extensions import Unpack

    from gpupool._api import pool, process
    from gpupool._compat import queues
    from gpupool._options import WorkerKeywords, WorkerOptions

_METHODS = "gpupool", "spawn", "forkserver", "fork"


def _check_method(method: object) -> None:
    if str(method).strip().lower() not in _METHODS:
        raise ValueError(f"cannot find context for {method!r}: the methods are {', '.join(_METHODS)}")


def _start_tracker() -> None:
    from gpupool._compat import tracker

    tracker.start()


class Context(multiprocessing.context.BaseContext):
    """Makes processes, pools and primitives that all have the same worker options. `get_context` returns one.

    It is a real multiprocessing context, so it has `Process`, `Queue`, `Lock` and the rest, and any library accepts it.
    """

    __module__ = "gpupool"
    _name = "gpupool"
    _default_devices = "auto"

    def __init__(self, options: WorkerOptions | None = None) -> None:
        self._worker_options = options

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, (self._worker_options,), {"_default_devices": self._default_devices}

    def __getattr__(self, name: str) -> Any:
        if name != "Process":
            raise AttributeError(f"a gpupool context has no attribute {name!r}")
        from gpupool._api.process import process_class

        self.Process = process_class(self._worker_options)
        return self.Process

    if TYPE_CHECKING:
        Process: type[process.Process]

    def get_context(self, method: str | None = None) -> Context:  # type: ignore[override]
        if method is not None:
            _check_method(method)
        return self

    def set_start_method(self, method: str | None, force: bool = False) -> None:
        """Accept any standard method, and stay gpupool."""
        self.get_context(method)

    def get_all_start_methods(self) -> list[str]:
        return list(_METHODS)

    def set_forkserver_preload(self, module_names: list[str]) -> None:
        """Set the ``preload`` option. Like the standard function, it passes over what it cannot import."""
        from gpupool._options import WorkerOptions, is_installed

        names = [name for name in module_names if name != "__main__" and is_installed(name)]
        self._worker_options = (self._worker_options or WorkerOptions()).updated({"preload": names})
        vars(self).pop("Process", None)

    def Pool(self, *args: Any, **kwargs: Any) -> pool.Pool:
        """Make a `gpupool.Pool` with this context's worker options. Keywords given here win."""
        from gpupool._api.pool import Pool

        kwargs["context"] = self
        return Pool(*args, **kwargs)

    def _serializer(self) -> str:
        return self._worker_options.serializer if self._worker_options else "cloudpickle"

    # Every other primitive is built from the four below, which register a semaphore with the resource tracker.
    def RLock(self) -> synchronize.RLock:
        _start_tracker()
        return super().RLock()

    def Semaphore(self, value: int = 1) -> synchronize.Semaphore:
        _start_tracker()
        return super().Semaphore(value)

    def BoundedSemaphore(self, value: int = 1) -> synchronize.BoundedSemaphore:
        _start_tracker()
        return super().BoundedSemaphore(value)

    def Lock(self) -> queues.Lock:
        from gpupool._compat.queues import Lock

        _start_tracker()
        lock = Lock(ctx=self)
        lock._serializer = self._serializer()
        return lock

    def SimpleQueue(self) -> multiprocessing.queues.SimpleQueue[Any]:
        from gpupool._compat.queues import upgrade_simple_queue

        queue = super().SimpleQueue()
        upgrade_simple_queue(queue, self._serializer())
        return queue

    def Pipe(self, duplex: bool = True) -> tuple[queues.Connection, queues.Connection]:
        from gpupool._compat.queues import upgrade

        one, other = super().Pipe(duplex)
        return upgrade(one, self._serializer()), upgrade(other, self._serializer())

    def Manager(self) -> multiprocessing.managers.SyncManager:
        from gpupool._compat.queues import MANAGER_PROTOCOL

        # Its server only holds objects, so it must not take a GPU or start CUDA.
        manager = multiprocessing.managers.SyncManager(serializer=MANAGER_PROTOCOL, ctx=Context())
        manager.start()
        return manager


default = Context()
register_start_method("gpupool", default)


def get_context(method: str | None = None, **worker_options: Unpack[WorkerKeywords]) -> Context:
    """Return a context whose processes and pools have these options. Every standard method gives gpupool."""
    if not worker_options:
        return default.get_context(method)
    from gpupool._options import WorkerOptions

    return Context(WorkerOptions().updated(worker_options)).get_context(method)
