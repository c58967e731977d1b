"""Between the workers and the scheduler: it passes events up, and carries orders out, on the driver's thread."""

from __future__ import annotations

import copy
import functools
import math
import time
from collections.abc import Hashable, Sequence
from typing import Any, cast

from gpupool._errors import Error, WorkerDiedError, WorkerStartError, copy_error, describe, warn_once
from gpupool._pool import outcomes
from gpupool._pool.calls import Broadcast, Call, Failed
from gpupool._pool.inbox import Inbox, Question, Unanswered
from gpupool._pool.open_calls import OpenCalls
from gpupool._pool.protocol import Report
from gpupool._pool.scheduler import Scheduler
from gpupool._pool.source import WorkerSource
from gpupool._pool.tasks import Batch
from gpupool._serialize.bundles import Pickled
from gpupool._shm import segments
from gpupool._spawn.child import start_error, timeout_error
from gpupool._workers.group import StartFailure


class Adapter:
    def __init__(
        self, source: WorkerSource, body: Pickled, replays: Sequence[Pickled], max_tasks: int | None, passes_exits: bool
    ) -> None:
        self._source, self._passes_exits = source, passes_exits
        self.scheduler = Scheduler(self, source.devices, max_tasks=max_tasks, batch_seconds=source.batch_seconds)
        source.open(body, replays, self)
        self.inbox = Inbox(source.wake)
        self.calls = OpenCalls(self.scheduler, self.inbox)
        self.shortest_timeout = math.inf
        """Of the tasks sent so far (see `direct_call`)."""
        self.last_result = time.monotonic()
        self._awaiting_ready: list[Question[None]] = []
        self._cause: Error | None = None
        """During an event that may fail tasks or stop the pool, the reason."""
        self._timed_out = self._all_inline = False
        self._inline_size = 0

    def answer_when_ready(self, question: Question[None]) -> None:
        if self.scheduler.all_ready:
            question()
        else:
            self._awaiting_ready.append(question)

    def close(self) -> None:
        while self._awaiting_ready:
            self._awaiting_ready.pop().fail(Unanswered())
        del self.scheduler  # which refers back to us

    # What the source reports (see `source.Events`)

    def on_ready(self, slot: int) -> None:
        self.scheduler.ready(slot)
        while self._awaiting_ready and self.scheduler.all_ready:
            self._awaiting_ready.pop()()

    def on_results(self, slot: int, report: Report) -> None:
        first, outcomes, final, seconds, gpu_fault, all_inline, inline_bytes = report
        now = self.last_result = time.monotonic()
        self._all_inline, self._inline_size = all_inline, inline_bytes // (len(outcomes) or 1)
        self.scheduler.results(slot, first, outcomes, now, final=final, seconds=seconds, gpu_fault=gpu_fault)

    def on_inspected(self, slot: int, claimed: int) -> None:
        self.scheduler.inspected(slot, claimed)

    def on_exit(self, slot: int, claimed: int, death: WorkerDiedError, timed_out: bool) -> None:
        self._cause, self._timed_out = death, timed_out
        self.scheduler.exited(slot, claimed)
        self._cause, self._timed_out = None, False
        segments.trim(0)  # it may have held some, which would never come back

    def on_lost(self, slot: int, death: WorkerDiedError) -> None:
        self._cause = death
        self.scheduler.lost(slot)
        self._cause = None

    def on_placed(self, slot: int, device: Hashable, *, found_room: bool) -> None:
        self.scheduler.placed(slot, device, found_room=found_room)

    def on_start_failure(self, failure: StartFailure) -> None:
        self.on_cannot_start(failure.index, failure.error(), is_replacement=failure.is_replacement)

    def on_cannot_start(self, slot: int, error: WorkerStartError, *, is_replacement: bool) -> None:
        if not is_replacement:
            raise error
        self._cause = error
        self.scheduler.start_failed(slot)
        self._cause = None
        self.on_worker_missing(error)
        reason = describe(error.__cause__ or error).splitlines()[0]
        warn_once(f"worker {slot}'s replacement cannot start ({reason}). The others go on, and it is tried again.")

    def on_worker_missing(self, error: WorkerStartError) -> None:
        for call in [call for call in self.calls.jobs if isinstance(call, Broadcast)]:
            self.calls.cancel(call, functools.partial(copy_error, error))
        while self._awaiting_ready:
            self._awaiting_ready.pop().fail(copy_error(error))

    # What the scheduler orders (see `tasks.Effects`)

    def launch(self, slot: int) -> None:
        self._source.launch(slot)

    def send(self, slot: int, batch: Batch) -> None:
        call = cast(Call, batch.job.call)
        items = call.before_sending(batch.start, batch.items)
        bound, definitions = call.needs
        self.inbox.watch(definitions)
        how = call.function.id, bound, int(call.style), call.journaled
        work = batch.first, items, call.all_inline, *how, batch.start, call.number, call.timeout
        self._source.send(slot, work, definitions)
        if call.timeout is not None and call.timeout < self.shortest_timeout:
            self.shortest_timeout = call.timeout

    def revoke(self, slot: int, below: int) -> None:
        self._source.revoke(slot, below)

    def inspect(self, slot: int) -> None:
        self._source.inspect(slot)

    def retire(self, slot: int) -> None:
        self._source.retire(slot)

    def kill(self, slot: int) -> None:
        self._source.kill(slot)

    def deliver(self, slot: int, job: Any, start: int, results: list[Any]) -> None:
        call, failed, size = job.call, False, 0
        if not self._all_inline:
            failed, size = outcomes.decode(results, call, start, lambda: self._source.where(slot), self._passes_exits)
        self.calls.settle(call, start, results, failed, max(size, self._inline_size * len(results)))

    def fail(self, slot: int, job: Any, index: int) -> None:
        call, error = job.call, copy.copy(self._cause)
        if self._timed_out and call.timeout is not None:
            message = (
                f"The task ran for longer than task_timeout ({call.timeout:g} s), so its worker was replaced\n"
                "Raise task_timeout, or pass retries= if it only hangs now and then."
            )
            error = timeout_error(message, call.timeout, error, **self._source.where(slot))
        elif error is None:  # it turned a broadcast away, as its forkserver had died
            error = WorkerDiedError("A worker ended before it could start the call", **self._source.where(slot))
        error.task_index = call.task_index(index)
        self.calls.settle(call, index, [Failed(error)], True, 0)

    def paused(self, slot: int) -> None:
        gpus = ",".join(self._source.where(slot)["gpus"])
        warn_once(
            f"worker {slot} (GPU {gpus or 'unknown'}) keeps running out of GPU memory while others do not, so it "
            "is resting and will get a task only now and then. Another program may have filled that GPU."
        )

    def give_up(self, slot: int) -> None:
        assert self._cause is not None
        if isinstance(self._cause, WorkerStartError):
            raise self._cause
        self._cause.args = (self._cause.args[0].replace("running a task", "starting"),)
        raise start_error(self._cause, **self._source.where(slot))
