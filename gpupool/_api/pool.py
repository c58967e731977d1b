"""`Pool`: the face of the engine that looks like `multiprocessing.Pool`."""

from __future__ import annotations

import multiprocessing.pool
import multiprocessing.util
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from gpupool._api.control import NO_KEYWORDS, WorkerControl

if TYPE_CHECKING:
    from datetime import timedelta

    from typing_extensions import Self, Unpack

    from gpupool._api.results import AsyncResult, IMapIterator, MapResult
    from gpupool._options import WorkerKeywords, whole_number
    from gpupool._pool.call_options import MapKeywords, MapOptions, task_options

S = TypeVar("S")
T = TypeVar("T")
OnError = Callable[[BaseException], object] | None
_COLLECTION_PATIENCE = 2.0  # the collector may run inside a lock that the driver needs


def _import_the_rest() -> None:
    """Bind what the methods need. Importing `Pool` stays quick, and no call pays for an import statement."""
    global AsyncResult, IMapIterator, MapResult, task_options, whole_number
    from gpupool._api.results import AsyncResult, IMapIterator, MapResult
    from gpupool._options import whole_number
    from gpupool._pool.call_options import task_options


class Pool(WorkerControl, multiprocessing.pool.Pool):
    """A `multiprocessing.Pool` whose workers start clean, take closures, and each get a GPU.

    `processes` defaults to the usable cores or, once a backend or a device option is named and there are GPUs, to
    `workers_per_device` for each. Every worker, and every replacement, first calls ``initializer(*initargs)``.
    Leaving a ``with`` block calls `terminate`.

    A worker that dies, or overruns `task_timeout`, costs only the task that it was running. `retries` runs a
    task again after a death, a timeout or a GPU out-of-memory error. `apply_async` waits while `max_pending` of
    its calls are unfinished. `address` is a Ray cluster's. The other keywords are the worker options.
    """

    __module__ = "gpupool"

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
        *,
        address: str | None = None,
        task_timeout: float | str | timedelta | None = None,
        retries: int = 0,
        max_pending: int | None = None,
        **worker_options: Unpack[WorkerKeywords],
    ) -> None:
        from gpupool._api.engines import start_engine
        from gpupool._options import initargs_tuple, whole_number

        if maxtasksperchild is not None and not (hasattr(maxtasksperchild, "__index__") and maxtasksperchild > 0):
            raise ValueError(f"maxtasksperchild={maxtasksperchild!r} is not accepted: give a positive int or None")
        initargs = initargs_tuple(initargs)
        self._start = {"the initializer": initializer, "initargs": initargs}
        self._engine = start_engine(
            None if processes is None else whole_number("processes", processes),
            initializer,
            initargs,
            maxtasksperchild,
            address,
            context,
            worker_options,
            task_timeout,
            retries,
            max_pending,
            passes_exits=False,
        )
        self._processes = self._engine.workers  # private in the standard Pool, but widely read
        self._finalizer = multiprocessing.util.Finalize(
            self, self._engine.terminate, (_COLLECTION_PATIENCE,), exitpriority=15
        )
        _import_the_rest()

    def _check_running(self) -> None:
        self._engine.check_usable()
        if self._engine.closed:
            raise ValueError("Pool not running")

    def apply(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = NO_KEYWORDS,
        *,
        task_timeout: float | str | timedelta | None = None,
        retries: int | None = None,
    ) -> T:
        """Return ``func(*args, **kwds)``, called in a worker. `task_timeout` and `retries` default to the pool's."""
        self._check_running()
        tasks = task_options(self._engine.tasks, task_timeout, retries)
        return self._engine.applier.apply(func, args, kwds, tasks, lambda: AsyncResult(self, None, None))  # type: ignore[no-any-return]

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = NO_KEYWORDS,
        callback: Callable[[T], object] | None = None,
        error_callback: OnError = None,
        *,
        task_timeout: float | str | timedelta | None = None,
        retries: int | None = None,
    ) -> AsyncResult[T]:
        """Start ``func(*args, **kwds)`` in a worker. The arguments are copied before this returns."""
        self._check_running()
        engine, result = self._engine, AsyncResult(self, callback, error_callback)
        tasks = task_options(engine.tasks, task_timeout, retries)
        if engine.applier.limits_pending:
            result._applies = engine.applier.submit_in_turn(func, args, kwds, tasks, result, self._check_running)
        else:
            result._applies = engine.applier.submit(func, args, kwds, tasks, result)
        return result

    def _gather(self, func: Callable[..., T], iterable: Iterable[Any], how: MapOptions) -> list[T]:
        self._check_running()
        result: MapResult[T] = MapResult(self, None, None)
        self._engine.mapper.gather(func, iterable, how, result, wait=True)
        return result.get()

    def _gather_later(
        self,
        func: Callable[..., T],
        iterable: Iterable[Any],
        how: MapOptions,
        callback: Any,
        on_error: OnError,
    ) -> MapResult[T]:
        self._check_running()
        result: MapResult[T] = MapResult(self, callback, on_error)
        result._interruptible = self._engine.mapper.gather(func, iterable, how, result, wait=False)
        if result.ready():
            result._interruptible = None
        return result

    def _stream(
        self, func: Any, iterable: Iterable[Any], how: MapOptions, buffersize: int | None, *, ordered: bool
    ) -> IMapIterator[Any]:
        self._check_running()
        ahead = None if buffersize is None else whole_number("buffersize", buffersize)
        job = self._engine.mapper.stream(func, iterable, how, ordered=ordered, ahead=ahead)
        return IMapIterator(self, self._engine, job, may_be_endless=not isinstance(iterable, Sized))

    @overload
    def map(
        self,
        func: Callable[[S], T],
        iterable: Iterable[S],
        chunksize: int | None = None,
        *,
        progress: bool | str = False,
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapKeywords],
    ) -> list[T]: ...

    @overload
    def map(
        self,
        func: Callable[[S], T],
        iterable: Iterable[S],
        chunksize: int | None = None,
        *,
        progress: bool | str = False,
        return_exceptions: bool,
        **options: Unpack[MapKeywords],
    ) -> list[T | Exception]: ...

    def map(
        self,
        func: Callable[[S], T],
        iterable: Iterable[S],
        chunksize: int | None = None,
        *,
        progress: bool | str = False,
        return_exceptions: bool = False,
        **options: Unpack[MapKeywords],
    ) -> list[Any]:
        """Return ``[func(item) for item in iterable]``, computed by the workers.

        Short tasks are batched and long ones handed out singly, whatever `chunksize` is. `progress` shows a
        bar, with a label if it is text. If items fail, the rest still run and the first one's error is raised;
        with `return_exceptions`, each error takes the place of its result instead, and with `fail_fast` the first
        to arrive is raised and the rest are cancelled. `checkpoint` is a file that stores each result, so that a
        later run computes only what is missing. `task_timeout` and `retries` default to the pool's.
        """
        return self._gather(func, iterable, self._how(False, chunksize, progress, return_exceptions, options))

    def starmap(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        *,
        progress: bool | str = False,
        return_exceptions: bool = False,
        **options: Unpack[MapKeywords],
    ) -> list[T]:
        """Like `map`, but each item is a tuple of arguments."""
        return self._gather(func, iterable, self._how(True, chunksize, progress, return_exceptions, options))

    def map_async(
        self,
        func: Callable[[S], T],
        iterable: Iterable[S],
        chunksize: int | None = None,
        callback: Callable[[list[T]], object] | None = None,
        error_callback: OnError = None,
        *,
        progress: bool | str = False,
        return_exceptions: bool = False,
        **options: Unpack[MapKeywords],
    ) -> MapResult[T]:
        """Like `map`, but it does not wait."""
        how = self._how(False, chunksize, progress, return_exceptions, options)
        return self._gather_later(func, iterable, how, callback, error_callback)

    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callable[[list[T]], object] | None = None,
        error_callback: OnError = None,
        *,
        progress: bool | str = False,
        return_exceptions: bool = False,
        **options: Unpack[MapKeywords],
    ) -> MapResult[T]:
        """Like `starmap`, but it does not wait."""
        how = self._how(True, chunksize, progress, return_exceptions, options)
        return self._gather_later(func, iterable, how, callback, error_callback)

    def imap(
        self,
        func: Callable[[S], T],
        iterable: Iterable[S],
        chunksize: int | None = 1,
        *,
        progress: bool | str = False,
        return_exceptions: bool = False,
        buffersize: int | None = None,
        **options: Unpack[MapKeywords],
    ) -> IMapIterator[T]:
        """Like `map`, but it yields the results as they come, and reads a bounded distance, or `buffersize`, ahead."""
        how = self._how(False, chunksize, progress, return_exceptions, options)
        return self._stream(func, iterable, how, buffersize, ordered=True)

    def imap_unordered(
        self,
        func: Callable[[S], T],
        iterable: Iterable[S],
        chunksize: int | None = 1,
        *,
        progress: bool | str = False,
        return_exceptions: bool = False,
        buffersize: int | None = None,
        **options: Unpack[MapKeywords],
    ) -> IMapIterator[T]:
        """Like `imap`, but in the order in which the tasks finish."""
        how = self._how(False, chunksize, progress, return_exceptions, options)
        return self._stream(func, iterable, how, buffersize, ordered=False)

    def close(self) -> None:
        """Take no more calls. The workers exit once those made so far have finished."""
        self._engine.check_usable()
        self._engine.close()

    def terminate(self) -> None:
        """Kill the workers, and whatever they started. Unfinished calls raise `gpupool.Error`."""
        if self._engine.is_ours:  # a forked child that leaves a `with` block must not touch it
            self._engine.terminate()
            self._finalizer.cancel()

    def join(self) -> None:
        """Wait for the workers to exit, after `close` or `terminate`."""
        self._engine.check_usable()
        if not self._engine.closed:
            raise ValueError("Pool is still running")
        self._engine.join()

    def __enter__(self) -> Self:
        self._check_running()
        return self

    def __del__(self) -> None:
        """The finalizer does the work. This hides the standard Pool's, which reads its private state."""

    def __repr__(self) -> str:
        return f"<gpupool.Pool of {self._processes} workers{', closed' if self._engine.closed else ''}>"
