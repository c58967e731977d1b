"""What a pool's worker does with its messages: above all, run a batch of tasks."""

from __future__ import annotations

import ctypes
import itertools
import marshal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpupool._ordering import fence
from gpupool._pool.flat import Copiers
from gpupool._pool.inline import SCALARS, no_copy
from gpupool._pool.protocol import PACKED, RESULTS, SKIP, WORK, Style
from gpupool._serialize import failures
from gpupool._serialize.definitions import PackedDefinition
from gpupool._serialize.payload import Packed, Payload, unpack
from gpupool._spawn.runtime import Runtime
from gpupool._workers.handler import LOAD_SECONDS, Handler
from gpupool._workers.progress_page import CLAIMED, DEADLINE, EVERY_TASK, JOURNAL, JOURNAL_FIRST, REVOKED

_MARSHAL_VERSION = 2  # later ones make a table of the objects seen, which costs more than a small result does
_ONE, _STAR, _APPLY, _WHOLE = map(int, (Style.ONE, Style.STAR, Style.APPLY, Style.WHOLE))
_Tasks = Iterator[tuple[int, Any]]


def main(
    runtime: Runtime, initializer: Callable[..., object] | None, initargs: Sequence[object], seed: int | None
) -> None:
    _TaskRunner(runtime, initializer, initargs, seed).serve()


def _letting_go(items: list[Any]) -> Iterator[Any]:
    """Iterate, and keep no item that has had its turn: its task may have put something large in it."""
    items.reverse()
    return itertools.starmap(items.pop, itertools.repeat((), len(items)))


