"""The threads that write what `Queue.put` was given. multiprocessing cannot wait for one without closing its queue."""

from __future__ import annotations

import threading
from typing import Any


def running() -> list[tuple[Any, ...]]:
    """Each one's arguments, which begin with its buffer and the condition on which it waits for more."""
    threads = threading.enumerate()
    return [args for thread in threads if thread.name == "QueueFeederThread" and (args := vars(thread).get("_args"))]


def are_idle() -> bool:
    return all(not buffer and condition._waiters for buffer, condition, *_ in running())
