"""The options that every face takes, checked once and put in one form."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import difflib
import importlib.util
import inspect
import math
import numbers
import operator
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, TypedDict

from gpupool import _registry
from gpupool._backend import Backend
from gpupool._devices.inventory import VISIBILITY, Device
from gpupool._errors import DeviceError

_BYTES = {"": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in {"": 1024, "i": 1024, "ib": 1024, "b": 1000}.items()
}
_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}
_DEVICE_FORMS = "'auto', 'all', 'free', 'cpu', 'inherit', or GPUs such as [0, 2], '0, 2', 'cuda:1' or a UUID"


class WorkerKeywords(TypedDict, total=False):
    backend: str | Backend | type[Backend] | None
    devices: object
    workers_per_device: int | Literal["auto"]
    devices_per_worker: int
    gpu_memory: float | str | None
    threads: int | None
    preload: str | Iterable[str]
    environ: Mapping[str, object]
    seed: int | None
    serializer: str
    script_mode: str
    setup: Callable[[], object] | None


def whole_number(name: str, value: Any, least: int = 1) -> int:
    problem = f"{name}={value!r} is not accepted: it must be a whole number, at least {least}"
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise (ValueError if isinstance(value, (str, float)) else TypeError)(problem)
    if operator.index(value) < least:
        raise ValueError(problem)
    return operator.index(value)


def argument_tuple(name: str, values: Any) -> tuple[Any, ...]:
    """A call's positional arguments. The usual slip is ``(x)`` for ``(x,)``."""
    if type(values) is tuple:
        return values
    try:
        iterator = iter(values)
    except TypeError:
        kind = type(values).__name__
        raise TypeError(f"{name} must be a tuple, not {kind}. For one argument, write {name}=(value,).") from None
    return tuple(iterator)


def initargs_tuple(initargs: Any) -> tuple[Any, ...]:
    """The standard Pool allows None."""
    return () if initargs is None else argument_tuple("initargs", initargs)


def _quantity(text: str) -> tuple[float, str]:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z%]*)\s*", text.lower())
    return (float(match[1]), match[2]) if match else (math.nan, "")


def seconds(name: str, value: object) -> float | None:
    """A positive duration, given as a number, a timedelta or text such as "90s". None is no limit."""
    if value is None:
        return None
    result = math.nan
    if isinstance(value, datetime.timedelta):
        result = value.total_seconds()
    elif isinstance(value, str):
        number, unit = _quantity(value)
        result = number * _SECONDS.get(unit, _SECONDS.get(unit.removesuffix("s"), math.nan))
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        result = float(value)
    if not result > 0:
        raise ValueError(f"{name}={value!r} is not accepted: give seconds above 0, text like '5 min', or None")
    return None if result == math.inf else result