class _ImportAllowance:
    """An import hook that finds nothing. It moves the deadline on if loading a task's argument imports a module."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self.timeout: float | None = None
        self.is_loading = self.has_extended = False

    def set_timeout(self, timeout: float | None) -> None:
        self.timeout = timeout
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self.is_loading and self.timeout and not self.has_extended:
            self.has_extended = True
            self._handler.set_deadline(self.timeout + LOAD_SECONDS)


class _TaskRunner(Handler):
    def __init__(
        self, runtime: Runtime, initializer: Callable[..., object] | None, initargs: Sequence[object], seed: int | None
    ) -> None:
        super().__init__(runtime)
        self._initializer, self._initargs, self._seed = initializer, initargs, seed
        self._bound: tuple[int, ...] | None = None
        self._loaded = 0
        self._call_key = 0, 0, 0
        self._imports = _ImportAllowance(self)
        self._all_inline = True
        self._forget_forms()
        self._revoked = ctypes.c_int64.from_buffer(self.page, 8 * REVOKED)  # quicker to test than an item of a view

    def start(self) -> None:
        if self._initializer is not None:
            self._initializer(*self._initargs)
            self.exit_if_forked()
        replays = self.receive()
        while replays:
            function, args, kwds = replays.pop(0).open(self.runtime.cache)
            function(*args, **kwds)

    def handle(self, kind: int, message: Any) -> None:
        if kind == WORK:
            work, definitions = message
            if definitions:
                self.set_deadline(LOAD_SECONDS)
                self.runtime.cache.add(map(PackedDefinition._make, definitions))
                definitions.clear()
            self._run(*work)
            return
        self.set_deadline(LOAD_SECONDS)
        self._forget_forms()
        for definition_id, deleted in message:
            self.runtime.cache.forget(definition_id, deleted)
            if deleted:  # a direct call may have brought an equal value for the name already
                self._bound = None

    def _forget_forms(self) -> None:
        """Flat forms last for one call, as a class may change between calls, and must not be kept alive."""
        self._copiers = Copiers()
        self._builders: dict[bytes, Callable[[Any], Any]] = {}

    def _load(self, function: int, definitions: tuple[int, ...], timeout: float | None) -> Any:
        if function == self._loaded and definitions == self._bound:
            return self.runtime.cache.value(function)
        self.set_deadline(timeout and timeout + LOAD_SECONDS)
        try:
            if definitions != self._bound:
                self._bound = None
                self.runtime.cache.bind(definitions)
                self._bound = definitions
            loaded = self.runtime.cache.value(function)
            self._loaded = function
            return loaded
        except BaseException as error:
            if self.frameworks.is_out_of_memory(error):
                raise
            raise failures.load_error("The function, or a global that it uses,", error) from error
        finally:
            self.set_deadline(timeout)

    def _run(
        self,
        first: int,
        items: list[Any],
        all_inline: bool,
        function_id: int,
        definitions: tuple[int, ...],
        style: int,
        journaled: bool,
        start: int,
        call_number: int,
        timeout: float | None,
    ) -> None:
        """Run a batch (see `protocol.Work`). Every step in this loop is paid for each task."""
        words, checks = self.words, self.frameworks.health_checks
        words[DEADLINE] = 0
        if timeout != self._imports.timeout:
            self._imports.set_timeout(timeout)
        allowed = 0 if timeout is None else int(min(timeout, 1e9) * 1e9)
        previous, self._call_key = self._call_key, (function_id, style, call_number)
        if (self._copiers.learned or self._builders) and previous != self._call_key:
            self._forget_forms()
        star, opens = style == _STAR, not all_inline
        simple = (star or style == _ONE) and self._seed is None
        record, dumps, copiers = self.page.write, marshal.dumps, self._copiers.by_class
        self._restart_journal(first, journaled)
        self.kept.append([])
        function = None
        outcomes: list[Any] = []
        unsent = first
        began = time.perf_counter()
        run_rest = None if checks or allowed or not simple else self._run_journaled if journaled else self._run_plain
        end = first + len(items)
        may_grow = style != _APPLY and type(items) is list and type(items[0]) not in SCALARS
        tasks = enumerate(_letting_go(items) if may_grow else items, first)
        for number, item in tasks:
            if allowed:
                words[DEADLINE] = time.monotonic_ns() + allowed
            words[CLAIMED] = number
            if words[REVOKED] > number:
                break
            try:
                if function is None:
                    function = self._load(function_id, definitions, timeout)
                    began = time.perf_counter()
                if opens:
                    item = self._open(item)
                if simple:
                    outcome = function(*item) if star else function(item)
                else:
                    outcome = self._call(function, item, style, call_number, start + number - first)
                if checks:
                    self.check_health("The task")
                copy = outcome
                if type(outcome) in SCALARS or (copy := copiers.get(type(outcome), no_copy)(outcome)) is not None:
                    outcomes.append(copy)
                    if journaled and number + 1 < end:
                        record(dumps(copy, _MARSHAL_VERSION))
                        fence()
                    if run_rest is None:
                        continue
                    if (outcome := run_rest(function, star, opens, tasks, outcomes)) is None:
                        break
                kind, outcome = type(outcome), self.pack(outcome)
                if simple and kind not in copiers and words[CLAIMED] + 1 < end:
                    self._copiers.learn(kind, self.runtime.results.packer, self.pack)
            except BaseException as error:
                self.exit_if_forked(error)
                if len(outcomes) > words[CLAIMED] - unsent:  # the task succeeded, and the journal is full
                    unsent = self._report(unsent, outcomes, journaled)
                    continue
                outcome = self.failure(_without_our_frames(error))
            outcomes.append(outcome)
            self._all_inline = False
            if self.gpu_fault:
                break
            # What cannot go in the journal must be sent before the next task can crash.
            if words[CLAIMED] + 1 < end and not self._add_to_journal(outcome):
                unsent = self._report(unsent, outcomes, journaled)
        item = outcome = copy = tasks = None  # type: ignore[assignment]
        self._report(unsent, outcomes, False, True, time.perf_counter() - began)

    def _run_plain(self, function: Any, star: bool, opens: bool, tasks: _Tasks, outcomes: list[Any]) -> Any:
        """A plain map's loop, with nothing optional in it. It stops at a result that needs packing, and returns it."""
        words, claimed, revoked, copiers = self.words, CLAIMED, self._revoked, self._copiers.by_class
        scalar: type = int
        for words[claimed], item in tasks:
            if revoked:
                break
            if opens:
                item = self._open(item)
            outcome = function(*item) if star else function(item)
            if type(outcome) is scalar:
                outcomes.append(outcome)
            elif (copy := copiers.get(type(outcome), no_copy)(outcome)) is not None:
                outcomes.append(copy)
            elif type(outcome) in SCALARS:
                scalar = type(outcome)
                outcomes.append(outcome)
            else:
                return outcome
        return None

    def _run_journaled(self, function: Any, star: bool, opens: bool, tasks: _Tasks, outcomes: list[Any]) -> Any:
        """The same, with each result written to the journal."""
        words, claimed, revoked, copiers = self.words, CLAIMED, self._revoked, self._copiers.by_class
        record, dumps = self.page.write, marshal.dumps
        for words[claimed], item in tasks:
            if revoked:
                break
            if opens:
                item = self._open(item)
            copy = outcome = function(*item) if star else function(item)
            if type(outcome) not in SCALARS and (copy := copiers.get(type(outcome), no_copy)(outcome)) is None:
                return outcome
            outcomes.append(copy)
            record(dumps(copy, _MARSHAL_VERSION))
            fence()
        return None

    def _open(self, item: Any) -> Any:
        """The task's argument, from an item in any form (see `protocol`)."""
        try:
            if type(item) is bytes or type(item) is Payload:
                return self._unpack(item)
            if type(item) is not tuple or not item or type(item[0]) is not bytes:
                return item
            if (build := self._builders.get(item[0])) is None:
                build = self._builders[item[0]] = self._unpack(item[0])
            return build(item[1])
        except BaseException as error:
            if self.frameworks.is_out_of_memory(error):
                raise
            raise failures.load_error("The task's argument", error) from error

    def _unpack(self, packed: Packed) -> Any:
        self._imports.is_loading = True
        try:
            return unpack(packed)
        finally:
            self._imports.is_loading = False
            if self._imports.has_extended:
                self._imports.has_extended = False
                self.set_deadline(self._imports.timeout)

    def _call(self, function: Any, item: Any, style: int, call_number: int, index: int) -> Any:
        if item is SKIP and style == _APPLY:
            return None
        kwds = None
        if style == _APPLY and type(item) is list:
            (item, kwds, call_number), index = item, 0
        elif style == _WHOLE:
            function, item, kwds = function
        if self._seed is not None:
            self.frameworks.seed(self._seed, call_number, index)
        if style == _ONE:
            return function(item)
        return function(*item, **kwds) if kwds else function(*item)

    def _add_to_journal(self, outcome: Any) -> bool:
        """Hold an outcome back for a later report, if it is small and safe from a crash."""
        if type(outcome) is not bytes:
            return False
        data = marshal.dumps(outcome, _MARSHAL_VERSION)
        if self.page.tell() + len(data) > len(self.page):
            return False
        self.page.write(data)
        fence()
        return True

    def _report(
        self, first: int, outcomes: list[Any], journaled: bool, final: bool = False, seconds: float = 0.0
    ) -> int:
        """Send the outcomes from task `first` on (see `protocol.Report`), and return the next task's number."""
        all_inline = self._all_inline and not self._copiers.flat
        size = self.page.tell() - JOURNAL
        if outcomes and type(outcomes[-1]) not in PACKED:  # the last may not have gone in the journal
            size += len(marshal.dumps(outcomes[-1], _MARSHAL_VERSION))
        self.send(RESULTS, (first, outcomes, final, seconds, self.gpu_fault, all_inline, size))
        self._all_inline = True
        first += len(outcomes)
        outcomes.clear()
        self._restart_journal(first, journaled)
        return first

    def _restart_journal(self, first: int, journaled: bool) -> None:
        self.words[JOURNAL_FIRST] = first if journaled else EVERY_TASK
        self.page.seek(JOURNAL)
        fence()


def _without_our_frames(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return BaseException.with_traceback(error, frames)
