"""The engine under every face: commands for a batch of envs, and their results. `_exchange` does the waiting."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from gpupool._interrupts import reraise_interrupt
from gpupool._ordering import fence
from gpupool._serialize import failures
from gpupool._serialize.bundles import Pickled, open_any
from gpupool.vector import _faults
from gpupool.vector import _protocol as protocol
from gpupool.vector._buffers import STEP_NUMBER, batch_loose
from gpupool.vector._exchange import Exchange
from gpupool.vector._faults import error_from
from gpupool.vector._owner import PerEnv, Slot
from gpupool.vector._protocol import Description, Extra

_FROM_BUFFERS = (protocol.STEP, None)
_WORTH_COPYING_EARLY = 1 << 18


def _load(packed: Any) -> Any:
    try:
        return open_any(packed)
    except Exception as error:
        reraise_interrupt(error)
        raise failures.load_error("What an env returned", error) from error


def _is_numeric(value: Any) -> bool:
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    return type(value) in (int, float, bool) or isinstance(value, np.number)


class _EarlyCopy:
    """Copies a worker's observations once it has answered, so that little is left to copy when the last one has."""

    def __init__(self, sources: list[Any], rows: Mapping[int, slice], waiting: Mapping[int, object]) -> None:
        self._sources, self._left, self._waiting = sources, dict(rows), waiting
        self.arrays = [None if source is None else np.empty_like(source) for source in sources]

    def advance(self) -> None:
        fence()
        for slot in self._left.keys() - self._waiting.keys():
            rows = self._left.pop(slot)
            for source, target in zip(self._sources, self.arrays, strict=True):
                if target is not None:
                    target[rows] = source[rows]


