"""The one supervisor: it starts workers, moves their messages, tells a failed start from a death, and stops them.

It has no thread. Whoever waits drives it, one thread at a time, and only `wake` may be called from another. It
blocks only in `poll`: what a socket does not take at once is sent later, since the worker may be writing to us.
The owner is called from `dispatch` alone, except that `start` may call `on_start`.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import os
import select
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from gpupool._errors import WorkerStartError
from gpupool._ipc.channel import FIRST_OWN_KIND, Kind
from gpupool._ipc.descriptors import Descriptor
from gpupool._ipc.framing import Message
from gpupool._serialize import failures
from gpupool._serialize.bundles import Pickled
from gpupool._shm import leases
from gpupool._spawn import logs, relay
from gpupool._spawn.child import Child, kill_all, start_error
from gpupool._spawn.launcher import Launcher
from gpupool._workers.progress_page import CLOSING, EVERY_TASK, REVOKED, ProgressPage
from gpupool._workers.queue_flush import flush_queues

EXIT_SECONDS = 10.0
_FAILED_EXIT_SECONDS = 1.0  # for a worker that could not start
_ATTEMPTS = {(False, False): 1, (False, True): 3, (True, False): 4, (True, True): 8}
"""How many starts in a row may fail before the owner is told, by whether the index has had a worker and whether the
cause was SIGKILL. A first start that fails would only fail again, but anything may send SIGKILL at any moment."""
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 10.0
_LONGEST_POLL = 3600.0
_IN, _OUT = select.EPOLLIN, select.EPOLLOUT


class State(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    LEAVING = enum.auto()
    """Told to exit, or killed. Its process has not ended yet."""
    ENDED = enum.auto()


@dataclasses.dataclass(slots=True, eq=False)
class Worker:
    """One process. Its replacement is another `Worker`, with the same index and GPUs."""

    index: int
    child: Child
    log_levels: relay.LogLevels
    state: State = State.STARTING
    page: ProgressPage | None = None
    """It has one once it is ready."""
    was_dismissed: bool = False
    """Whether the owner asked for its end."""
    start_report: failures.Failure | None = None
    watchdog_files: list[Descriptor] = dataclasses.field(default_factory=list)
    is_backlogged: bool = False

    def revoke(self, below: int) -> None:
        if self.page:
            self.page.words[REVOKED] = below


@dataclasses.dataclass
class StartFailure:
    index: int
    cause: failures.Failure | BaseException
    """The worker's own exception stays packed until it is needed, as a cluster's node cannot load it."""
    where: dict[str, Any]
    is_replacement: bool

    def error(self) -> WorkerStartError:
        cause = self.cause if isinstance(self.cause, BaseException) else failures.restore(self.cause)
        return start_error(cause, **self.where)


class Owner(Protocol):
    """The face that a group works for. What these methods raise comes out of `dispatch`."""

    def on_start(self, worker: Worker) -> None:
        """Send a new process the set-up and the pending work for its index. This is called again for each attempt."""

    def on_ready(self, worker: Worker, message: Any) -> None: ...

    def on_message(self, worker: Worker, kind: int, message: Any) -> None: ...

    def on_exit(self, worker: Worker) -> None:
        """A worker that was ready, or dismissed, has ended. All that it sent has been passed on."""

    def on_start_failure(self, failure: StartFailure) -> None:
        """The group has given up on an index. `start` tries once more, after a longer pause each time."""


class WorkerGroup:
    def __init__(
        self,
        launcher: Launcher,
        body: Pickled,
        owner: Owner,
        deliver: Callable[[int, Any], object] = relay.deliver,
    ) -> None:
        """`body` is a function that runs a `Handler`, and its arguments. `deliver` is given output and logs.

        This starts no worker. An owner that relies on being collected passes a weak proxy of itself.
        """
        self.launcher, self._body, self._owner, self._deliver = launcher, body, owner, deliver
        self.workers: dict[int, Worker] = {}
        """The latest for each index, even if it has ended."""
        self._pid = os.getpid()
        self._timeout = math.inf
        self._was_ready: set[int] = set()
        self._failed_starts: dict[int, int] = {}
        self._start_at: dict[int, float] = {}
        self._kill_at: dict[Worker, float] = {}
        self._callbacks: dict[int, Callable[[int], object]] = {}
        try:
            self._epoll = select.epoll()
            wakeup = Descriptor(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        except OSError as error:
            raise start_error(error) from error
        self._epoll.register(wakeup, _IN | select.EPOLLET)
        self.wake: Callable[[], object] = functools.partial(os.eventfd_write, wakeup.fileno(), 1)
        """End the present `poll`, or else the next. It is C code with no lock, for finalizers and signal handlers."""
        vars(self.wake)["descriptor"] = wakeup  # it stays open for as long as anyone holds the function

    # Waiting

    def watch(self, fd: int, callback: Callable[[int], object], events: int = _IN) -> None:
        """Have `dispatch` call back, with the events, for a descriptor."""
        self._callbacks[fd] = callback
        self._epoll.register(fd, events)

    def unwatch(self, fd: int) -> None:
        if self._callbacks.pop(fd, None) is not None:
            self._epoll.unregister(fd)

    def poll(self, timeout: float | None) -> list[tuple[int, int]]:
        """Wait until there is something for `dispatch`. It changes nothing, so an interrupt does no harm."""
        if self._start_at or self._kill_at:
            left = min([*self._start_at.values(), *self._kill_at.values()]) - time.monotonic()
            timeout = left if timeout is None else min(timeout, left)
        return self._epoll.poll(-1 if timeout is None else min(max(timeout, 0), _LONGEST_POLL), 256)

    def dispatch(self, events: list[tuple[int, int]]) -> None:
        callbacks = self._callbacks
        for fd, mask in events:
            if fd in callbacks:
                callbacks[fd](mask)
        if self._start_at or self._kill_at:
            now = time.monotonic()
            for worker in [worker for worker, due in self._kill_at.items() if due <= now]:
                self._kill(worker)
            for index in [index for index, due in self._start_at.items() if due <= now]:
                if self._start_at.pop(index, None) is not None:  # an owner may give up after an earlier one
                    self._launch(index)

    def wait(self, timeout: float | None) -> None:
        self.dispatch(self.poll(timeout))

    # Starting

    def start(self, index: int) -> None:
        """Start a worker, unless the index has one or is about to. If it is the first, this may raise."""
        worker = self.workers.get(index)
        if index in self._start_at or (worker and worker.state is not State.ENDED):
            return
        if failed := self._failed_starts.get(index):
            pause = min(_FIRST_BACKOFF * 2 ** min(failed - 1, 16), _LONGEST_BACKOFF)
            logs.debug("worker %d could not start, and is tried again in %g s", index, pause)
            self._start_at[index] = time.monotonic() + pause
        else:
            self._launch(index)

    def _launch(self, index: int) -> None:
        if index in self.workers:
            logs.debug("%s is replaced", self.workers[index].child)
        try:
            child = self.launcher.start(index, self._body)
        except WorkerStartError as error:
            if index not in self.workers:
                raise
            self._on_failed_start(index, error.__cause__ or error, {"worker": index}, was_killed=False)
            return
        worker = self.workers[index] = Worker(index, child, self.launcher.levels.levels)
        self.attach(worker)
        self._owner.on_start(worker)

    def _on_failed_start(
        self, index: int, cause: failures.Failure | BaseException, where: dict[str, Any], *, was_killed: bool
    ) -> None:
        failed = self._failed_starts[index] = self._failed_starts.get(index, 0) + 1
        if failed < _ATTEMPTS[index in self._was_ready, was_killed]:
            self.start(index)
        else:
            self._owner.on_start_failure(StartFailure(index, cause, where, index in self._was_ready))

    def wait_started(self) -> None:
        """Wait until each new process has been sent its set-up, so that it starts without anyone driving us."""
        while any(w.state is State.STARTING and (w.is_backlogged or not w.child.pid) for w in self.workers.values()):
            self.wait(None)

    def enforce_deadlines(self, timeout: float) -> None:
        """From now on, kill any worker that overruns a `Handler.set_deadline` of at least this many seconds."""
        if timeout < self._timeout:
            self._timeout = timeout
            for worker in self.workers.values():
                self._start_watchdog(worker)

    def _start_watchdog(self, worker: Worker) -> None:
        if self._timeout < math.inf and worker.state is State.READY:
            worker.child.enforce_deadlines(self._timeout, worker.watchdog_files)
            worker.watchdog_files = []

    # Messages

    def send(self, index: int, kind: int, message: object = None) -> None:
        """Queue a message. It is dropped if the index has no live worker: `on_start` must then repeat it."""
        worker = self.workers.get(index)
        if worker is None or worker.state is State.ENDED:
            return
        channel = worker.child.channel
        try:
            if worker.log_levels is not self.launcher.levels.levels:
                worker.log_levels = self.launcher.levels.levels
                channel.send(Kind.LOG_LEVELS, worker.log_levels, block=False)
            if channel.send(kind, message, block=False) == worker.is_backlogged:
                self._set_backlogged(worker, not worker.is_backlogged)
        except OSError as error:  # the message is cut short, so this worker can be told nothing more
            raise start_error(error, **worker.child.where()) from error

    def _set_backlogged(self, worker: Worker, is_backlogged: bool) -> None:
        worker.is_backlogged = is_backlogged
        if (fd := worker.child.channel.fileno()) in self._callbacks:
            self._epoll.modify(fd, _IN | _OUT if is_backlogged else _IN)

    def attach(self, worker: Worker) -> None:
        """Watch a worker: a new one, or one that had been detached."""
        child = worker.child
        self.watch(child.control.fileno(), functools.partial(self._on_control, worker))
        if not child.channel.closed:
            worker.is_backlogged = True  # until shown otherwise
            self.watch(child.channel.fileno(), functools.partial(self._on_channel, worker), _IN | _OUT)

    def detach(self, worker: Worker) -> None:
        """Stop watching a worker. Until `attach`, one other thread may `send` to it and read its channel."""
        self.unwatch(worker.child.control.fileno())
        self.unwatch(worker.child.channel.fileno())

    def _on_channel(self, worker: Worker, mask: int) -> None:
        channel = worker.child.channel
        if worker.is_backlogged:
            try:
                if channel.flush(block=False):
                    self._set_backlogged(worker, False)
            except OSError as error:
                raise start_error(error, **worker.child.where()) from error
        if messages := channel.read():
            self.handle(worker, messages)
        elif channel.closed:  # the control socket will say why
            self.unwatch(channel.fileno())

    def read_all(self, worker: Worker) -> None:
        """Pass on all that a worker has sent so far."""
        self.handle(worker, worker.child.channel.arrived())

    def handle(self, worker: Worker, messages: Iterable[Message]) -> None:
        for kind, message in messages:
            if kind >= FIRST_OWN_KIND:
                self._owner.on_message(worker, kind, message)
            elif kind == Kind.READY:
                self._on_ready(worker, *message)
            elif kind == Kind.IMPORTING:
                self.launcher.note_import(message)
            elif kind == Kind.START_FAILED:
                worker.start_report = message
                self._kill_at[worker] = time.monotonic() + _FAILED_EXIT_SECONDS
            else:
                self._deliver(kind, message)

    def _on_ready(self, worker: Worker, page: Descriptor, epoll: Descriptor, message: Any) -> None:
        if worker.state is not State.STARTING:
            return
        if worker.child.pid is None:
            self._use_control(worker, lambda: worker.child.poll(until_started=True))
        try:
            worker.page, worker.watchdog_files = ProgressPage(page), [page, epoll]
            worker.state = State.READY
            self._start_watchdog(worker)
        except OSError as error:
            raise start_error(error, **worker.child.where()) from error
        self._was_ready.add(worker.index)
        self._failed_starts.pop(worker.index, None)
        self._owner.on_ready(worker, message)

    # Ending

    def _use_control(self, worker: Worker, use: Callable[[], object]) -> None:
        self.unwatch(worker.child.control.fileno())  # a new request to a forkserver brings a new socket
        use()
        self.watch(worker.child.control.fileno(), functools.partial(self._on_control, worker))

    def _on_control(self, worker: Worker, mask: int) -> None:
        child = worker.child
        self._use_control(worker, child.poll)
        if child.exitcode is None:
            return
        self.read_all(worker)
        if child.server_died:  # the kernel's kill is on its way: let the worker start nothing meanwhile
            worker.revoke(EVERY_TASK)
            time.sleep(0.001)
            self.read_all(worker)
        was_starting, worker.state = worker.state is State.STARTING, State.ENDED
        self.detach(worker)
        self._kill_at.pop(worker, None)
        try:
            if was_starting:
                cause = worker.start_report or child.refusal or child.death("starting")
                was_killed = child.exitcode == -signal.SIGKILL and not worker.start_report
                self._on_failed_start(worker.index, cause, child.where(), was_killed=was_killed)
            else:
                self._owner.on_exit(worker)
        finally:
            _release(worker)

    def retire(self, index: int, patience: float | None = None) -> None:
        """Ask a worker to start no more tasks, close and exit. It is killed if that takes too long."""
        if worker := self._dismiss(index):
            self.send(index, Kind.STOP)
            self._kill_at[worker] = time.monotonic() + (EXIT_SECONDS if patience is None else patience)

    def kill(self, index: int, *, unheard: bool = False) -> None:
        """Kill a worker and all that it started. If `unheard`, nothing more is read from it."""
        if worker := self._dismiss(index):
            if unheard:
                self.unwatch(worker.child.channel.fileno())
                worker.child.channel.close()
            self._kill(worker)

    def _kill(self, worker: Worker) -> None:
        self._kill_at.pop(worker, None)
        self._use_control(worker, worker.child.kill)

    def _dismiss(self, index: int) -> Worker | None:
        self._start_at.pop(index, None)
        worker = self.workers.get(index)
        if worker is None or worker.state is State.ENDED:
            return None
        worker.state, worker.was_dismissed = State.LEAVING, True
        worker.revoke(EVERY_TASK)
        return worker

    def stop(self, patience: float = 0.0, busy_patience: float = math.inf) -> list[Message]:
        """End every worker, `release`, and return the messages that came meanwhile. The owner is not called.

        A worker has `patience` to exit by itself, but only `busy_patience` to finish what it is doing.
        """
        last = self._owner = _LastMessages()
        try:
            if self._pid == os.getpid():
                began = time.monotonic()
                for index in self.workers if patience > 0 else ():
                    self.retire(index, patience)
                while patience > 0 and (left := self._running()):
                    is_closing = any(worker.page and worker.page.words[CLOSING] for worker in left)
                    timeout = began + (patience if is_closing else min(patience, busy_patience)) - time.monotonic()
                    if timeout <= 0:
                        break
                    self.wait(timeout)
                if patience <= 0:
                    flush_queues({worker.child.channel: worker.page for worker in self._running() if worker.page})
                kill_all([worker.child for worker in self._running()])
        finally:
            self.release()
        return last.messages

    def _running(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.state is not State.ENDED]

    def release(self) -> None:
        """Let go at once, as a finalizer must. The forkserver then kills whatever still runs."""
        while self.workers and self._pid == os.getpid():
            _release(self.workers.popitem()[1])
        for collection in self._callbacks, self._start_at, self._kill_at:
            collection.clear()
        self.wake = int
        vars(self).pop("_body", None)
        self._epoll.close()
        leases.trim(everything=True)  # what the user still holds is unmapped when dropped, and not cached


def _release(worker: Worker) -> None:
    worker.child.close()
    worker.state, worker.page, worker.start_report, worker.watchdog_files = State.ENDED, None, None, []


class _LastMessages:
    """The owner during `stop`."""

    def __init__(self) -> None:
        self.messages: list[Message] = []

    def on_message(self, worker: Worker, kind: int, message: Any) -> None:
        self.messages.append((kind, message))

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    on_start = on_ready = on_exit = on_start_failure = _ignore
