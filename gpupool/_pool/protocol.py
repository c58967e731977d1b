"""What the driver and a worker say to each other about tasks.

An *item* is a task's input, and an *outcome* its result. The type says which form it is in:

- bytes or a Payload: a pickle
- an outcome that is a Bundle or a Failure: just that
- an item that is `SKIP`: a cancelled future's, with nothing to run. Its outcome is None.
- a tuple that begins with bytes: a flat object (see `flat`)
- anything else: the value itself (see `inline`)
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from gpupool._ipc.channel import FIRST_OWN_KIND
from gpupool._serialize.bundles import Bundle
from gpupool._serialize.failures import Failure
from gpupool._serialize.payload import Payload

# The kinds of message. A worker gets REPLAYS first: the broadcasts that it must repeat as it starts.
# WORK is a `Work` and the definitions for it that the worker lacks.
REPLAYS, FORGET, WORK, RESULTS = range(FIRST_OWN_KIND, FIRST_OWN_KIND + 4)

SKIP = ...
PACKED = frozenset({bytes, Payload, Bundle, Failure})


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

    first: int
    """The first task's number. Each worker's tasks are numbered from 1, in the order in which they are sent."""
    items: list[Any]
    all_inline: bool
    function: int
    """The id of its definition."""
    definitions: tuple[int, ...]
    """The ids of the definitions to bind."""
    style: int
    journaled: bool
    start: int
    """The first task's index in its call."""
    call_number: int
    timeout: float | None


class Report(NamedTuple):
    """Outcomes, from the task numbered `first` on. It, too, crosses as a plain tuple."""

    first: int
    outcomes: list[Any]
    final: bool
    """Whether the worker starts no more of this batch."""
    seconds: float
    gpu_fault: int
    all_inline: bool
    inline_bytes: int
    """About how much the journaled outcomes weigh, since an integer of any size is inline."""
