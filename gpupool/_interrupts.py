"""Ctrl-C and signal handlers: doing what they must not cut short, and telling their exceptions from others.

A KeyboardInterrupt can land between a system call and the object that would own its descriptor, or inside
`Thread.start`, which then leaves the new thread waiting for a lock. Signal handlers run only on the main thread.
"""

from __future__ import annotations

import _thread
import functools
import queue
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def shielded(function: Callable[..., T], *arguments: Any) -> T:
    """Call it on another thread. If the wait is interrupted, the call still finishes, and its result is dropped."""
    if threading.get_ident() != threading.main_thread().ident:
        return function(*arguments)
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcomes.put((function(*arguments), None))
        except BaseException as error:
            outcomes.put((None, error))

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError as refusal:
        if refusal.__traceback__ and refusal.__traceback__.tb_next:  # it came from a signal handler
            raise
        run()  # there are no more threads to be had
    result, error = outcomes.get()
    if error is None:
        return result  # type: ignore[no-any-return]
    try:
        raise error
    finally:
        del error  # or the traceback would hold the exception in a cycle


def reraise_interrupt(error: BaseException) -> None:
    """Raise `error` if it comes from Ctrl-C or a signal handler, and so not from the work that it has cut short."""
    if threading.get_ident() != threading.main_thread().ident:
        return
    if not isinstance(error, Exception):
        raise error
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = error.__traceback__
    while frames:
        if frames.tb_frame.f_code in handlers:
            raise error
        frames = frames.tb_next


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)
