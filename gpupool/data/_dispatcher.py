"""A loader's side of its workers: giving them jobs, and deciding what a lost worker costs.

There is no I/O thread. The thread that wants a batch holds the lock and drives the `WorkerGroup`, and workers run
ahead meanwhile on the jobs that they were sent. The optional finisher thread touches only batches, never a worker.
A job that is not settled is always in one index's `jobs`, and that index has a worker or is about to.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import multiprocessing.util
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpupool._errors import warn_once
from gpupool._options import WorkerOptions
from gpupool._serialize import failures
from gpupool._serialize.bundles import Pickled
from gpupool._serialize.exporter import Exporter
from gpupool._shm import page_lock
from gpupool._spawn import logs
from gpupool._spawn.launcher import Launcher
from gpupool._workers.group import StartFailure, State, Worker, WorkerGroup
from gpupool._workers.handler import GpuFault
from gpupool.data import _import_report, _imports, _worker
from gpupool.data._job import BatchTimeoutError, Finish, Job
from gpupool.data._protocol import BEGIN, INITIALIZING, LOAD, RESTARTS, Beginning, Status, brief, pack_indexes

_EXIT_SECONDS = 5.0  # for exit handlers
_BUSY_SECONDS = 1.0  # to finish a batch that nobody wants, since a kill could cut a cache file short


def _shut_down(group: WorkerGroup, slots: list[_Slot], finisher: ThreadPoolExecutor | None) -> None:
    try:
        if finisher:
            with contextlib.suppress(RuntimeError):  # a collection may run this on the finisher's own thread
                finisher.shutdown(cancel_futures=True)
    finally:
        for slot in slots:
            slot.jobs.clear()
        for worker in group.workers.values():
            if worker.state is State.STARTING:
                group.kill(worker.index)
        group.stop(_EXIT_SECONDS, _BUSY_SECONDS)


@dataclasses.dataclass
class _Slot:
    """A worker's index, which outlasts any one process."""

    jobs: collections.deque[Job] = dataclasses.field(default_factory=collections.deque)
    """Those that are not answered yet. The first is the one being loaded."""
    restarts: int = 0
    is_initializing: bool = False
    """Whether the worker, if it is still starting, has got as far as the user's initializer."""
    in_mid_stream: bool = False
    stream_is_lost: bool = False
    stream_error: BaseException | None = None
    """Why the stream was lost, until the user has been told."""


