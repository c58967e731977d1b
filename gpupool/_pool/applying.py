"""Starting single calls: `apply`, `apply_async` and the executor's `submit`. It runs on the user's threads."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gpupool._errors import SerializationError
from gpupool._options import TaskOptions, argument_tuple
from gpupool._pool import outcomes
from gpupool._pool.calls import Applies, Failed, Handle, SingleHandle, Waiter
from gpupool._pool.direct_call import HandBack, LentWorker
from gpupool._pool.driver import Driver
from gpupool._pool.inline import copy_of
from gpupool._pool.pending import CountedHandle, PendingCalls
from gpupool._pool.preparation import Preparer, name_of, no_call
from gpupool._serialize import culprit
from gpupool._serialize.exporter import Definitions
from gpupool._serialize.packer import Packer
from gpupool._serialize.payload import weight


class Applier:
    def __init__(self, preparer: Preparer, driver: Driver, max_pending: int | None) -> None:
        self._preparer, self._driver = preparer, driver
        self._pending = PendingCalls(max_pending) if max_pending else None
        self.limits_pending = bool(max_pending)
        self._packers: list[Packer] = []
        self._is_closed = False

    def _single(
        self,
        function: Callable[..., Any],
        args: Iterable[Any],
        kwds: Mapping[str, Any],
        tasks: TaskOptions,
        previous: Applies | None,
    ) -> tuple[Applies, Any]:
        """One call as an item, and the `Applies` for it: `previous`, if its function, globals and limits match."""
        number, args = self._preparer.next_number(), argument_tuple("args", args)
        definition, definitions = self._preparer.prepare(function)
        call = previous if previous and (previous.options is tasks or previous.options == tasks) else None
        if call is None or call.function is not definition or not definitions.items() <= call.definitions.items():
            call = Applies(definition, definitions, tasks)
            call.name = name_of(function)
        if kwds or self._preparer.options.seed is not None or copy_of(args) is None:
            return self._pack_arguments(call, definitions, function, [args, dict(kwds), number])
        return call, args

    def submit(
        self,
        function: Callable[..., Any],
        args: Iterable[Any],
        kwds: Mapping[str, Any],
        tasks: TaskOptions,
        handle: SingleHandle,
    ) -> Callable[[], Applies | None]:
        """Start one call. Return a weak reference to the `Applies` that it has joined, for `cancel`."""
        try:
            call, item = self._single(function, args, kwds, tasks, self._preparer.latest_applies())
        except SerializationError as error:
            handle._finish(Failed(error))
            return no_call
        reference = self._preparer.latest_applies = weakref.ref(call)
        self._driver.post_items(call, (item, handle))
        return reference

    def submit_in_turn(
        self,
        function: Callable[..., Any],
        args: Iterable[Any],
        kwds: Mapping[str, Any],
        tasks: TaskOptions,
        handle: SingleHandle,
        check_running: Callable[[], None],
    ) -> Callable[[], Applies | None]:
        """`submit`, under ``max_pending=``."""
        assert self._pending is not None
        counted = CountedHandle(handle, self._pending)
        try:
            self._pending.admit(counted, self._may_wait)
            check_running()
            return self.submit(function, args, kwds, tasks, counted)
        except BaseException:
            self._pending.release(counted)
            raise

    def _may_wait(self) -> bool:
        """A callback may not: the calls that it would wait for may be waiting for their own callbacks."""
        return not (self._is_closed or self._driver.callbacks.is_current_thread or self._driver.is_current_thread)

    def apply(
        self,
        function: Callable[..., Any],
        args: Iterable[Any],
        kwds: Mapping[str, Any],
        tasks: TaskOptions,
        waiter: Callable[[], Waiter],
    ) -> Any:
        """Run one task and return its result. If the wait is interrupted, the task is dropped."""
        self._preparer.latest_applies = no_call
        call, item = self._single(function, args, kwds, tasks, None)
        call.is_awaited = True
        driver = self._driver
        lent = driver.lender.lent if call.timeout is None or call.timeout >= driver.adapter.shortest_timeout else None
        outcome = None
        try:
            if lent and lent.claim(call) and not (lent.wanted or driver.inbox.owes_deletion):
                driver.inbox.watch(call.needs[1])
                outcome = lent.run(call, item)
            if lent and outcome is not None:
                lent.release()
                return outcomes.result_of(outcome, call, lent.worker.child.where)
            handle = waiter()
            if not self._hand_back(lent, call, (item, handle)):
                driver.post_items(call, (item, handle))
            handle.wait()
        except BaseException:
            self._hand_back(lent, call, (item, waiter()))
            if outcome is None:
                driver.interrupt(call)
            raise
        return handle.get()

    def _hand_back(self, lent: LentWorker | None, call: Applies, part: tuple[Any, Handle]) -> bool:
        """Return whether the call goes back with the worker. Safe to repeat, as an interrupt may cut it short."""
        if lent is None or not lent.is_held_by(call):
            return False
        if lent.is_sound and lent.call is None:
            lent.release()
            return False
        lent.handed_back = True
        self._driver.post_items(call, HandBack(*part, lent), urgent=True)
        return True

    def _pack_arguments(
        self, call: Applies, definitions: Definitions, function: Any, arguments: list[Any]
    ) -> tuple[Applies, Any]:
        packer = self._packers.pop() if self._packers else self._preparer.exporter.packer(inherited=False)
        try:
            item = packer.pack(arguments, self._preparer.storage(call.options))
        except Exception as error:
            names = culprit.name_arguments(function, arguments[0], arguments[1])
            raise culprit.explain(error, names, packer) from error
        if packer.needs or packer.assigns or packer.optional:
            own = Applies(call.function, definitions, call.options)
            own.name = call.name
            own.add_definitions(self._preparer.exporter, packer)
            call = call if call.definitions == own.definitions else own
        self._packers.append(packer)
        call.all_inline = False
        call.note_item_size(weight(item))
        return call, item

    def cancel(self, call: Applies | None, handle: SingleHandle) -> None:
        if call is not None:  # the driver takes requests in order, so the handle has its index by then
            self._driver.post(lambda: self._driver.calls.cancel_single(call, handle._index))

    def close(self) -> None:
        """Nobody waits for a turn from now on."""
        self._is_closed = True
        if self._pending:
            self._pending.changed.notify()

    def release(self) -> None:
        self._packers.clear()
