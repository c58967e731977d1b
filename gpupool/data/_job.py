"""One batch, from the moment that it is asked for until the user has it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from gpupool._errors import BatchTimeoutError as BatchTimeoutError  # stored pickles name it here
from gpupool._interrupts import reraise_interrupt
from gpupool._serialize import failures
from gpupool._serialize.bundles import open_any
from gpupool.data._cursor import Mark
from gpupool.data._protocol import Status

Finish = Callable[[Any], Any]
Upload = Callable[[Any], Callable[[], Any]]
"""Starts copying a batch to a device, and returns a function that waits for the copy and gives the result."""


def _open(packed: Any, finish: Finish | None = None) -> tuple[Any, BaseException | None]:
    try:
        batch = open_any(packed)
    except Exception as cause:
        reraise_interrupt(cause)
        return None, failures.load_error("The batch", cause)
    try:
        return batch if finish is None else finish(batch), None
    except Exception as error:
        return None, error


class Interest:
    """An epoch holds one for as long as it wants its batches."""


class Job:
    def __init__(
        self, interest: Interest, number: int, indexes: Any, seed: tuple[object, ...] | None, worker: int | None
    ) -> None:
        self._interest = weakref.ref(interest)
        self.number, self.indexes, self.seed = number, indexes, seed
        self.worker = worker
        """Who is to load it. If that is None, the dispatcher chooses."""
        self.retries_used = 0
        self.status: Status | None = None
        self.is_urgent = False
        """Whether the user should hear of it ahead of its turn."""
        self.mark: Mark | None = None
        """Where loading it has left the worker's dataset."""
        self._outcome: Any = None
        self._copy: Callable[[], Any] | None = None

    @property
    def is_wanted(self) -> bool:
        return self._interest() is not None

    def succeed(self, packed: Any, finish: Finish | None, finisher: Executor | None) -> None:
        # Opened even if it is not wanted: only then does its segment go back to the worker.
        self._outcome = finisher.submit(_open, packed, finish) if finisher and self.is_wanted else _open(packed)
        self.status = Status.BATCH

    def fail(self, error: BaseException, *, urgent: bool = False) -> None:
        self._outcome = None, error
        self.status, self.is_urgent = Status.FAILED, urgent

    def start_upload(self, upload: Upload) -> None:
        """If this fails, for want of GPU memory say, `result` tries again."""
        if self.status == Status.BATCH and type(self._outcome) is tuple and self._outcome[1] is None:
            with contextlib.suppress(Exception):
                self._copy, self._outcome = upload(self._outcome[0]), None

    def result(self, upload: Upload | None = None) -> Any:
        """Hand over the batch or raise the error, and keep neither."""
        if copy := self._copy:
            self._copy = None
            return copy()
        batch, error = self._outcome.result() if isinstance(self._outcome, Future) else self._outcome
        self._outcome = None
        if error is None:
            return batch if upload is None else upload(batch)()
        try:
            raise error
        finally:
            del error  # a cycle through this frame would keep the workers until the next collection
