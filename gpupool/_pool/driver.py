"""The pool's one thread: it takes requests from the user's threads, waits for the workers, and runs the scheduler.

    user's threads --> inbox --> open calls --> scheduler --> adapter --> source --> workers
    user's threads <-- calls <-- open calls <-- adapter <-- scheduler <-- source <-- workers

Once `start` has returned, only this thread touches the scheduler and its jobs, and only this thread or the holder of
a lent worker (see `direct_call`) touches the source. Other threads use the methods marked for them, which take no
lock, so a KeyboardInterrupt leaves nothing half changed. However the thread ends, it first kills the workers and
ends every call.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gpupool._errors import Error, WorkerStartError, copy_error, describe
from gpupool._pool import direct_call
from gpupool._pool.adapter import Adapter
from gpupool._pool.callbacks import Callbacks
from gpupool._pool.calls import Call
from gpupool._pool.direct_call import HandBack
from gpupool._pool.inbox import Question, Unanswered
from gpupool._pool.lender import Lender
from gpupool._pool.source import WorkerSource
from gpupool._serialize.bundles import Pickled
from gpupool._shm import leases, segments
from gpupool._threads import BackgroundThread

T = TypeVar("T")


class Driver:
    def __init__(self, source: WorkerSource, body: Pickled, *, max_tasks: int | None, passes_exits: bool) -> None:
        self.source, self.callbacks = source, Callbacks()
        self.replays: list[Pickled] = []
        self.adapter = adapter = Adapter(source, body, self.replays, max_tasks, passes_exits)
        self.inbox, self.calls, self.lender = adapter.inbox, adapter.calls, Lender(source, adapter)
        self.ended = False
        self.failure: BaseException | None = None
        """Why the pool stopped, if nobody asked it to."""
        self.holds_back = False
        """Whether tasks are waiting for a reader, who must then wake us."""
        self._should_lend = self._closing = self._stopping = False
        self._now = time.monotonic()
        self.thread = BackgroundThread(self._run, "driver")

    def start(self) -> None:
        """Launch the first workers from the user's thread, so that they get its environment as of now."""
        self.adapter.scheduler.advance(self._now)
        self.thread.start()

    # For any thread

    def post(self, request: Callable[[], object]) -> None:
        """Have the driver call a function."""
        self.inbox.put(request)
        if self.ended:
            self._reject_inbox()

    def post_items(self, call: Call, part: Any, *, urgent: bool = False) -> None:
        """Have the driver take more of a call (see `Call.take`)."""
        self.inbox.put_items((call, part), urgent)
        if self.ended:
            self._reject_inbox()

    def ask(self, function: Callable[[], T]) -> T:
        """Have the driver call a function, and return its result. Raises `Unanswered` if the driver has ended."""
        question = Question(function)
        if self.is_current_thread and not self.ended:  # in a log handler, say
            question()
        else:
            self.post(question)
        question.wait()
        return question.answer()

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self.thread

    def interrupt(self, call: Call) -> None:
        """Cancel a call whose caller has stopped waiting for it."""
        self.post(lambda: self.calls.cancel(call, lambda: Error("This call was interrupted")))

    def close(self) -> None:
        self.post(self._close)

    def stop(self) -> None:
        self.post(self._stop)

    def reason(self) -> BaseException:
        """A new exception that says why the pool has ended."""
        if self.failure is None:
            return Error("The pool was terminated before this call had finished. Read results before leaving `with`.")
        return copy_error(self.failure)

    def _reject_inbox(self) -> None:
        with contextlib.suppress(IndexError):  # another thread may be emptying it too
            while True:
                if isinstance(request := self.inbox.requests.popleft(), tuple):
                    request[0].reject(request[1], self.reason)
                elif isinstance(request, Question):
                    request.fail(Unanswered())
                del request
        segments.trim(0)  # nobody else is left to give back those that the requests took

    # The loop

    def _run(self) -> None:
        try:
            while (timeout := self._step()) != math.inf:
                self.source.wait(timeout)
                self._now = time.monotonic()
        except WorkerStartError as error:
            self.failure = error
        except BaseException as error:
            self.failure = Error(f"The pool stopped on an unexpected error ({describe(error)})")
            self.failure.__cause__ = error
        finally:
            self._shut_down()

    def _step(self) -> float | None:
        """Take in the requests and let the scheduler act. Return how long to wait, or infinity to end."""
        scheduler, inbox, lender, jobs = self.adapter.scheduler, self.inbox, self.lender, self.calls.jobs
        if lender.lent:
            lender.check(lender.lent, self._now, is_needed=bool(inbox.requests or jobs or self._closing))
        if inbox.requests:
            inbox.serve(self._take)
        if self._stopping:
            return math.inf
        if inbox.dropped:
            inbox.pass_on_dropped(self.source.forget)
        if self._closing and not (jobs or lender.lent or inbox.requests):
            scheduler.drain()
        due = scheduler.advance(self._now)
        if scheduler.finished:
            return math.inf
        if self._should_lend and not (jobs or self._closing):
            self._should_lend = False
            lender.lend(self._now)
        if lender.lent:
            due = min(due or math.inf, self._now + direct_call.SECONDS)
        if scheduler.has_parked != self.holds_back:
            self.holds_back = scheduler.has_parked
            due = self._now  # look once more, in case the reader moved on just before it could know
        if scheduler.has_idle_worker or lender.lent:  # otherwise a result will wake us soon enough
            inbox.ask_for_items()
        if inbox.requests or inbox.dropped:
            return 0
        if due is None and (segments.holds_any() or leases.holds_any()):
            segments.trim()
            was_quiet = self._now - self.adapter.last_result >= segments.IDLE_SECONDS
            leases.trim(everything=was_quiet and not segments.holds_any() and not jobs)
            return segments.IDLE_SECONDS
        return None if due is None else max(0.0, due - self._now)

    def _shut_down(self) -> None:
        try:
            self.lender.wait_for_caller()
            self.source.close()
        finally:
            self.calls.close(self.reason)
            self.adapter.close()
            self.ended, self.lender.lent = True, None
            self._reject_inbox()
            self.replays.clear()
            self.inbox.close()
            self.callbacks.stop()
            leases.trim(everything=True)

    # Requests

    def _close(self) -> None:
        self._closing = True
        self.calls.unbound_streams()  # their results may not be read until the pool has been joined

    def _stop(self) -> None:
        self._stopping = True

    def _take(self, call: Call, parts: list[Any]) -> None:
        self._should_lend |= call.is_awaited
        if type(parts[0]) is HandBack:
            self.lender.take_back(parts[0].lent, call, parts[0][:2], self._now)
        else:
            self.calls.take(call, parts)
