"""Turning what a worker sent into the results and exceptions that the user sees."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from gpupool._errors import Error, as_death, describe
from gpupool._interrupts import reraise_interrupt
from gpupool._pool.calls import Call, Failed
from gpupool._pool.inline import ATOMS
from gpupool._pool.protocol import PACKED
from gpupool._serialize import failures
from gpupool._serialize.bundles import Bundle, open_any
from gpupool._serialize.payload import weight


def decode(
    outcomes: list[Any], call: Call, start: int, where: Callable[[], dict[str, Any]], passes_exits: bool
) -> tuple[bool, int]:
    """Replace each outcome with its result or a `Failed`. Return whether any failed, and their bytes."""
    failed, size = False, 0
    builder, build = None, int
    for position, outcome in enumerate(outcomes):
        kind = type(outcome)
        if not ((outcome and type(outcome[0]) is bytes) if kind is tuple else kind in PACKED):
            continue
        if kind is failures.Failure:
            error = failures.restore(outcome)
        else:
            try:
                if kind is tuple:
                    if outcome[0] != builder:
                        build, builder = pickle.loads(outcome[0]), outcome[0]
                    outcomes[position] = build(outcome[1])
                elif kind is bytes:
                    size += len(outcome)
                    outcomes[position] = pickle.loads(outcome)
                else:
                    size += weight(outcome.packed if kind is Bundle else outcome)
                    outcomes[position] = open_any(outcome)
                continue
            except BaseException as cause:
                reraise_interrupt(cause)
                error = failures.load_error("The task's result", cause)
        if not isinstance(error, Exception) and not passes_exits:
            advice = "Return, or raise an Exception, instead."
            error = as_death(error, f"The task tried to end its worker ({describe(error)})\n{advice}")
        if isinstance(error, Error) and error.pid is None:
            failures.annotate(error, **where())
        if (index := call.task_index(start + position)) is not None:
            failures.annotate(error, task_index=index)
        outcomes[position], failed = Failed(error), True
    return failed, size


def result_of(outcome: list[Any], call: Call, where: Callable[[], dict[str, Any]]) -> Any:
    """The result of a `Pool.apply`, or its error raised."""
    if type(outcome[0]) not in ATOMS and decode(outcome, call, 0, where, passes_exits=False)[0]:
        raise outcome.pop().error
    return outcome[0]
