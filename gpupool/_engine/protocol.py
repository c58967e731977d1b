"""What the driver and a worker say to each other about tasks.

An *item* is a task's input, and an *outcome* its result. The commonest values cross as they are, because a
pickle for each would cost more than the task. The type says which form it is:

- a scalar or a short string: itself
- an item that is a tuple: a tuple of those
- bytes or a Payload: a pickle
- an outcome that is a Bundle or a Failure: just that
- an item that is ``...``: nothing to run, and its outcome is None
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

SCALARS = frozenset({int, float, bool, type(None)})
DIRECT = SCALARS | {str}
SHORT_TEXT = 1024
SKIP = ...


class Style(enum.IntEnum):
    """How the function is called."""

    ONE = 0
    """function(item)"""
    STAR = 1
    """function(*item)"""
    APPLY = 2
    """function(*item) for a tuple; otherwise the item is [args, kwds, the call's number]."""
    WHOLE = 3
    """The "function" is (function, args, kwds), stored once for all the workers."""


class Work(NamedTuple):
    """A batch. It crosses as a plain tuple, which is quicker."""

    ticket: int
    items: list[Any]
    all_direct: bool
    function: int
    """The id of its unit."""
    units: tuple[int, ...]
    """The ids of the units to bind."""
    style: int
    journaled: bool
    start: int
    call_number: int


class Report(NamedTuple):
    """Outcomes, from `ticket` on. It, too, crosses as a plain tuple."""

    ticket: int
    outcomes: list[Any]
    final: bool
    seconds: float
    trouble: int
    direct: bool
    """True only if every outcome is a scalar."""


def is_direct(values: tuple[Any, ...]) -> bool:
    """Whether a tuple of arguments can cross without a pickle of its own."""
    for value in values:
        if type(value) not in SCALARS and not (type(value) is str and len(value) < SHORT_TEXT):
            return False
    return len(values) < 64
