"""What a loader's worker does with its messages, and the `Source` through which each framework gives it batches."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing.context
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from gpupool import _identity
from gpupool._backend import Transfer
from gpupool._serialize import failures
from gpupool._spawn.frameworks import Frameworks
from gpupool._spawn.runtime import Runtime
from gpupool._workers.handler import Handler
from gpupool._workers.progress_page import REVOKED
from gpupool.data import _import_report
from gpupool.data._cursor import Mark
from gpupool.data._dataset_state import DatasetState, pass_epoch
from gpupool.data._protocol import BEGIN, INITIALIZING, LOADED, Beginning, Status, brief, unpack_indexes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NO_SAMPLE: Any = object()


class Exhausted(Exception):
    """An iterable dataset has no more for this worker."""


class Source:
    """The dataset and all that turns it into batches. It is pickled once, and runs in each worker."""

    is_stream = False
    """Whether a batch depends on those that its worker loaded before, so that no other can load it."""
    lasts = True
    """Whether its workers serve more than one epoch."""

    def __init__(self, dataset: Any, passed_epoch: int | None) -> None:
        self.dataset, self._passed_epoch = dataset, passed_epoch
        self.state: DatasetState | None = None
        self.exit_if_forked: Callable[[], object] = int
        """Set in the worker. A process that one sample forks must not go on to load the others."""

    def names(self) -> dict[str, object]:
        """The user's objects, by the names that an error should call them."""
        return {"dataset": self.dataset}

    def hooks(self) -> list[Callable[[], object]]:
        """In the parent: what each worker must call before it imports any of the user's code."""
        return []

    def start(self, frameworks: Frameworks, restarts: int) -> None:
        """Called once. `restarts` counts the workers that have had this index before."""

    def begin_epoch(self, beginning: Beginning, batch: Callable[[Any], Iterator[Any]] | None = None) -> None:
        """Called after `start`, and for each `Dispatcher.begin_epoch`. A subclass for streams supplies `batch`."""
        self.state = None
        if beginning.passed_epoch not in (None, self._passed_epoch):
            self._passed_epoch = beginning.passed_epoch
            pass_epoch(self.dataset, self._passed_epoch)
        self.state = DatasetState(self.dataset, beginning.mark, batch, is_alone=True)

    def load(self, indexes: Any) -> object:
        raise NotImplementedError

    def sample(self, index: Any) -> Any:
        try:
            return self.dataset[index]
        except BaseException as error:
            failures.annotate(error, sample_index=index)
            raise

    def samples(self, indexes: Iterable[Any]) -> list[Any]:
        dataset, samples, index = self.dataset, [], _NO_SAMPLE
        try:
            for index in indexes:
                samples.append(dataset[index])
                self.exit_if_forked()
        except BaseException as error:
            if index is not _NO_SAMPLE:
                failures.annotate(error, sample_index=index)
            raise
        return samples


def current_transfer() -> Transfer:
    """In a `__reduce__` that packing a batch has called: the way to write straight into its segment."""
    return cast(Transfer, multiprocessing.context.get_spawning_popen())


def _keep_freed_memory() -> None:
    """glibc gives a batch's samples back to the kernel, and then takes a fault on each page of the next."""
    if not any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_", "GLIBC_TUNABLES")) for name in os.environ):
        with contextlib.suppress(AttributeError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def main(runtime: Runtime, source: Source) -> None:
    _keep_freed_memory()
    _BatchLoader(runtime, source).serve()


class _BatchLoader(Handler):
    idle_seconds = 60.0  # long enough to keep the buffers through a slow step, or a validation pass
    unread_requests = 64

    def __init__(self, runtime: Runtime, source: Source) -> None:
        super().__init__(runtime)
        self._source, source.exit_if_forked = source, self.exit_if_forked
        self._started = False
        self._broken: BaseException | None = None
        """What went wrong in setting up. It is the answer to each LOAD or, for a stream, to an epoch's first."""
        self._has_complained = False
        self._sent_origin: object = None

    def start(self) -> _import_report.Report | None:
        report = _import_report.report() if _identity.this.index == 0 else None
        # A failure here has the group start another worker. A first worker's is left for `_begin`, since it must
        # come out of the loader as it does from the stock one.
        if restarts := self.receive():
            self.send(INITIALIZING)
            self._source.start(self.frameworks, restarts)
            self._started = True
        return report

    def handle(self, kind: int, message: Any) -> None:
        if self.words[REVOKED]:  # a STOP is on its way, behind batches that nobody wants now
            return
        if kind == BEGIN:
            self._begin(message)
            return
        self.kept.append([])
        status, answer = self._load(*message)
        self.send(LOADED, (int(status), self.gpu_fault, answer, self._mark()))

    def _mark(self) -> Mark | None:
        mark = self._source.state.mark() if self._source.state else None
        if mark is None or mark.origin is not self._sent_origin:
            self._sent_origin = mark and mark.origin
            return mark
        return mark._replace(origin=None)

    def _begin(self, beginning: Beginning) -> None:
        self._has_complained = False
        if self._started or self._broken is None:
            try:
                if not self._started:
                    self._source.start(self.frameworks, 0)
                    self._started = True
                self._broken = None
                self._source.begin_epoch(beginning)
            except BaseException as error:
                self.exit_if_forked(error)
                self._broken = error

    def _load(self, packed_indexes: Any, seed: tuple[object, ...] | None) -> tuple[Status, Any]:
        if self._broken is not None:
            if self._has_complained and self._source.is_stream:  # or the epoch would have no end
                return Status.EXHAUSTED, None
            self._has_complained = True
            return self._fail(self._broken, "starting")
        indexes = None
        try:
            indexes = unpack_indexes(packed_indexes)
            if seed is not None:
                self.frameworks.seed(*seed)
            batch = self._source.load(indexes)
            self.check_health("The dataset")
            return Status.BATCH, self.pack(batch, "batch")
        except Exhausted:
            return Status.EXHAUSTED, None
        except BaseException as error:
            if self._source.is_stream:
                return self._fail(error, "reading the iterable dataset")
            if "sample_index" in vars(error):
                return self._fail(error, f"loading sample {brief(vars(error)['sample_index'])}")
            return self._fail(error, f"making the batch of samples {brief(indexes)}")

    def _fail(self, error: BaseException, doing: str) -> tuple[Status, failures.Failure]:
        if isinstance(error, StopIteration):  # raised from the loader, it would end the epoch without a word
            cause, error = error, RuntimeError("The dataset raised StopIteration")
            error.__cause__ = cause
            failures.annotate(error, **vars(cause))
        note = f"gpupool: raised in loader worker {_identity.this.index} while {doing}."
        return Status.FAILED, self.failure(error, note)