def wait_seconds(name: str, value: object) -> float | None:
    """How long to wait: as `seconds`, but it may also be zero or, once a deadline has passed, negative."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    number = _quantity(value)[0] if isinstance(value, str) else value
    return float(number) if isinstance(number, numbers.Real) and number <= 0 else seconds(name, value)


def _memory(value: object) -> float | int:
    """A float is a fraction of the GPU; an int is bytes."""
    number, unit = math.nan, ""
    if isinstance(value, str):
        number, unit = _quantity(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
    if unit == "%":
        number, unit = number / 100, ""
    if not unit and 0 < number <= 1:
        return number
    size = number * _BYTES.get("" if unit == "b" else unit, math.nan)
    if not 2**20 <= size < math.inf:  # a bare 4 is surely not four bytes
        raise ValueError(
            f"gpu_memory={value!r} is not accepted: give a fraction such as 0.25, or a size such as '4GiB'"
        )
    return int(size)


def _one_device(part: object, whole: object) -> int | str:
    if isinstance(part, Device):
        return part.uuid
    # A framework's handle is read from its text: "cuda:1", "gpu(1)", "<CUDA Device 1>".
    text = str(part).strip()
    if match := re.fullmatch(r"<?(?:(?:cuda|gpu)(?: device)?\s*[:(]?\s*)?(\d+)[)>]?", text.lower()):
        return int(match[1])
    if re.fullmatch(r"(gpu|mig)-[\w/-]+", text.lower()):
        return text
    raise ValueError(f"devices={whole!r} is not accepted: {part!r} names no GPU. Use {_DEVICE_FORMS}.")


def _devices(value: object) -> str | tuple[int | str, ...]:
    text = str(value).strip().lower()
    if text.isdecimal():
        raise ValueError(
            f"devices={value!r} could be a count or an index. "
            f"Write devices=[{text}] for GPU {text}, or devices=range({text}) for the first {text}."
        )
    word = {"cuda": "all", "gpu": "all", "cpu(0)": "cpu", "cpu:0": "cpu"}.get(text, text)
    if word in ("auto", "all", "free", "cpu", "inherit"):
        return word
    parts: list[object]
    if isinstance(value, str):
        parts = list(re.sub(r":\s+", ":", value).strip("[] ").replace(",", " ").split())
    else:
        parts = list(value) if isinstance(value, Iterable) else [value]
    if not parts:
        raise DeviceError(f"devices={value!r} names no GPU. Use devices='cpu' to run without one.")
    return tuple(_one_device(part, value) for part in parts)


def _workers_per_device(value: object) -> int | str:
    if isinstance(value, str) and not value.strip().isdecimal():
        if value.strip().lower() != "auto":
            raise ValueError(f"workers_per_device={value!r} is not accepted: it must be a whole number, or 'auto'")
        return "auto"
    return whole_number("workers_per_device", value)


def is_installed(module: str) -> bool:
    """Whether a module's top-level package is there. It imports nothing."""
    top = module.partition(".")[0]
    return sys.modules.get(top) is not None or importlib.util.find_spec(top) is not None


def _backend(value: object) -> Backend:
    backend = _registry.find(value)
    if backend.module and not is_installed(backend.module):
        raise ModuleNotFoundError(
            f"backend={value!r} needs the module {backend.module!r}. Install it, or leave backend= out.",
            name=backend.module,
        )
    backend.validate()
    return backend


