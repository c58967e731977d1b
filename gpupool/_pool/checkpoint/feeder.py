"""Feeding a map that has a checkpoint: a stored result goes to the user, and any other item to the workers."""

from __future__ import annotations

import collections
import functools
import itertools
import pickle
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpupool._errors import describe
from gpupool._interrupts import reraise_interrupt
from gpupool._pool.checkpoint import Checkpoint, pickles
from gpupool._pool.checkpoint.file import refusal
from gpupool._pool.checkpoint.keys import Keys
from gpupool._pool.checkpoint.lookup import MISSING, Lookup
from gpupool._pool.checkpoint.opening import open_store
from gpupool._pool.checkpoint.recorder import Recorder
from gpupool._pool.feeder import Feeder
from gpupool._pool.maps import MapCall, Stored
from gpupool._script.facts import Ref

_LONGEST_SLICE = 1024
_SLICE_SECONDS = 0.02  # large items take long to hash, and the workers should not wait for many of them
_END: Any = object()


class _Handover(collections.deque[Any]):
    """Stored results on their way to the driver. One request takes all that are here by then, however many."""

    __slots__ = ("_call", "is_posted")

    def __init__(self, call: MapCall) -> None:
        self._call, self.is_posted = call, False

    def take(self) -> None:
        self.is_posted = False  # first, so that a result which comes too late for this request gets another
        if results := Stored(itertools.starmap(self.popleft, [()] * len(self))):
            self._call.take_stored(results)


class CheckpointFeeder(Feeder):
    def open(
        self,
        checkpoint: Checkpoint,
        start: Mapping[str, object],
        seed: int | None,
        unseen: list[str],
        outdated: Mapping[Ref, object],
    ) -> None:
        """Give the call a recorder, which has not started. `start` is what each worker ran before its tasks."""
        call = self._call
        job = {"the function": self._function, "the way it is called": call.style.name, "seed=": seed, **start}
        store, classes, call.number = open_store(checkpoint, job, unseen, outdated, call.number)
        self._recorder = call.recorder = Recorder(store, classes, call, self._driver)
        self._keys, self._lookup = Keys(checkpoint.key, by_index=seed is not None), Lookup(store)
        self._steps = self._all_steps()

    def _feed_some(self, room: int) -> bool:
        try:
            if next(self._steps, False):
                return True
        except BaseException as error:
            reraise_interrupt(error)
            self._driver.post(functools.partial(self._driver.calls.fail_call, self._call, error))
        return False

    def close(self) -> None:
        super().close()
        del self._steps  # it refers back to us

    def _all_steps(self) -> Iterator[bool]:
        """Yield whenever the call may have run out of room."""
        if not self.never_blocks:
            yield from self._iterator_steps()
            return
        call, size = self._call, 1
        while items := self._source[call.fed : call.fed + max(1, min(size, call.room()))]:  # type: ignore[index]
            began = time.monotonic()
            yield from self._feed_items(items, self._keys.of(items, call.fed))
            size = min(2 * size, _LONGEST_SLICE) if time.monotonic() - began < _SLICE_SECONDS else -(-size // 2)

    def _iterator_steps(self) -> Iterator[bool]:
        """Each item is passed on before the next is asked for, which may wait for this one's result."""
        call, items = self._call, self._input()
        while True:
            start = call.fed
            unexpected = self._feed_expected(items)
            if unexpected is None and call.fed > start:
                yield True
                continue
            if unexpected is None:
                if (item := next(items, _END)) is _END:
                    return
                unexpected = item, self._keys.of_one(item, call.fed)
            yield from self._feed_items([unexpected[0]], [unexpected[1]])

    def _feed_expected(self, items: Iterator[Any]) -> tuple[Any, str] | None:
        """Pass on results for as long as the items are an earlier run's. Return any other item read, with its key."""
        call, keys, loads = self._call, self._keys, pickle.loads
        stored_keys, values = self._lookup.expected(max(call.room(), 1))
        results, start, unexpected = _Handover(call), call.fed, None
        for stored_key, value, item in zip(stored_keys, values, items, strict=False):
            try:
                is_same = type(item) in keys.plain_types and ascii(item) == stored_key
            except ValueError:  # an int of thousands of digits
                is_same = False
            if not is_same and (key := keys.of_one(item, call.fed)) != stored_key:
                unexpected = item, key
                break
            try:
                results.append(loads(value))
            except Exception:  # the general path has other ways to load it, and explains a failure
                unexpected = item, stored_key
                break
            call.fed += 1
            if not results.is_posted:
                results.is_posted = True
                call.note_stored_size(len(value))
                self._driver.post(results.take)
            if call.ended:
                break
        self._lookup.advance(call.fed - start)
        return unexpected

    def _input(self) -> Iterator[Any]:
        try:
            for item in self._source:  # noqa: UP028 (`yield from` would close the user's generator with this one)
                yield item
        except GeneratorExit:
            raise
        except BaseException as error:
            self._input_error = error

    def _feed_items(self, items: Sequence[Any], keys: list[str]) -> Iterator[bool]:
        call, start = self._call, self._call.fed
        occurrences, values = self._lookup.find(keys, start)
        if all(values):
            self._add_stored(values)
            yield True
            return
        for is_missing, group in itertools.groupby(range(len(keys)), lambda place: values[place] is MISSING):
            places = list(group)
            if is_missing:
                self._recorder.missing.update({start + place: (keys[place], occurrences[place]) for place in places})
                while (place := call.fed - start) <= places[-1]:
                    self._feed_values(items[place : places[-1] + 1])
                    yield True
                continue
            for place in places:
                self._add_stored([values[place] or self._recorder.store.large_value(keys[place], occurrences[place])])
                yield True

    def _add_stored(self, values: list[Any]) -> None:
        self._call.note_stored_size(sum(map(len, values)) // len(values))
        self._add(self._load(values))

    def _load(self, values: list[Any]) -> Stored:
        try:
            try:
                return Stored(map(pickle.loads, values))
            except pickle.UnpicklingError:
                return Stored(pickles.loads(value, self._recorder.classes) for value in values)
        except Exception as error:
            problem = f"holds a result that cannot be loaded ({describe(error)})"
            advice = "Bring back the class or module that it needs, or delete the file to start afresh."
            raise refusal(self._recorder.store.path, problem, advice) from error
