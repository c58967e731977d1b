"""The one serving loop. It has one thread, which waits for a message, has a `Handler` act on it, and waits again."""

from __future__ import annotations

import collections
import contextlib
import enum
import gc
import os
import select
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from gpupool import _identity
from gpupool._compat import feeders
from gpupool._errors import add_note
from gpupool._ipc.channel import FIRST_OWN_KIND, Kind
from gpupool._ipc.descriptors import Descriptor
from gpupool._serialize import failures
from gpupool._serialize.payload import Payload
from gpupool._shm import leases, segments
from gpupool._spawn.runtime import Runtime
from gpupool._workers import hints, progress_page
from gpupool._workers.progress_page import CLOSING, DEADLINE, EVERY_TASK, FEEDS_QUEUE, JOURNAL, REVOKED

LOAD_SECONDS = 60.0
"""Importing modules and loading a model are start-up, which a timeout does not count, up to this long."""
_HEARTBEAT_MS = 250


class GpuFault(enum.IntEnum):
    """What a task's failure says about its worker's GPU."""

    NONE = 0
    OUT_OF_MEMORY = 1
    SPOILED = 2
    """The context is of no further use. The worker takes no more messages, and exits."""


class Handler:
    """What the workers of one face do. A subclass supplies `start`, `handle` and `close`, and calls `serve`.

    Under a timeout, `handle` must call `set_deadline` before anything that may take long. Until then the worker
    counts as waiting for input, and it is killed if it leaves more input unread (see `watchdog`).
    """

    idle_seconds = segments.IDLE_SECONDS
    """How long an idle worker keeps its shared memory."""
    unread_requests = 3
    """How many requests' replies the parent may not have read yet."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.frameworks, self._channel = runtime, runtime.frameworks, runtime.channel
        self.gpu_fault: int = 0
        """The `GpuFault` of the latest `failure`, until `send` has gone."""
        self._page_file, self.page = progress_page.create()
        self.words = memoryview(self.page)[:JOURNAL].cast("q")
        self.epoll = select.epoll()
        self.epoll.register(self._channel, select.EPOLLIN)
        self._watched: dict[int, Callable[[], object]] = {}
        self.kept: collections.deque[list[object]] = collections.deque([[]], maxlen=self.unread_requests)
        """What the latest replies refer to. A subclass appends an empty list as it begins each request."""
        self._heartbeat = 0
        self._is_serving, self.is_forked = True, False
        self._channel.flush_patiently = self._flush
        os.register_at_fork(after_in_child=self._after_fork)
        if sys.breakpointhook is sys.__breakpointhook__:
            sys.breakpointhook = self._breakpoint

    def start(self) -> object:
        """Get ready, and return what the owner's `on_ready` should be given. An exception fails the start."""
        return None

    def handle(self, kind: int, message: Any) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Called last, even if `start` has failed."""

    def wait(self, timeout: float) -> list[tuple[int, int]]:
        return self.epoll.poll(timeout, 16)

    # The loop

    def serve(self) -> None:
        try:
            if not self._start():
                sys.exit(1)
            while self._is_serving and self._channel.has_unread:  # these came with the set-up
                self._dispatch([self._channel.receive()])
            self._loop()
        finally:
            self.exit_if_forked(sys.exc_info()[1])
            self.words[DEADLINE], self.words[CLOSING] = 0, 1
            self.close()

    def _start(self) -> bool:
        try:
            message = self.start()
            if (error := self.frameworks.spoiled_by()) is not None:
                raise error
        except BaseException as error:
            self.exit_if_forked(error)
            self.runtime.report_start_failure(error)
            return False
        self.exit_if_forked()
        self.words[FEEDS_QUEUE] = bool(feeders.running())
        self.runtime.report_ready((self._page_file, Descriptor(os.dup(self.epoll.fileno())), message))
        self._page_file.close()
        return True

    def _loop(self) -> None:
        channel, words, watched = self._channel, self.words, self._watched
        while self._is_serving and not channel.closed:
            words[DEADLINE] = self._heartbeat = self._heartbeat - 1
            holds_memory = segments.holds_any() or leases.holds_any()
            # A plain read saves a system call. But it takes the input even if another thread never gives up the GIL,
            # which would hide that from a watchdog.
            if not (watched or holds_memory or threading.active_count() > 1):
                self._dispatch(channel.read(block=True))
                continue
            events = self.wait(self.idle_seconds if holds_memory else -1)
            if not events:
                words[DEADLINE] = 0
                segments.trim(0)
                leases.trim(everything=True)
            for fd, _ in events:
                if fd in watched:
                    watched[fd]()
                elif fd == channel.fileno():
                    self._dispatch(channel.read())

    def _dispatch(self, messages: list[tuple[int, Any]] | None) -> None:
        while messages and self._is_serving:
            kind, message = messages.pop(0)
            if kind >= FIRST_OWN_KIND:
                self.handle(kind, message)
            elif kind == Kind.LOG_LEVELS:
                self.runtime.logs.apply(message)
            elif kind == Kind.FLUSH_QUEUES:
                while not feeders.are_idle():  # if a queue is full, we are killed soon enough
                    time.sleep(0.0005)
                self.words[FEEDS_QUEUE] = 0
            elif kind == Kind.STOP:
                self._is_serving = False

    # For subclasses

    def receive(self) -> Any:
        """In `start`: the next message that the owner's `on_start` has sent."""
        while (received := self._channel.receive())[0] < FIRST_OWN_KIND:
            self._dispatch([received])
        return received[1]

    def watch(self, fd: int, callback: Callable[[], object], events: int = select.EPOLLIN) -> None:
        """Have the loop wait on one more descriptor."""
        self._watched[fd] = callback
        self.epoll.register(fd, events)

    def unwatch(self, fd: int) -> None:
        del self._watched[fd]
        self.epoll.unregister(fd)

    def set_deadline(self, seconds: float | None) -> None:
        """The worker is killed unless it calls this again, or returns to the loop, in time. None is no limit."""
        self.words[DEADLINE] = 0 if seconds is None else time.monotonic_ns() + int(min(seconds, 1e9) * 1e9)

    def clear_deadline(self) -> None:
        """Count as waiting for input from now on, so that a stop before the loop is reached does not go unseen."""
        self.words[DEADLINE] = self._heartbeat = self._heartbeat - 1

    def check_health(self, culprit: str) -> None:
        if (cause := self.frameworks.spoiled_by()) is not None:
            raise hints.spoiled_context(culprit, cause) from cause

    def pack(self, result: object, name: str = "result") -> Any:
        packed = self.runtime.results.pack(result, name)
        if type(packed) is Payload and packed.keep:  # a proxy, say, must live until the parent has its own
            self.kept[-1].append(packed.keep)
        return packed

    def failure(self, error: BaseException, note: str | None = None) -> failures.Failure:
        """Pack what the user's code has raised, and set `gpu_fault`."""
        self.exit_if_forked(error)
        if self.frameworks.spoiled_by() is not None:
            self.gpu_fault = int(GpuFault.SPOILED)
        elif self.frameworks.is_out_of_memory(error):
            self.gpu_fault = int(GpuFault.OUT_OF_MEMORY)
        hints.add(error, out_of_memory=self.gpu_fault == GpuFault.OUT_OF_MEMORY, identity=_identity.this)
        if note:
            add_note(error, note)
        failure = failures.capture(error, self.runtime.results)
        if note and note not in failure.text:  # Python 3.10 prints no notes
            failure = failure._replace(text=f"{failure.text}{note}\n")
        return failure

    def send(self, kind: int, message: object = None) -> None:
        """Reply to the parent. Drop the user's exception first, so that the GPU memory that it held can be freed."""
        if self.is_forked:
            self.exit_if_forked()
        if self.gpu_fault:
            self.recover()
        self.flush_output()
        if threading.active_count() > 1 and not self.words[FEEDS_QUEUE] and feeders.running():
            self.words[FEEDS_QUEUE] = 1
        if not self._channel.send(kind, message, block=False):
            self._flush()

    def flush_output(self) -> None:
        try:
            sys.stdout.flush()  # a line that the user's code left unfinished
            sys.stderr.flush()
        except Exception:
            pass

    def recover(self) -> None:
        """Act on `gpu_fault`, and clear it."""
        if self.gpu_fault == GpuFault.SPOILED:
            self._is_serving = False
        else:
            gc.collect()  # the traceback held the task's tensors, perhaps in a cycle
            self.frameworks.release_memory()
        self.gpu_fault = 0

    def _flush(self) -> None:
        """Wait for the parent to read a reply, a print or a log. That time must not count against the task."""
        poll = select.poll()
        poll.register(self._channel, select.POLLOUT)
        deadline, began = self.words[DEADLINE], time.monotonic_ns()
        while not self._channel.flush(block=False):
            if deadline:
                self.words[DEADLINE] = self._heartbeat = self._heartbeat - 1
            poll.poll(_HEARTBEAT_MS)
        if deadline > 0:
            self.words[DEADLINE] = deadline + time.monotonic_ns() - began

    def _breakpoint(self, *args: Any, **keywords: Any) -> Any:
        if os.environ.get("PYTHONBREAKPOINT", "") not in ("", "pdb.set_trace"):
            return sys.__breakpointhook__(*args, **keywords)
        from gpupool._workers import debugger

        return debugger.set_trace(sys._getframe(1), self.words, keywords.get("header"))

    # A process that the user's code forks must not go on as a second worker

    def _after_fork(self) -> None:
        self.is_forked = True
        progress_page.unshare(self.page)
        self.words[REVOKED] = EVERY_TASK

    def exit_if_forked(self, error: BaseException | None = None) -> None:
        """End such a process as Python would, had the user's code been the whole program."""
        if not self.is_forked:
            return
        code = error.code if isinstance(error, SystemExit) else int(error is not None)
        with contextlib.suppress(Exception):
            if error is not None and not isinstance(error, SystemExit):
                traceback.print_exception(error)
            elif not isinstance(code, int | None):
                print(code, file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))
