"""The options of one call, checked once and put in one form."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from gpupool._options import TaskOptions, seconds, unknown_option, whole_number
from gpupool._pool.checkpoint import Checkpoint

if TYPE_CHECKING:
    import os
    from datetime import timedelta


class MapKeywords(TypedDict, total=False):
    checkpoint: str | os.PathLike[str] | Checkpoint | None
    fail_fast: bool
    task_timeout: float | str | timedelta | None
    retries: int | None


def task_options(pools: TaskOptions, task_timeout: object, retries: object) -> TaskOptions:
    """A call's own limits, where it has any, and otherwise the pool's."""
    if task_timeout is None and retries is None:
        return pools
    return TaskOptions(
        pools.timeout if task_timeout is None else seconds("task_timeout", task_timeout),
        pools.retries if retries is None else whole_number("retries", retries, least=0),
    )


@dataclasses.dataclass(slots=True)
class MapOptions:
    tasks: TaskOptions
    start: Mapping[str, object]
    """The initializer and its arguments, by name, for a checkpoint's fingerprint."""
    star: bool
    chunksize: int | None
    progress: bool | str
    return_exceptions: bool
    fail_fast: bool
    checkpoint: Checkpoint | None

    @classmethod
    def parse(
        cls,
        pools: TaskOptions,
        start: Mapping[str, object],
        star: bool,
        chunksize: int | None,
        progress: bool | str,
        return_exceptions: bool,
        keywords: Mapping[str, Any],
    ) -> MapOptions:
        for name in keywords.keys() - MapKeywords.__optional_keys__:
            known = "progress", "return_exceptions", *MapKeywords.__annotations__
            raise unknown_option(name, known, "Every map takes")
        if not isinstance(progress, (bool, str, int, type(None))):
            raise TypeError(f"progress={progress!r} is not accepted: give True, or a label for the bar")
        fail_fast, checkpoint = bool(keywords.get("fail_fast")), keywords.get("checkpoint")
        if fail_fast and return_exceptions:
            raise ValueError("fail_fast raises the first error, and return_exceptions returns them all: choose one")
        return cls(
            task_options(pools, keywords.get("task_timeout"), keywords.get("retries")),
            start,
            star,
            None if chunksize is None else whole_number("chunksize", chunksize),
            progress,
            bool(return_exceptions),
            fail_fast,
            checkpoint if checkpoint is None or isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint),
        )
