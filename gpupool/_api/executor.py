"""`ProcessPoolExecutor`: the face of the engine that looks like `concurrent.futures`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, InvalidStateError
from typing import TYPE_CHECKING, Any, TypeVar

from gpupool._api.control import WorkerControl
from gpupool._api.engines import start_engine
from gpupool._compat.interpreter import before_threads_are_joined
from gpupool._options import initargs_tuple, whole_number

if TYPE_CHECKING:
    from datetime import timedelta

    from typing_extensions import Unpack

    from gpupool._api.results import IMapIterator
    from gpupool._options import WorkerKeywords
    from gpupool._pool.call_options import MapKeywords
    from gpupool._pool.calls import Applies, Failed
    from gpupool._pool.engine import Engine

T = TypeVar("T")

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _import_the_rest() -> None:
    """Bind what the methods need. As with `Pool`, it is imported while the first forkserver starts."""
    global Failed, IMapIterator
    from gpupool._api.results import IMapIterator
    from gpupool._pool.calls import Failed


def _finish_all() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    for engine in list(_engines):
        if engine.is_ours:
            engine.terminate() if interrupted else engine.close()
            engine.join()


@functools.cache
def _finish_before_exit(pid: int) -> None:
    before_threads_are_joined(_finish_all)
    # In a child process, multiprocessing's finalizers run first, and would stop the forkservers.
    multiprocessing.util.Finalize(None, _finish_all, exitpriority=20)


class _Future(concurrent.futures.Future[T]):
    _applies: Callable[[], Applies | None] | None = None
    _index = -1
    _has_started = _may_be_cancelled = False

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._is_unannounced = True
        """Whoever deletes this, which only one thread can, calls `set_running_or_notify_cancel`."""

    def cancel(self) -> bool:
        self._may_be_cancelled = True
        return super().cancel()

    def _pass_on_cancellation(self) -> None:
        """`wait` and `as_completed` see it only once it is announced. A callback may need its place in the queue."""
        if self.cancelled() and self._announce() is not None and self._applies and self._engine.is_ours:
            self._engine.applier.cancel(self._applies(), self)

    def _announce(self) -> bool | None:
        """Mark it as running, or tell its waiters that it is cancelled. Return which, or None if that has been done."""
        try:
            del self._is_unannounced
        except AttributeError:
            return None
        with contextlib.suppress(RuntimeError):  # the user has given it a result
            return self.set_running_or_notify_cancel()
        return False

    def _invoke_callbacks(self) -> None:
        if self._may_be_cancelled:
            self._pass_on_cancellation()
        invoke = super()._invoke_callbacks  # type: ignore[misc]
        if self._done_callbacks and self._engine.is_driver_thread:  # type: ignore[attr-defined]
            self._engine.callbacks.call_soon(invoke)
        else:
            invoke()

    def _may_start(self) -> bool:
        if self._has_started:
            return not self.done()
        self._has_started = bool(self._announce())
        return self._has_started

    def _finish(self, result: Any) -> None:
        if self._has_started or self._may_start():
            with contextlib.suppress(InvalidStateError):  # the user may have set it, or cancelled it
                if type(result) is Failed:
                    self.set_exception(result.error)
                else:
                    self.set_result(result)

    def _abort(self, error: BaseException) -> None:
        if isinstance(error, CancelledError):
            self.cancel()
        self._finish(Failed(error))


class _InterruptibleFuture(_Future[T]):
    """For ``cancel_running=True``. To the standard Future it is pending until it is done, so it can be cancelled."""

    def running(self) -> bool:
        return self._has_started and not self.done()

    def _may_start(self) -> bool:
        self._has_started = True
        return not self.done()


class ProcessPoolExecutor(WorkerControl, concurrent.futures.ProcessPoolExecutor):
    """A `concurrent.futures.ProcessPoolExecutor` with the keywords of `gpupool.Pool`.

    A worker's death fails one future with `WorkerDiedError`, a `BrokenProcessPool`, and the executor goes on.
    With `cancel_running`, `Future.cancel` also ends a call that has started, by replacing its worker.
    """

    __module__ = "gpupool"

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        address: str | None = None,
        task_timeout: float | str | timedelta | None = None,
        retries: int = 0,
        max_pending: int | None = None,
        cancel_running: bool = False,
        **worker_options: Unpack[WorkerKeywords],
    ) -> None:
        if isinstance(max_workers, int) and max_workers <= 0:
            raise ValueError(f"max_workers must be greater than 0, not {max_workers}")
        initargs = initargs_tuple(initargs)
        self._start = {"the initializer": initializer, "initargs": initargs}
        self._engine = start_engine(
            None if max_workers is None else whole_number("max_workers", max_workers),
            initializer,
            initargs,
            None if max_tasks_per_child is None else whole_number("max_tasks_per_child", max_tasks_per_child),
            address,
            mp_context,
            worker_options,
            task_timeout,
            retries,
            max_pending,
            passes_exits=True,
        )
        self._max_workers = self._engine.workers  # private in the standard executor, but widely read
        self._cancel_running = bool(cancel_running)
        _engines.add(self._engine)
        multiprocessing.util.Finalize(self, self._engine.close)  # once dropped, it finishes its work and exits
        _finish_before_exit(os.getpid())
        _import_the_rest()

    def _check_running(self) -> None:
        self._engine.check_usable()
        if (failure := self._engine.failure) is not None:
            raise failure
        if self._engine.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        """Start ``fn(*args, **kwargs)`` in a worker. This waits while `max_pending` calls are unfinished."""
        self._check_running()
        engine = self._engine
        future: _Future[T] = _InterruptibleFuture(engine) if self._cancel_running else _Future(engine)
        if engine.applier.limits_pending:
            future._applies = engine.applier.submit_in_turn(fn, args, kwargs, engine.tasks, future, self._check_running)
        else:
            future._applies = engine.applier.submit(fn, args, kwargs, engine.tasks, future)
        return future

    def wait_ready(self, timeout: float | str | None = None) -> None:
        """Return when every worker has run its initializer, or raise why one cannot."""
        try:
            super().wait_ready(timeout)
        except multiprocessing.TimeoutError as error:
            raise concurrent.futures.TimeoutError(*error.args) from None

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        progress: bool | str = False,
        return_exceptions: bool = False,
        **options: Unpack[MapKeywords],
    ) -> Iterator[T]:
        """Like the built-in `map`, with `Pool.map`'s keywords. At most `buffersize` items are read ahead."""
        self._check_running()
        star, chunksize = len(iterables) != 1, whole_number("chunksize", chunksize)
        how = self._how(star, chunksize, progress, return_exceptions, options)
        items: Iterable[Any] = zip(*iterables, strict=False) if star else iter(iterables[0])
        ahead = None if buffersize is None else whole_number("buffersize", buffersize)
        job = self._engine.mapper.stream(fn, items if ahead else list(items), how, ordered=True, ahead=ahead or "all")
        deadline = None if timeout is None else time.monotonic() + timeout
        return _results(IMapIterator(None, self._engine, job), deadline, self._cancel_running)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and with `wait` wait for the rest. `cancel_futures` drops those that have not started."""
        if not self._engine.is_ours:
            return
        if cancel_futures:
            self._engine.cancel_waiting()
        self._engine.close()
        if wait:
            try:
                self._engine.join()
            except KeyboardInterrupt:
                self._engine.terminate()
                raise

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):  # workers do not see a Ctrl-C themselves
            self.kill_workers()
        self.shutdown()

    def kill_workers(self) -> None:
        """Kill the workers at once. Unfinished futures raise `gpupool.Error`."""
        if self._engine.is_ours:
            self._engine.terminate()

    terminate_workers = kill_workers


def _results(results: IMapIterator[T], deadline: float | None, cancel_running: bool) -> Iterator[T]:
    try:
        while True:
            try:
                yield results.next(None if deadline is None else deadline - time.monotonic())
            except StopIteration:
                return
            except multiprocessing.TimeoutError:
                if deadline is None or time.monotonic() < deadline:  # the task's own
                    raise
                raise concurrent.futures.TimeoutError from None
    finally:
        (results._engine.cancel_now if cancel_running else results._engine.cancel_waiting)(results._stream)
