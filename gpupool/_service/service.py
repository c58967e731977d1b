"""The public face."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import multiprocessing.context
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, cast

from gpupool import _finalizers
from gpupool._devices.placement import Placement
from gpupool._errors import Error
from gpupool._options import (
    TaskOptions,
    WorkerKeywords,
    WorkerOptions,
    initargs_tuple,
    options_from,
    wait_seconds,
    whole_number,
)
from gpupool._pool.progress import length_of
from gpupool._serialize import culprit
from gpupool._service import loads, maps, protocol, replica
from gpupool._service.caller import MOST_BYTES, Call, Caller, ask, ask_fingerprint
from gpupool._service.protocol import Address, Question
from gpupool._service.snapshots import Snapshots
from gpupool._service.submitter import Submitter, window
from gpupool._service.supervisor import Supervisor
from gpupool._spawn import cores
from gpupool._spawn.child import start_error
from gpupool._spawn.launcher import Launcher
from gpupool._workers.status import Status

if TYPE_CHECKING:
    from typing_extensions import Unpack

_by_name: dict[str, weakref.ref[Service]] = {}
_adopted: dict[str, Service] = {}
"""The services of other processes. They are kept, so that each task that brings one need not connect anew."""


def _max_wait(value: object) -> float:
    if (parsed := wait_seconds("max_wait", value or 0)) is None:
        raise ValueError(f"max_wait={value!r} is not accepted: a batch that never fills would never run")
    if parsed < 0:
        raise ValueError(f"max_wait={value!r} is not accepted: give 0 or more seconds")
    return parsed


def _default_replicas(options: WorkerOptions) -> int:
    placement = Placement(options, "auto")
    if placement.fits_memory and placement.groups:
        return cores.default_workers(options, placement)
    return placement.capacity or 1


def _check_callable(name: str, value: object) -> None:
    if not callable(value):
        advice = ". Pass the model itself, and not its weights." if name == "func" and isinstance(value, dict) else ""
        raise TypeError(f"{name} must be a callable, not {type(value).__name__}{advice}")


class Service:
    """Holds a model once for each GPU, and runs the calls of any process or thread on it in batches.

    `func` takes a batch and returns a result for each item. It is a snapshot: later changes need `update`.
    `processes` is the number of replicas: by default one for each GPU, or one if there is none. A replica takes what
    is waiting, up to `max_batch` items, and waits at most `max_wait` seconds for more. `collate` makes a batch from a
    list of items, in place of stacking them. `task_timeout` is for one batch. `retries` counts the further tries of
    an item that has ended a replica, or run out of memory, on its own. The other keywords are the worker options.

    It crosses into any gpupool child on this machine, as a queue does.
    """

    __module__ = "gpupool"

    def __init__(
        self,
        func: Callable[[Any], Any],
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        *,
        max_batch: int = 64,
        max_wait: float | str = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        task_timeout: float | str | None = None,
        retries: int = 0,
        **worker_options: Unpack[WorkerKeywords],
    ) -> None:
        options, tasks = options_from(None, worker_options), TaskOptions.parse(task_timeout, retries)
        options = dataclasses.replace(options, has_initializer=initializer is not None)
        _check_callable("func", func)
        for name, value in {"initializer": initializer, "collate": collate}.items():
            if value is not None:
                _check_callable(name, value)
        size, wait = whole_number("max_batch", max_batch), _max_wait(max_wait)
        settings = replica.Settings(os.urandom(12).hex(), size, wait, tasks.timeout, tasks.retries, options.serializer)
        count = _default_replicas(options) if processes is None else whole_number("processes", processes)
        launcher = Launcher(options, count, default_devices="auto", default_threads="share", shares_imports=True)

        initargs = initargs_tuple(initargs)
        names = {culprit.name_of(initializer): initializer, "initargs": initargs, "collate": collate}
        main = replica.main, (settings, initializer, initargs, collate)
        snapshots = Snapshots(main, names, options.serializer)
        snapshots.watch(initializer, initargs)
        body, (pickled, _) = snapshots.body, snapshots.take(func)
        snapshots.check_modules(func, pickled)
        try:
            sending, receiving = zip(*[protocol.new_inlet() for _ in range(1 + count)], strict=True)
            page = loads.new_page(count)
        except OSError as error:
            raise start_error(error) from error
        traits = size, tasks.retries, options.serializer, options.backend is not None, collate is None
        self._attach(settings.name, Address(sending[0], list(sending[1:]), page, *traits))
        self._snapshots: Snapshots | None = snapshots
        self._supervisor: Supervisor | None = Supervisor(launcher, body, pickled, settings, list(receiving), page)
        self._supervisor.start()

    def _attach(self, name: str, address: Address | None) -> None:
        self._name, self._address = name, address
        self._reset()
        _finalizers.put_weakly(_by_name, name, self)

    def _reset(self) -> None:
        self._supervisor = self._snapshots = None
        self._idle: list[Caller] = []
        self._submitter = Submitter()

    def _open_address(self) -> Address:
        if self._name == replica.serving:
            raise Error("A service cannot be called from its own func: the replica would wait for itself")
        if (address := self._address) is None:
            raise protocol.closed()
        return address

    # Calling

    def _take_caller(self) -> Caller:
        address = self._open_address()
        try:
            return self._idle.pop()
        except IndexError:
            return Caller(address)

    def _put_back(self, caller: Caller) -> None:
        self._idle.append(caller)
        if self._address is None or caller.encoder.slots.bytes > 4 * MOST_BYTES:
            self._close_idle()

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def __call__(self, item: Any) -> Any:
        """Return the result for one item."""
        caller = self._take_caller()
        try:
            call = caller.encoder.encode(item)
            if not call.is_done:
                caller.complete(call)
        except BaseException:
            caller.close()
            raise
        self._put_back(caller)
        return _result_of(call)

    def submit(self, item: Any) -> Future[Any]:
        """Start a call, and return its future. This waits while 4096 calls, or 256 MiB of them, are unfinished."""
        return self._submitter.submit(self._open_address(), item)

    def map(self, items: Iterable[Any], *, progress: bool | str = False, return_exceptions: bool = False) -> list[Any]:
        """Return the results in order. With `return_exceptions`, an item's error takes the place of its result."""
        with contextlib.closing(maps.numbered(self._direct(items), progress, length_of(items))) as calls:
            return [(_outcome_of if return_exceptions else _result_of)(call) for call in calls]

    def imap(
        self, items: Iterable[Any], *, progress: bool | str = False, return_exceptions: bool = False
    ) -> Iterator[Any]:
        """Like `map`, but lazy. It reads at most two batches for each replica ahead of the consumer."""
        ahead = window(self._open_address())
        calls = self._direct(items) if isinstance(items, Sized) else maps.through_futures(self.submit, items, ahead)
        return map(_outcome_of if return_exceptions else _result_of, maps.numbered(calls, progress, length_of(items)))

    def _direct(self, items: Iterable[Any]) -> maps.Calls:
        caller = self._take_caller()
        try:
            yield from maps.direct(caller, items, window(self._open_address()))
        except BaseException:
            caller.close()
            raise
        self._put_back(caller)

    # Managing

    def update(self, func: Callable[[Any], Any]) -> None:
        """Replace `func` in every replica. Calls made after this returns get the new one. If it fails, none does."""
        self._open_address()
        _check_callable("func", func)
        supervisor, snapshots = self._own_supervisor("update"), self._snapshots
        if snapshots is None:  # another thread has closed it meanwhile
            raise protocol.closed()
        pickled, replaced = snapshots.take(func)
        supervisor.update(pickled)
        snapshots.warn(replaced)
        snapshots.check_modules(func, pickled)

    def wait_ready(self, timeout: float | str | None = None) -> None:
        """Return when every replica has loaded `func`, or raise why one cannot."""
        address, timeout = self._open_address(), wait_seconds("timeout", timeout)
        try:
            ask(address, Question.READY, timeout=timeout)
        except TimeoutError:  # a short timeout may end before even a ready service has answered
            if not all(row[loads.IS_READY] for row in loads.rows(address.loads, len(address.replicas))):
                raise multiprocessing.TimeoutError(f"The service was not ready within {timeout:g} s") from None

    def status(self) -> Status:
        """Plain data that prints as a table: as a pool's, with the mean batch size and how busy each replica is."""
        return cast(Status, ask(self._open_address(), Question.STATUS))

    def close(self) -> None:
        """Stop the replicas. Unfinished calls raise, in every process, and so do later ones."""
        if self._address is None:
            return
        supervisor = self._own_supervisor("close")
        self._address = None
        supervisor.stop()
        self._submitter.stop()
        self._close_idle()
        self._supervisor = self._snapshots = None

    def _fingerprint(self) -> Any:
        """What a checkpoint records of the service."""
        if replica.serving is not None:
            raise Error("Two replicas that asked each other would wait for ever")
        return ask_fingerprint(self._open_address())

    def _own_supervisor(self, action: str) -> Supervisor:
        if self._supervisor is None:
            raise Error(f"Only the process that made a service can {action} it")
        return self._supervisor

    def __enter__(self) -> Service:
        self._open_address()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._supervisor is not None:
            self.close()

    # Crossing

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is None:
            raise RuntimeError(
                "A Service crosses as a queue does: as a global, a capture or an argument of a task or a Process"
            )
        return _adopt, (self._name, self._address)

    def __copy__(self) -> Service:
        return self

    def __deepcopy__(self, memo: object) -> Service:
        return self

    def __repr__(self) -> str:
        address = self._address
        state = f"replicas={len(address.replicas)}, max_batch={address.max_batch}" if address else "closed"
        return f"<gpupool.Service, {state}>"


def _outcome_of(call: Call) -> Any:
    return call.result if call.error is None else call.error


def _result_of(call: Call) -> Any:
    if call.error is None:
        return call.result
    try:
        raise call.error
    finally:
        call.error = None  # or the traceback would hold the exception in a cycle


def _adopt(name: str, address: Address | None) -> Service:
    if (reference := _by_name.get(name)) and (known := reference()):
        return known
    for other in list(_adopted.values()):
        if other._address is None or protocol.has_ended(other._address):
            other._address = None
            other._close_idle()
            _adopted.pop(other._name, None)
    service = _adopted[name] = Service.__new__(Service)
    service._attach(name, address)
    return service


def _after_fork() -> None:
    """A forked child is one more caller. It must not write into the parent's slots."""
    for reference in list(_by_name.values()):
        if service := reference():
            service._reset()


os.register_at_fork(after_in_child=_after_fork)