def _preload(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    names: list[Any] = [getattr(part, "__name__", part) for part in (value if isinstance(value, Iterable) else [value])]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise TypeError(f"preload={value!r} is not accepted: give module names, such as ['transformers']")
    names = [name.strip() for name in names]
    for name in names:
        if name == "__main__":
            raise ValueError("preload='__main__' is not accepted: to run the script again, use script_mode='import'")
        if not is_installed(name):
            raise ModuleNotFoundError(f"preload={name!r} is not a module that can be imported", name=name)
    return tuple(dict.fromkeys(names))


def _environ(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise TypeError(f"environ={value!r} is not accepted: give a dict, such as {{'HF_HOME': '/data'}}")
    variables = {}
    for name, setting in value.items():
        valid = isinstance(name, str) and name and "=" not in name and "\0" not in f"{name}{setting}"
        if not valid or not isinstance(setting, (str, int, float, os.PathLike)):
            raise ValueError(f"environ cannot hold {name!r}: {setting!r}. Names and values must be text.")
        if name == VISIBILITY:
            raise ValueError(f"environ cannot set {VISIBILITY}. Choose GPUs with devices=, or devices='cpu'.")
        setting = os.fsdecode(setting) if isinstance(setting, os.PathLike) else setting
        variables[name] = str(int(setting) if isinstance(setting, bool) else setting)
    return variables


def _serializer(value: object) -> str:
    name = str(value).strip().lower()
    if name not in ("cloudpickle", "dill"):
        raise ValueError(f"serializer={value!r} is not accepted: use 'cloudpickle' or 'dill'")
    if not is_installed(name):
        raise ModuleNotFoundError(f"serializer={value!r} needs a package: pip install {name}", name=name)
    return name


def _script_mode(value: object) -> str:
    mode = str(value).strip().lower()
    if mode not in ("copy", "import", "bare"):
        raise ValueError(f"script_mode={value!r} is not accepted: use 'copy', 'import' or 'bare'")
    return mode


def _setup(value: Any) -> object:
    if not callable(value):
        raise TypeError(
            f"setup={value!r} is not accepted: give a function, such as setup=configure, without calling it"
        )
    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        try:
            inspect.signature(value).bind()
        except TypeError as error:
            problem = f"setup={value!r} is not accepted: it is called with no arguments ({error})"
            raise TypeError(f"{problem}. Bind them with functools.partial.") from None
    return value


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "backend": _backend,
    "devices": _devices,
    "workers_per_device": _workers_per_device,
    "devices_per_worker": lambda value: whole_number("devices_per_worker", value),
    "gpu_memory": _memory,
    "threads": lambda value: whole_number("threads", value),
    "preload": _preload,
    "environ": _environ,
    "seed": lambda value: whole_number("seed", value, least=0),
    "serializer": _serializer,
    "script_mode": _script_mode,
    "setup": _setup,
}
WORKER_OPTION_NAMES = frozenset(_PARSERS)


_MISPLACED = {
    **dict.fromkeys(_PARSERS, "Pass it when you make the pool."),
    **dict.fromkeys(("checkpoint", "progress", "return_exceptions", "fail_fast"), "It is an option of a pool's `map`."),
    **dict.fromkeys(("num_workers", "n_jobs", "max_workers"), "A pool's size is its first argument."),
    "timeout": "A pool's limit for one task is 'task_timeout'.",
    "max_tasks_per_child": "Pool calls it 'maxtasksperchild'.",
    "on_change": "Pass it to `gpupool.Checkpoint`.",
}


def unknown_option(name: str, known: Collection[str], preamble: str) -> TypeError:
    guesses = [f"Did you mean {match!r}?" for match in difflib.get_close_matches(name, known, 1)]
    advice = [_MISPLACED[name]] if name in _MISPLACED else guesses
    return TypeError(" ".join([f"Unknown option {name!r}.", *advice, f"{preamble} {', '.join(known)}."]))


@dataclasses.dataclass(frozen=True, eq=False)
class WorkerOptions:
    """None stands for an option that was not named, whose default depends on the face."""

    backend: Backend | None = None
    devices: str | tuple[int | str, ...] | None = None
    workers_per_device: int | Literal["auto"] | None = None
    devices_per_worker: int | None = None
    gpu_memory: float | int | None = None
    threads: int | None = None
    preload: tuple[str, ...] = ()
    environ: Mapping[str, str] = dataclasses.field(default_factory=dict)
    seed: int | None = None
    serializer: str = "cloudpickle"
    script_mode: str = "copy"
    setup: Callable[[], object] | None = None
    has_initializer: bool = False
    """Set by the face. An initializer may give a module the state that gpupool would otherwise warn about."""

    def updated(self, keywords: Mapping[str, Any]) -> WorkerOptions:
        """Check the user's keywords, and return these options with them laid on top."""
        for name in keywords.keys() - _PARSERS.keys():
            raise unknown_option(name, _PARSERS, "The worker options are")
        changes = {name: _PARSERS[name](value) for name, value in keywords.items() if value is not None}
        return dataclasses.replace(self, **changes) if changes else self

    def __post_init__(self) -> None:
        if self.devices == "inherit" and (self.devices_per_worker or 1) > 1:
            raise ValueError("devices_per_worker has no meaning with devices='inherit'. Use devices='all'.")
        if self.gpu_memory is not None and self.backend and not self.backend.can_limit_memory:
            raise ValueError(f"The {self.backend.name} backend cannot cap GPU memory. Leave gpu_memory= out.")


def options_from(context: object, keywords: Mapping[str, Any]) -> WorkerOptions:
    """A gpupool context's options with the keywords on top. Any other kind of context has none."""
    return (getattr(context, "_worker_options", None) or WorkerOptions()).updated(keywords)


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    timeout: float | None = None
    retries: int = 0

    @classmethod
    def parse(cls, task_timeout: object, retries: object) -> TaskOptions:
        return cls(seconds("task_timeout", task_timeout), whole_number("retries", retries, least=0))