class Dispatcher:
    """The workers stop when it is closed or dropped. `finish` is applied to each batch on a thread of its own."""

    def __init__(
        self, source: _worker.Source, count: int, options: WorkerOptions, retries: int, finish: Finish | None = None
    ) -> None:
        self.count, self.is_stream = count, source.is_stream
        self._retries, self._finish = retries, finish
        # The loaders apply seed= themselves, for each batch or through torch's base seed.
        unseeded = dataclasses.replace(options, seed=None)
        hooks = source.hooks()
        watched = [*hooks, _import_report.watcher()]
        self._launcher = Launcher(
            unseeded, count, default_devices="inherit", default_threads=1, hooks=watched, modules_as_imported=True
        )
        self._imports, self._lasts = _imports.Imports(self._launcher, source.dataset, hooks), source.lasts
        body = Pickled((_worker.main, (source,)), source.names(), options.serializer, renews_locks=True)
        self._group = WorkerGroup(self._launcher, body, weakref.proxy(self))
        self._exporter = Exporter(options.serializer)
        self._slots = [_Slot() for _ in range(count)]
        self._beginnings: Sequence[Beginning] = ()
        self._last_chosen = -1
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._finisher = ThreadPoolExecutor(1, "gpupool-pin") if finish else None
        held = self._group, self._slots, self._finisher
        self.close = multiprocessing.util.Finalize(self, _shut_down, held, exitpriority=15)

    @property
    def is_usable(self) -> bool:
        return self.close.still_active() and self._pid == os.getpid()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """If this is cut short, by Ctrl-C say, a message may be lost, and a later wait would never end."""
        if not self.is_usable:
            raise RuntimeError("This iterator's workers have stopped, or belong to another process. Start a new epoch.")
        with self._lock:
            try:
                yield
            except BaseException:
                self.close()
                raise

    def begin_epoch(self, beginnings: Sequence[Beginning]) -> None:
        """Start any workers that are missing, and have each `Source` begin an epoch."""
        with self._changing():
            self._group.wait(0)
            self._beginnings = beginnings
            for index, slot in enumerate(self._slots):
                slot.in_mid_stream, slot.stream_is_lost, slot.stream_error = False, False, None
                self._group.send(index, BEGIN, beginnings[index])
                self._group.start(index)
            self._group.wait_started()

    def submit(self, job: Job) -> None:
        with self._changing():
            self._launcher.levels.refresh()
            if job.worker is None:
                order = ((self._last_chosen + step) % self.count for step in range(1, self.count + 1))
                job.worker = self._last_chosen = min(order, key=lambda index: len(self._slots[index].jobs))
            self._assign(job, job.worker)

    def _assign(self, job: Job, index: int) -> None:
        slot = self._slots[index]
        if not slot.stream_is_lost:
            slot.jobs.append(job)
            self._send(job, index)
            self._group.start(index)
        elif slot.stream_error is None:
            job.status = Status.EXHAUSTED
        else:
            job.fail(slot.stream_error, urgent=True)
            slot.stream_error = None

    def _send(self, job: Job, index: int) -> None:
        gpus = self._launcher.visible_uuids(self._launcher.gpus_of(index))
        self._group.send(index, LOAD, (pack_indexes(job.indexes, self._exporter, gpus), job.seed))

    def wait(self, pick: Callable[[], Job | None], oldest: Job, timeout: float | None) -> Job:
        """Read until `pick` finds a settled job. `timeout` does not count the start of `oldest`'s worker."""
        waiting_since, pause = time.monotonic(), 0.0
        timed: object = None
        while True:
            with self._lock:
                events = self._group.poll(pause) if self.is_usable else []  # an interrupt here does no harm
                with self._changing():
                    self._group.dispatch(events)
                    if (job := pick()) is not None:
                        return job
                    assert oldest.worker is not None
                    worker, slot = self._group.workers[oldest.worker], self._slots[oldest.worker]
                    stuck = slot.jobs[0]
                    is_timed = worker.state is State.READY or (worker.state is State.STARTING and slot.is_initializing)
                    if timed != (timed := (worker, is_timed, stuck)):
                        waiting_since = time.monotonic()
                    pause = waiting_since + timeout - time.monotonic() if timeout and is_timed else math.inf
                    if pause > 0:
                        continue
                    logs.debug("%s has timed out", worker.child)
                    if not stuck.is_wanted or stuck.retries_used < self._retries:
                        stuck.retries_used += 1
                        self._group.kill(worker.index, unheard=True)
                        continue
            # The batch stays due, as in the stock loaders, so the caller may wait for it again.
            raise BatchTimeoutError(
                f"DataLoader timed out after {timeout} seconds, while {self._doing(stuck)}\n"
                "Raise timeout= if the dataset is just slow. With retries=, a stuck worker is replaced.",
                timeout=timeout,
                indexes=None if self.is_stream else stuck.indexes,
                **worker.child.where(),
            )

    def _doing(self, job: Job) -> str:
        return "reading an iterable dataset" if self.is_stream else f"loading the samples {brief(job.indexes)}"

    # What the group reports (see `group.Owner`)

    def on_start(self, worker: Worker) -> None:
        slot = self._slots[worker.index]
        slot.is_initializing = False
        self._group.send(worker.index, RESTARTS, slot.restarts)
        self._group.send(worker.index, BEGIN, self._beginnings[worker.index])
        for job in slot.jobs:
            self._send(job, worker.index)

    def on_ready(self, worker: Worker, message: _import_report.Report | None) -> None:
        self._imports.learn(message, is_needed_soon=not self._lasts)

    def on_start_failure(self, failure: StartFailure) -> None:
        raise failure.error()

    def on_message(self, worker: Worker, kind: int, message: tuple[int, int, Any, Any]) -> None:
        slot = self._slots[worker.index]
        if kind == INITIALIZING:
            slot.is_initializing = True
            return
        status, gpu_fault, answer, mark = message
        job = slot.jobs.popleft()
        job.mark = mark
        slot.in_mid_stream = self.is_stream and job.is_wanted and status != Status.EXHAUSTED
        if status == Status.BATCH:
            job.succeed(answer, self._finish, self._finisher)
        elif status == Status.EXHAUSTED:
            job.status = Status.EXHAUSTED
        elif gpu_fault == GpuFault.OUT_OF_MEMORY and job.is_wanted and job.retries_used < self._retries:
            job.retries_used += 1
            self._assign(job, worker.index)
        else:
            job.fail(failures.annotate(failures.restore(answer), indexes=None if self.is_stream else job.indexes))
            if gpu_fault == GpuFault.SPOILED:
                slot.stream_is_lost = slot.in_mid_stream
                self._group.kill(worker.index)

    def on_exit(self, worker: Worker) -> None:
        """Pass its jobs to a new worker, which starts only when there is a job for it."""
        slot = self._slots[worker.index]
        page_lock.unlock_idle()  # a worker that was killed could not say that its segments are finished with
        if not worker.was_dismissed:
            self._charge_death(worker, slot)
        jobs = [job for job in slot.jobs if job.is_wanted and job.status is None]
        slot.jobs.clear()
        slot.restarts, slot.in_mid_stream = slot.restarts + 1, False
        for job in jobs:
            self._assign(job, worker.index)

    def _charge_death(self, worker: Worker, slot: _Slot) -> None:
        job = slot.jobs[0] if slot.jobs and slot.jobs[0].is_wanted else None
        if self.is_stream and (job or slot.in_mid_stream):
            death = worker.child.death("reading an iterable dataset")
            slot.stream_is_lost, slot.stream_error = True, failures.annotate(death, indexes=None)
        elif job is None or job.retries_used < self._retries:
            death = worker.child.death(self._doing(job) if job else "it had no batch to load")
            warn_once(f"{str(death).splitlines()[0]}. It has been replaced, and no batch is lost.")
            if job:
                job.retries_used += 1
        else:
            job.fail(failures.annotate(worker.child.death(self._doing(job)), indexes=job.indexes), urgent=True)
