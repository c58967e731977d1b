"""A pool from its start to its end, under both Pool and the executor. It runs on any of the user's threads."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError
from typing import Any

from gpupool import _identity
from gpupool._errors import Error
from gpupool._options import TaskOptions, WorkerOptions, argument_tuple
from gpupool._pool.applying import Applier
from gpupool._pool.calls import Broadcast, Call, Waiter
from gpupool._pool.driver import Driver
from gpupool._pool.inspection import Inspector
from gpupool._pool.mapping import Mapper
from gpupool._pool.preparation import Preparer, name_of, no_call
from gpupool._pool.source import WorkerSource
from gpupool._serialize import bytecode, culprit
from gpupool._serialize.bundles import Pickled
from gpupool._serialize.definitions import Definition

_TERMINATE_SECONDS = 20.0  # a signal handler may call it from inside a lock that the driver needs


class Engine:
    def __init__(
        self,
        make_source: Callable[[], WorkerSource],
        options: WorkerOptions,
        tasks: TaskOptions,
        initializer: Callable[..., object] | None,
        initargs: Iterable[object],
        *,
        max_tasks: int | None,
        max_pending: int | None,
        passes_exits: bool,
    ) -> None:
        """With `passes_exits`, a task's SystemExit reaches the caller as it is, as an executor's does."""
        self._owner, self.tasks, self.closed = os.getpid(), tasks, False
        source = make_source()  # first, so that a template is importing while we pickle
        self._preparer = preparer = Preparer(options, source)
        driver = None
        try:
            body = preparer.pickle_start(initializer, tuple(initargs))
            self._driver = driver = Driver(source, body, max_tasks=max_tasks, passes_exits=passes_exits)
            self._driver.start()
        except BaseException:
            if driver:  # a Ctrl-C may have come as its thread started
                driver.stop()
            if not (driver and driver.thread.ident):
                source.close()
            raise
        self.workers, self.callbacks = len(source.devices), driver.callbacks
        self.applier, self.mapper = Applier(preparer, driver, max_pending), Mapper(preparer, driver)
        self.inspector = Inspector(driver)
        if options.backend:
            _identity.open_backends[id(self)] = options.backend

    @property
    def is_ours(self) -> bool:
        return self._owner == os.getpid()

    @property
    def is_driver_thread(self) -> bool:
        return self._driver.is_current_thread

    def check_usable(self) -> None:
        if self._owner != os.getpid():
            raise Error("This pool belongs to the process that this one was forked from. Make a new one here.")

    def broadcast(
        self,
        function: Callable[..., Any],
        args: Iterable[Any],
        kwds: Mapping[str, Any],
        handle: Waiter,
        *,
        replay: bool,
    ) -> None:
        args, kwds = argument_tuple("args", args), dict(kwds)
        names = {culprit.name_of(function): function, **culprit.name_arguments(function, args, kwds)}
        self._preparer.latest_applies = no_call
        self._driver.source.prepare_call()
        pickled = Pickled(
            (function, args, kwds), names, self._preparer.options.serializer, exporter=self._preparer.exporter
        )
        definitions = dict(pickled.definitions)
        self._preparer.exporter.collect(definitions, (), self._preparer.standing)
        definition = Definition(None, b"", pickled.packed, assigns=frozenset(pickled.assigns))
        call = Broadcast(definition, definitions, self.tasks, self.workers, handle)
        call.number, call.name = self._preparer.next_number(), name_of(function)
        if args or kwds or (type(function) is types.FunctionType and bytecode.names_in(function.__code__).assigns):
            self.mapper.broadcasts[call.name] = None
        if replay:
            call.on_success = functools.partial(self._driver.replays.append, pickled)
        try:
            self._driver.post_items(call, None, urgent=True)
            handle.wait()
        except BaseException:
            self._driver.interrupt(call)
            raise

    # Stopping

    def interrupt(self, call: Call | None) -> None:
        if call is not None:
            self._driver.interrupt(call)

    def cancel_now(self, call: Call) -> None:
        """Cancel a call, and replace its busy workers with no grace period, unless the task is known to be short."""
        if not call.finished:
            self._driver.post(lambda: self._driver.calls.cancel(call, CancelledError, at_once=True))

    def cancel_waiting(self, only: Call | None = None) -> None:
        """Cancel the tasks that no worker holds yet, of one call or of all."""
        if only is None or not only.finished:
            self._driver.post(lambda: self._driver.calls.cancel_waiting(only))

    def close(self) -> None:
        """Let the calls made so far finish, and then let the workers exit."""
        self._take_no_more()
        self._driver.close()

    def _take_no_more(self) -> None:
        self.closed = True
        _identity.open_backends.pop(id(self), None)
        self.applier.close()

    def terminate(self, patience: float = _TERMINATE_SECONDS) -> None:
        self._take_no_more()
        self._driver.stop()
        if not self.is_driver_thread:
            self._driver.thread.join(patience)
            self._release(callback_patience=0.1)

    def join(self) -> None:
        self._driver.thread.join()
        self._release(callback_patience=None)

    def _release(self, callback_patience: float | None) -> None:
        self.callbacks.join(callback_patience)
        self.mapper.join(_TERMINATE_SECONDS)
        self._preparer.exporter.clear()
        self.applier.release()

    @property
    def failure(self) -> BaseException | None:
        """A new exception that says why the pool has stopped by itself, if it has."""
        return self._driver.reason() if self._driver.failure else None