class Batch(Exchange):
    _gives_extras = False
    """Whether the latest command was a step or a reset."""

    def build(self) -> list[Description]:
        self._all_stepping: dict[int, tuple[int, Any]] = dict.fromkeys(range(len(self._slots)), _FROM_BUFFERS)
        self._rows = {slot.index: slice(slot.envs.start, slot.envs.stop) for slot in self._slots}
        self._early_copy: _EarlyCopy | None = None
        self._step_fd = self._step_event.fileno()
        self.waiting = dict.fromkeys(self._all_stepping, (protocol.BUILD, None))
        for slot in self._slots:
            self._group.start(slot.index)
        self._wait(lambda: not self.waiting, None)
        described = self._take_answers()
        for slot in self._slots:
            if len(slot.envs) > 1 and not self._chose_workers and any(described[i].changes for i in slot.envs):
                _faults.warn_of_shared_state(described, slot.envs)
                break
        return described

    def _make_way(self) -> None:
        """Let a command that timed out, or was interrupted, finish. Its results are dropped."""
        self.check_usable()
        if self.waiting or self._answers:
            if any(message is _FROM_BUFFERS for message in self.waiting.values()):
                self._signal_step()  # the interruption may have come first, and workers ignore a repeat
            self._await_answers(None)
            self._take_answers(raising=False)

    def drop_sent(self) -> None:
        """Let the steps given by `send` finish, and drop their results."""
        self._wait(lambda: not self.stepping, None)
        self.ready.clear()

    def _command(self, kind: int, messages: Mapping[int, Any]) -> None:
        self._exchange(self._post_command, kind, messages)

    def _post_command(self, kind: int, messages: Mapping[int, Any]) -> None:
        self._step_number += 1
        self._gives_extras = kind != protocol.APPLY
        self.waiting = {slot: (kind, message) for slot, message in messages.items()}
        self._launcher.levels.refresh()
        for slot, message in messages.items():
            self._post(self._slots[slot], kind, message)

    def _command_envs(self, kind: int, entries: Iterable[tuple[int, Any, Pickled | None]]) -> None:
        messages: dict[int, PerEnv] = {}
        for entry in entries:
            messages.setdefault(self._slot_of[entry[0]].index, PerEnv()).append(entry)
        self._command(kind, messages)

    def _pickle_each(self, values: list[Any], name: str) -> list[Pickled]:
        """An object that several envs get is pickled once."""
        distinct = {id(value): value for value in values}
        pickled = {key: self._pickle(value, {name: value}) for key, value in distinct.items()}
        return [pickled[id(value)] for value in values]

    def _pack_actions(self, actions: Any) -> Any:
        if _is_numeric(actions) or all(map(_is_numeric, actions)):
            return actions
        return self._pickle(actions, {"actions": actions})

    def start_step(self, actions: Any, split: Callable[[Any], Iterable[Any]]) -> None:
        """`split` turns a batch into an action for each env, where the buffers cannot hold it."""
        if self.failure or self.waiting or self._answers:
            self._make_way()
        if not self.buffers.put_actions(actions):
            each = list(split(actions))
            if len(each) != len(self._slot_of):
                raise ValueError(f"step() needs an action for each of {len(self._slot_of)} envs, but got {len(each)}")
            parts = {slot.index: self._pack_actions(each[slot.envs.start : slot.envs.stop]) for slot in self._slots}
            return self._command(protocol.STEP, parts)
        self._step_number += 1
        self._gives_extras = True
        self.waiting = self._all_stepping.copy()
        self._signal_step()

    def _signal_step(self) -> None:
        fence()
        self.buffers.words[STEP_NUMBER] = self._step_number
        os.eventfd_write(self._step_fd, 1)

    def start_reset(self, keywords: Mapping[int, Mapping[str, Any]]) -> None:
        """Reset the given envs, each with its own keywords."""
        self._make_way()
        options = {index: given["options"] for index, given in keywords.items() if given.get("options")}
        pickled = dict(zip(options, self._pickle_each(list(options.values()), "options"), strict=True))
        plain = {i: {**given, "options": None} if i in pickled else given for i, given in keywords.items()}
        self._command_envs(protocol.RESET, [(index, given, pickled.get(index)) for index, given in plain.items()])

    def start_apply(self, function: Callable[..., Any], indices: Iterable[int], *arguments: Any) -> None:
        """Call `function(env, *arguments)` for each of the envs."""
        self._make_way()
        pickled = self._pickle((function, arguments), {"arguments": arguments})
        self._command_envs(protocol.APPLY, [(index, None, pickled) for index in indices])

    def set_attribute(self, setter: Callable[..., Any], name: str, values: Mapping[int, Any]) -> None:
        self._make_way()
        calls = {id(value): (setter, (name, value)) for value in values.values()}
        pickled = dict(zip(values, self._pickle_each([calls[id(v)] for v in values.values()], name), strict=True))
        self._command_envs(protocol.APPLY, [(index, None, call) for index, call in pickled.items()])
        self.results()
        for index, call in pickled.items():
            self._settings.pop((index, name), None)
            self._settings[index, name] = call

    def finish(self, timeout: float | None = None, copied: bool = False) -> list[Extra]:
        """Wait for a step or a reset. The buffers then hold the rest of its results.

        Pass `copied` if a copy of all the `observations` is the next thing wanted.
        """
        self._early_copy = None
        if copied and len(self.waiting) > 1 and self.buffers.observation_bytes >= _WORTH_COPYING_EARLY:
            early = _EarlyCopy(self.buffers.observations, self._rows, self.waiting)
            self._await_answers(timeout, early.advance)
            early.advance()
            self._early_copy = early
        else:
            self._await_answers(timeout)
        return self._take_answers() if self._answers else []

    def results(self, timeout: float | None = None) -> list[tuple[int, Any]]:
        """Wait for an apply, and return each env's index and result."""
        self._await_answers(timeout)
        return self._take_answers()

    def _take_answers(self, raising: bool = True) -> list[Any]:
        answers, self._answers = [self._answers[slot] for slot in sorted(self._answers)], {}
        entries = [entry for packed, _ in answers if packed for entry in _load(packed)]
        if self._gives_extras:
            self._keep_loose(entries)
        for _, fault in answers:
            if fault and raising:
                raise error_from(fault)
        return entries

    def send(self, indices: list[int], actions: Any) -> None:
        self._make_way()
        rows_by_slot: dict[int, list[int]] = {}
        for row, index in enumerate(indices):
            rows_by_slot.setdefault(self._slot_of[index].index, []).append(row)
        messages = []
        for number, rows in rows_by_slot.items():
            slot = self._slots[number]
            part = self._pack_actions(actions[rows] if type(actions) is np.ndarray else [actions[row] for row in rows])
            part = part.bundle(slot.gpus) if isinstance(part, Pickled) else part
            messages.append((slot, ([indices[row] for row in rows], part)))
        self._exchange(self._post_steps, indices, messages)

    def _post_steps(self, indices: list[int], messages: list[tuple[Slot, Any]]) -> None:
        self.stepping.update(indices)
        for slot, message in messages:
            self._post(slot, protocol.STEP_SOME, message)

    def recv(self, count: int, timeout: float | None) -> tuple[list[int], list[Extra]]:
        self._make_way()
        self._wait(lambda: len(self.ready) >= count, timeout)
        indices = list(self.ready)[:count]
        for index in indices:
            if fault := self.ready[index][1]:  # the others stay for the next call
                del self.ready[index]
                raise error_from(fault)
        packed = [self.ready.pop(index)[0] for index in indices]
        extras = [extra for part in packed if part for extra in _load(part)]
        self._keep_loose(extras)
        return indices, extras

    def _keep_loose(self, extras: list[Extra]) -> None:
        if self.buffers.loose_leaves:
            for index, _, _, loose, _ in extras:
                self._loose[index] = loose

    def observations(self, copied: bool, indices: list[int] | None = None) -> Any:
        """The latest observations of all the envs, or a copy of those of some."""
        arrays = self.buffers.observations
        if indices is not None:
            arrays = [None if array is None else array[indices] for array in arrays]
        elif self._early_copy:
            arrays, self._early_copy = self._early_copy.arrays, None
        elif copied:
            arrays = [None if array is None else array.copy() for array in arrays]
        return self.assemble(arrays, copied, indices)

    def assemble(self, arrays: list[Any], copied: bool, indices: list[int] | None) -> Any:
        """Observations from a batch for each leaf. A loose leaf's is None, and is made here."""
        tree = self.buffers.observation_tree
        if not self.buffers.loose_leaves:
            return tree.build(arrays)
        rows = self._loose if indices is None else [self._loose[index] for index in indices]
        columns = map(list, zip(*(copy.deepcopy(rows) if copied else rows), strict=True))
        pairs = zip(tree.leaves, arrays, strict=True)
        return tree.build([batch_loose(leaf.space, next(columns)) if a is None else a for leaf, a in pairs])
