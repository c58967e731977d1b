"""gpupool's exceptions. Each also derives from the error that the standard library raises in its place."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import multiprocessing
import pickle
import sys
import threading
import types
import warnings
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from gpupool._late_imports import OUR_PACKAGES


class Error(multiprocessing.ProcessError):
    """Base of gpupool's errors. An attribute is None, or empty, where it does not apply."""

    __module__ = "gpupool"

    worker: int | None = None
    """The worker's index."""
    pid: int | None = None
    """The worker's process id."""
    gpus: tuple[str, ...] = ()
    """The worker's ``CUDA_VISIBLE_DEVICES`` entries."""
    task_index: int | None = None
    """The item's index in its map."""

    def __init__(self, message: str, **attributes: Any) -> None:
        self.args = (message,)
        vars(self).update(attributes)

    def __str__(self) -> str:
        facts = {"task": self.task_index, "worker": self.worker, "pid": self.pid}
        where = [f"{name} {value}" for name, value in facts.items() if value is not None]
        if self.gpus:
            where.append(f"GPU {','.join(self.gpus)}")
        headline, newline, details = str(self.args[0]).partition("\n")
        return f"{headline} [{', '.join(where)}]{newline}{details}" if where else str(self.args[0])

    __repr__ = Exception.__repr__


class WorkerDiedError(Error, BrokenProcessPool):
    """A worker ended in the middle of a task. The pool has replaced it and goes on."""

    __module__ = "gpupool"

    exitcode: int | None = None
    """As in `Process.exitcode`: negative for a signal."""
    stack: str = ""
    """The worker's Python stack, where a fatal signal left one."""


class TaskTimeoutError(Error, TimeoutError):
    """A task ran for longer than `task_timeout`."""

    __module__ = "gpupool"

    timeout: float | None = None
    """The limit, in seconds."""
    stack: str = ""
    """Where the task was, as a traceback shows it."""


class WorkerStartError(Error, BrokenProcessPool):
    """A worker could not start. `__cause__` is the reason."""

    __module__ = "gpupool"


class OutOfResources(WorkerStartError, OSError):
    """A worker could not start for lack of descriptors, processes or memory. The standard library raises OSError."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {**vars(self), "errno": self.errno}


class Unreachable(WorkerStartError, ConnectionError):
    """A cluster cannot be reached. Ray raises ConnectionError."""


class BatchTimeoutError(TaskTimeoutError, RuntimeError, multiprocessing.TimeoutError):
    """A batch came too late. torch's loader raises RuntimeError, and Gluon's multiprocessing.TimeoutError."""


class DeviceError(Error, RuntimeError, ValueError):
    """A GPU that was asked for is missing, or a task left its GPU unusable."""

    __module__ = "gpupool"


class SerializationError(Error, pickle.PicklingError):
    """Something could not be sent to another process, or loaded there."""

    __module__ = "gpupool"

    path: str | None = None
    """The way to the culprit, such as ``dataset.transform.lock``."""

    def __reduce__(self) -> tuple[Any, ...]:
        also = vars(type(self)).get("_also")
        if also is None:
            return type(self), self.args, vars(self)
        return serialization_error, (self.args[0], None, also), vars(self)


@functools.cache
def _variant(also: tuple[type, ...]) -> type[SerializationError]:
    bases = (SerializationError, *also)
    distinct = tuple(b for b in bases if not any(o is not b and issubclass(o, b) for o in bases))
    return type("SerializationError", distinct, {"__module__": "gpupool", "_also": also})


def serialization_error(
    message: str, cause: BaseException | None, also: tuple[type, ...] = (), **attributes: Any
) -> SerializationError:
    """Make a SerializationError that an ``except`` clause written for `cause` catches too."""
    kinds = (TypeError, AttributeError, ImportError, ValueError, RuntimeError)
    like = tuple(kind for kind in kinds if isinstance(cause, kind))[:1]
    error = _variant((*also, *like))(message, **attributes)
    error.__cause__ = cause
    return error


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:  # a broken __str__ must not hide the error
        return type(error).__name__


def copy_error(error: BaseException) -> BaseException:
    """Each call gets an exception of its own, or their tracebacks would pile up on one."""
    duplicate = copy.copy(error)
    duplicate.__cause__ = error.__cause__
    return duplicate


def add_note(error: BaseException, note: str) -> None:
    """Like `BaseException.add_note`, which Python 3.10 lacks, but an exception that is raised again gets it once."""
    with contextlib.suppress(AttributeError, TypeError):  # its notes are no list
        if note not in (notes := vars(error).setdefault("__notes__", [])):
            notes.append(note)


def as_death(error: BaseException, message: str) -> WorkerDiedError:
    """Raised as it is, a SystemExit would silently end the caller, and a KeyboardInterrupt look like Ctrl-C."""
    code = getattr(error, "code", 1)
    death = WorkerDiedError(message, exitcode=code if isinstance(code, int) else int(code is not None))
    death.__cause__ = error
    return death


_said: set[str] = set()
_CALLING_FOR_THE_USER = (sys.stdlib_module_names | {"torch"}) - {"__main__"}  # torch's loader is a base of ours


def current_frames() -> dict[int, types.FrameType]:
    """`sys._current_frames`, which before Python 3.12 deadlocks if a collection in it frees a `threading.local`."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def _users_line() -> tuple[str, int, dict[str, Any]]:
    """The line that called gpupool, with its globals. A thread of gpupool's own takes the main thread's line."""
    for thread in threading.get_ident(), threading.main_thread().ident or 0:
        frame = current_frames().get(thread)
        while frame is not None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if not (package in OUR_PACKAGES or package in _CALLING_FOR_THE_USER):
                return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_globals
            frame = frame.f_back
    return __file__, 0, globals()


def warn_once(message: str) -> None:
    """Warn, from any thread, without ever raising: a filter set to "error" must not stop a pool."""
    if message in _said:
        return
    _said.add(message)
    file, line, space = _users_line()
    module, registry = space.get("__name__") or "<string>", space.setdefault("__warningregistry__", {})
    try:
        warnings.warn_explicit(f"gpupool: {message}", RuntimeWarning, file, line, module, registry)
    except RuntimeWarning as warning:
        with contextlib.suppress(OSError, ValueError):
            print(warning, file=sys.stderr)
