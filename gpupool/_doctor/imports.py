"""In a worker of its own: import a module, and find the line at which that starts CUDA."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import pathlib
import sys
import traceback
from types import FrameType
from typing import Any, NamedTuple

from gpupool._devices.driver import LIBRARY, cuda_started
from gpupool._errors import describe
from gpupool._serialize.modules import is_installed

_NOT_INITIALIZED = 3
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Finding(NamedTuple):
    has_driver: bool
    stack: list[str] | None
    """If the import started CUDA, the lines that led there, outermost first."""
    error: str | None


def _is_worth_tracing(frame: FrameType) -> bool:
    """Every module's top level, and the user's own functions. Tracing all of torch would take minutes."""
    code = frame.f_code
    if code.co_filename.startswith("<"):
        return False
    installed = is_installed(code.co_filename) or code.co_filename.startswith(_OUR_FOLDER)
    return code.co_name == "<module>" or not installed


class _Watch:
    """Asks the driver on the way into each traced frame and after each of its lines."""

    def __init__(self, driver: ctypes.CDLL) -> None:
        self._ask, self._count = driver.cuDeviceGetCount, ctypes.byref(ctypes.c_int())
        self.stack: list[str] | None = None

    def _check(self, frame: FrameType, line: int) -> None:
        # The first question takes a microsecond; the second is the proof that templates rely on.
        if self.stack is None and self._ask(self._count) != _NOT_INITIALIZED and cuda_started():
            sys.settrace(None)
            steps = [(frame, line), *traceback.walk_stack(frame.f_back)]
            inside = next(n for n, (step, _) in enumerate(steps) if step.f_code is examine.__code__)
            summary = traceback.StackSummary.extract(reversed(steps[:inside]))
            hidden = "<frozen", _OUR_FOLDER, os.path.dirname(importlib.__file__)
            shown = (step for step in summary if not step.filename.startswith(hidden))
            self.stack = [f"{step.filename}, line {step.lineno}: {step.line}" for step in shown]

    def enter(self, frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_back is None or not _is_worth_tracing(frame):
            return None
        self._check(frame.f_back, frame.f_back.f_lineno)
        line = frame.f_lineno

        def step(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal line
            self._check(frame, line)
            line = frame.f_lineno
            return step

        return step


def _import_path(path: pathlib.Path) -> None:
    """Import that very file, as part of its package if it has one."""
    file = path / "__init__.py" if path.is_dir() else path if path.exists() else path.with_suffix(".py")
    if not file.is_file():
        raise FileNotFoundError(f"there is no {file}. Name a Python file, a package or a module")
    parts, root = [] if file.stem == "__init__" else [file.stem], file.parent
    while root.name and (root / "__init__.py").is_file():
        parts, root = [root.name, *parts], root.parent
    sys.path.insert(0, str(root))
    if parts[0] not in sys.modules and all(part.isidentifier() for part in parts):
        importlib.import_module(".".join(parts))
        return
    spec = importlib.util.spec_from_file_location("examined", file)  # its own name is taken, or is no module's
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is not a Python file")
    module = sys.modules["examined"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _import(name: str) -> None:
    if os.sep in name or (name.endswith(".py") and os.path.isfile(name)):
        _import_path(pathlib.Path(os.path.abspath(name)))
        return
    sys.path.insert(0, os.getcwd())
    module = importlib.import_module(name)
    if hasattr(module, "__path__") and getattr(module, "__file__", None) is None:
        raise ImportError("it is a folder with no __init__.py, so nothing in it ran. Name its files instead")


def examine(name: str) -> Finding:
    sys.argv[:] = [name]
    try:
        watch = _Watch(ctypes.CDLL(LIBRARY))  # loading it does not start it
    except OSError:
        watch = None
    error = None
    try:
        sys.settrace(watch.enter if watch else None)
        _import(name)
    except BaseException as failure:  # SystemExit too
        error = describe(failure)
    finally:
        sys.settrace(None)
    stack = watch.stack if watch else None
    if stack is None and cuda_started():
        stack = []  # by an extension module as it loaded, or by a thread
    return Finding(watch is not None, stack, error)
