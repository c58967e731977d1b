"""What an env worker does with its messages, and when it is signalled to step."""

from __future__ import annotations

import os
import select
import sys
from collections.abc import Sequence
from typing import Any

from gpupool import _identity
from gpupool._errors import SerializationError
from gpupool._ipc.descriptors import Descriptor
from gpupool._ordering import fence
from gpupool._serialize import failures
from gpupool._serialize.bundles import Bundle, open_any
from gpupool._spawn.runtime import Runtime
from gpupool._workers.handler import Handler
from gpupool.vector import _backups, _building, _forks, _snapshots, _specs
from gpupool.vector import _protocol as protocol
from gpupool.vector._agent_stepper import AgentStepper
from gpupool.vector._buffers import STEP_NUMBER, Buffers
from gpupool.vector._protocol import Fault
from gpupool.vector._stepper import Stepper


def main(runtime: Runtime) -> None:
    _EnvRunner(runtime).serve()


def _open(sent: Any, what: str) -> Any:
    try:
        return sent.open() if type(sent) is Bundle else sent
    except Exception as error:
        raise failures.load_error(what, error) from error


class _EnvRunner(Handler):
    _stepper: Stepper
    _buffers: Buffers
    _step_number: int

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._envs: dict[int, Any] = {}
        self._busy_with: int | None = None
        self.is_original = _forks.new_marker()
        self._slot = _identity.this.index
        self._has_own_core = len(os.sched_getaffinity(0)) == _identity.this.count > 2

    def wait(self, timeout: float) -> list[tuple[int, int]]:
        """Woken all at once, two workers often land on one core while another idles, and the step waits for them.

        So each waits on a core of its own. The env runs unpinned, as do any threads and processes that it starts.
        """
        if not self._has_own_core:
            return self.epoll.poll(timeout, 2)
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [sorted(cores)[self._slot % len(cores)]])
        try:
            return self.epoll.poll(timeout, 2)
        finally:
            os.sched_setaffinity(0, cores)

    def exit_if_forked(self, error: BaseException | None = None) -> None:
        if not self.is_original[0]:
            self.is_forked = True
            super().exit_if_forked(error)

    def snapshot(self, value: Any) -> Any:
        return _snapshots.snapshot(value, self._repickle)

    def _repickle(self, value: Any) -> Any:
        return open_any(self.pack(value))

    def start(self) -> Any:
        try:
            return self._build(*self.receive())
        except BaseException as error:
            self.send(protocol.BROKEN, self._fault(self._busy_with, error))
            raise

    def handle(self, kind: int, message: Any) -> None:
        self.set_deadline(None)  # the stepper sets one for each step and reset, and nothing else has any
        self.kept.append([])
        if kind == protocol.ATTACH:
            try:
                self._attach(*message)
            except BaseException as error:
                self.send(protocol.BROKEN, self._fault(self._busy_with, error))
                sys.exit(1)
            self._busy_with = None
        elif kind == protocol.STEP_SOME:
            self._step_some(*message)
        else:
            self.send(protocol.DONE, self._carry_out(kind, message))

    def _step_from_buffers(self) -> None:
        buffers, stepper = self._buffers, self._stepper
        step_number = buffers.words[STEP_NUMBER]
        if step_number == self._step_number:  # the signal is a repeat, or was meant for this worker's predecessor
            return
        self._step_number = step_number
        fence()
        extras = stepper.step(self._indices, buffers.take_actions(self._rows))
        if extras or stepper.errors:
            self.kept.append([])
            self.send(protocol.DONE, self._answer(extras, "step"))
        else:
            fence()
            buffers.words[self._slot] = step_number
            os.eventfd_write(self._done_fd, 1)

    def _build(
        self,
        variables: dict[str, str],
        registry: _specs.Shipment,
        factories: Bundle,
        indices: range,
        has_agents: bool,
        is_replacement: bool,
    ) -> Any:
        if is_replacement:
            _backups.keep_overwritten_files()
        os.environ.update(variables)  # before the user's modules load, as some choose a GPU when imported
        self._indices, self._rows = indices, slice(indices.start, indices.stop)
        specs = _specs.receive(registry)
        owners: dict[int, int] = {}
        described = []
        for index, factory in zip(indices, _open(factories, "An env's factory"), strict=True):
            self._busy_with = index
            _specs.install(specs)
            env, changes = _building.call_factory(factory, is_first=not self._envs)
            self.exit_if_forked()
            described.append((_building.describe_parallel if has_agents else _building.describe)(env, index, changes))
            if (owner := owners.setdefault(id(getattr(env, "unwrapped", env)), index)) != index:
                raise ValueError(
                    f"env_fns[{owner}] and env_fns[{index}] returned the same env. "
                    "Make a new one in each call: `lambda: gymnasium.make(...)`, not `lambda: env`."
                )
            self._envs[index] = env
        self._busy_with = None
        return self.pack(described, "spaces_and_metadata")

    def _attach(
        self, rules: Bundle, files: Sequence[Descriptor], step_number: int, loose: Bundle | None, settings: list[Any]
    ) -> None:
        """Only a replacement worker gets `loose`, its envs' last loose leaves, and `settings` to repeat."""
        agreed = rules.open()
        memory, self._step_event, self._done_event = files
        self._done_fd, self._step_number = self._done_event.fileno(), step_number
        self._buffers = Buffers(agreed, memory)
        self._stepper = (AgentStepper if agreed.agents else Stepper)(self._envs, self._buffers, agreed, self)
        self.watch(self._step_event.fileno(), self._step_from_buffers, select.EPOLLIN | select.EPOLLET)
        for index, setting in settings:
            self._busy_with = index
            function, arguments = setting.open()
            function(self._envs[index], *arguments)
            self.exit_if_forked()
        for index, leaves in loose.open().items() if loose else ():
            self._busy_with = index
            self._stepper.take_over(index, leaves)

    def _carry_out(self, kind: int, message: Any) -> tuple[Any, Fault | None]:
        try:
            if kind == protocol.STEP:
                return self._answer(self._stepper.step(self._indices, _open(message, "An action")), "step")
            entries = [(index, plain, _open(sent, "An argument")) for index, plain, sent in message]
        except SerializationError as error:
            return None, self._fault(None, error)
        if kind == protocol.APPLY:
            return self._answer(self._stepper.apply([(index, *call) for index, _, call in entries]), "result")
        keywords = {i: plain if options is None else {**plain, "options": options} for i, plain, options in entries}
        return self._answer(self._stepper.reset(keywords), "reset")

    def _step_some(self, indices: list[int], actions: Any) -> None:
        try:
            actions = _open(actions, "An action")
        except SerializationError as error:
            for index in indices:
                self.send(protocol.STEPPED, (index, None, self._fault(index, error)))
            return
        for index, action in zip(indices, actions, strict=True):
            self.send(protocol.STEPPED, (index, *self._answer(self._stepper.step([index], [action]), "step")))

    def _answer(self, entries: Sequence[Any], name: str) -> tuple[Any, Fault | None]:
        """Pack entries that each start with an env's index, and the first error."""
        self.set_deadline(None)
        errors, packed = self._stepper.errors, None
        try:
            packed = self.pack(entries) if entries else None
        except SerializationError as error:
            errors.append(self._blame(entries, name) or (entries[0][0], error))
        fault = self._fault(*errors[0]) if errors else None
        errors.clear()
        self.clear_deadline()
        return packed, fault

    def _blame(self, entries: Sequence[Any], name: str) -> tuple[int, BaseException] | None:
        labels = [name] if name == "result" else ["info", "final_step", "observation_leaves", "reward"]
        for index, *parts in entries:
            for label, part in zip(labels, parts, strict=True):
                try:
                    self.pack(part, label)
                except SerializationError as error:
                    return index, error
        return None

    def _fault(self, index: int | None, error: BaseException) -> Fault:
        failure = self.failure(error)
        self.gpu_fault = 0  # only the user knows whether an env can go on, or is worth rebuilding
        return Fault(index, failure)

    def close(self) -> None:
        for index, env in self._envs.items():
            try:
                env.close()
                self.exit_if_forked()
            except Exception as error:
                self.send(protocol.BROKEN, self._fault(index, error))
