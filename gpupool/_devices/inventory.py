"""Which GPUs a process can see, in CUDA's numbering, found without starting CUDA in it.

There are three lists, which are nearly always the same:

- `allowed`: what CUDA_VISIBLE_DEVICES selects now, and so what can be given to workers.
- `visible`: what CUDA shows this process. The driver reads the variable once, and shows one MIG instance.
- `listed`: what the user is shown and chooses from, which is `visible` with every MIG instance.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gpupool._compat import interpreter
from gpupool._devices import driver
from gpupool._errors import DeviceError, warn_once

VISIBILITY = "CUDA_VISIBLE_DEVICES"
_NUMBERING = "LD_LIBRARY_PATH", "CUDA_DEVICE_ORDER", "CUDA_MPS_PIPE_DIRECTORY"
_PROBE_SECONDS = 60

Record = dict[str, Any]
"""One GPU, as `probe.py` describes it."""

inventories: dict[tuple[str | None, ...], list[Record]] = {}
"""What the probe found, by the variables that sway it. Workers are handed their parent's."""

_found_early: dict[tuple[str | None, ...], list[Record] | None] = {}
"""The same, before anyone has asked for it. None while the probe runs."""

hidden: set[str] = set()
"""UUIDs that some related process cannot see, so that a queue cannot rely on CUDA IPC for them."""

_selections: dict[object, tuple[object, list[Device]]] = {}
"""What each setting, or the started driver, selects from an inventory, since every GPU array that crosses asks."""


@dataclasses.dataclass(frozen=True)
class Device:
    """A visible GPU, as `devices` lists it. ``devices=`` accepts it.

    `index` is CUDA's number for it in this process, and `uuid` is the same in every process. `name` is its model.
    `total_memory` and `free_memory` are in bytes.
    """

    __module__ = "gpupool"

    index: int
    uuid: str
    name: str
    total_memory: int
    free_memory: int
    _entry: str = dataclasses.field(default="", repr=False, compare=False)
    """What to put in CUDA_VISIBLE_DEVICES to select it."""
    _exclusive: bool = dataclasses.field(default=False, repr=False, compare=False)
    """Whether only one process at a time may have a context on it."""
    _reserved: int = dataclasses.field(default=0, repr=False, compare=False)
    """The part of `total_memory` that the driver keeps for itself."""


def _probe_arguments(question: str) -> dict[str, Any]:
    script = os.path.join(os.path.dirname(__file__), "probe.py")
    command = [sys.executable, "-I", "-S", script, question, *interpreter.search_path()]
    env = interpreter.fitting(interpreter.present_environment(), command)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return {"args": command, "env": env, "cwd": interpreter.directory(), **streams}


def _probe(question: str) -> list[Record]:
    advice = "Check that nvidia-smi works, or pass devices='cpu' or devices='inherit'."
    try:
        done = subprocess.run(**_probe_arguments(question), timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise DeviceError(f"The NVIDIA driver did not answer in {_PROBE_SECONDS} s. {advice}") from None
    if done.returncode:
        raise DeviceError(f"Could not list the GPUs. {advice}\n{done.stderr.decode(errors='replace')}")
    answer = json.loads(done.stdout)
    if answer["problem"]:
        setting = f" under {VISIBILITY}={os.environ[VISIBILITY]!r}" if question == "selection" else ""
        warn_once(f"the CUDA driver fails to start{setting} with {answer['problem']}, so no GPU is used. {advice}")
    gpus: list[Record] = answer["gpus"]
    return gpus


def numbering(environment: Mapping[str, str]) -> tuple[str | None, ...]:
    """The variables that decide which GPU an index in CUDA_VISIBLE_DEVICES means."""
    return tuple(map(environment.get, _NUMBERING))


@contextlib.contextmanager
def probing_meanwhile() -> Iterator[None]:
    """List the GPUs while the block runs. A late or bad answer is dropped: whoever needs one asks, and is told why."""
    key = numbering(os.environ)
    if key in inventories or key in _found_early or _hides_every_gpu():
        yield
        return
    probe, _found_early[key] = subprocess.Popen(**_probe_arguments("machine")), None
    try:
        yield
    finally:
        _found_early.pop(key, None)
        probe.kill()
        with contextlib.suppress(ValueError, subprocess.TimeoutExpired):  # a stuck driver delays even a kill
            answer = json.loads(probe.communicate(timeout=0.1)[0])
            if not answer["problem"]:
                _found_early[key] = answer["gpus"]


def _hides_every_gpu() -> bool:
    return not os.environ.get(VISIBILITY, "unset").strip()


def _machine(*, fresh: bool = False) -> list[Record]:
    key = numbering(os.environ)
    if fresh:
        inventories[key] = _probe("usage")
    elif key not in inventories:
        early = _found_early.get(key)
        inventories[key] = _probe("machine") if early is None else early
    return inventories[key]


def _usable(machine: Sequence[Record]) -> dict[str, tuple[str, Record]]:
    """By UUID: each GPU or MIG instance that can have a context, and the entry that selects it."""
    return {
        gpu["uuid"]: (gpu["uuid"] if whole["by_uuid"] else str(index), gpu)
        for index, whole in enumerate(machine)
        for gpu in whole.get("mig", [whole])
    }


def record_of(gpu: Device) -> Record:
    """All that the latest probe found about a GPU."""
    return _usable(_machine()).get(gpu.uuid, ("", {}))[1]


def _as_devices(chosen: Iterable[tuple[str, Record]]) -> list[Device]:
    found = []
    for index, (entry, gpu) in enumerate(chosen):
        private = entry, gpu.get("exclusive", False), gpu.get("reserved", 0)
        found.append(Device(index, gpu["uuid"], gpu["name"], gpu["total"], gpu["free"], *private))
    return found


def _identify(shown: Record, machine: Sequence[Record]) -> tuple[str, Record]:
    """Our record of a GPU that the driver has shown."""
    digits = shown["uuid"][4:]
    for whole in machine:
        if whole["uuid"][4:] == digits and whole.get("mig"):  # an old driver names an instance by its GPU
            instance = min(whole["mig"], key=lambda part: abs(part["total"] - shown["total"]))
            return instance["uuid"], instance
    return next((found for name, found in _usable(machine).items() if name[4:] == digits), (shown["uuid"], shown))


def _select(setting: str | None, machine: Sequence[Record]) -> list[tuple[str, Record]]:
    usable = _usable(machine)
    if setting is None or not machine:
        return list(usable.values())
    entries = setting.split(",")
    if len(set(entries)) == len(entries) and all(entry in usable for entry in entries):
        return [(entry, usable[entry][1]) for entry in entries]
    if re.fullmatch(r" *-?[0-9]+(, *-?[0-9]+)*", setting) and all("mig" not in gpu for gpu in machine):
        gpus, indexes = list(usable.values()), list(map(int, entries))
        # CUDA stops at the first index that names nothing, and sees no GPU at all if one is repeated.
        indexes = indexes[: next((n for n, index in enumerate(indexes) if not 0 <= index < len(gpus)), None)]
        return [gpus[index] for index in indexes] if len(set(indexes)) == len(indexes) else []
    # The driver accepts many other forms, and its rules for them are not documented, so it is asked.
    key = *numbering(os.environ), setting
    if key not in inventories:
        inventories[key] = _probe("selection")
    return [_identify(gpu, machine) for gpu in inventories[key]]


def allowed() -> list[Device]:
    setting = os.environ.get(VISIBILITY)
    if _hides_every_gpu():
        return []
    machine, known = _machine(), _selections.get(setting)
    if known is None or known[0] is not machine:
        known = _selections[setting] = machine, _as_devices(_select(setting, machine))
    return known[1].copy()


def _instances(gpus: Sequence[Device]) -> list[Device]:
    return [gpu for gpu in gpus if gpu.uuid.startswith("MIG-")]


def as_cuda_shows(gpus: Sequence[Device]) -> list[Device]:
    """What a process that is allowed these GPUs will see: if any is a MIG instance, only the first such."""
    return [dataclasses.replace(gpu, index=0) for gpu in _instances(gpus)[:1]] or list(gpus)


def visible() -> list[Device]:
    expected, started_with = as_cuda_shows(allowed()), driver.gpu_uuids()
    if started_with is None or started_with == tuple(gpu.uuid[4:] for gpu in expected):
        return expected
    machine, known = _machine(), _selections.get(started_with)
    if known is None or known[0] is not machine:
        shown = ({"uuid": f"GPU-{digits}", "name": "", "total": 0, "free": 0} for digits in started_with)
        known = _selections[started_with] = machine, _as_devices(_identify(gpu, machine) for gpu in shown)
    hidden.update({gpu.uuid for gpu in known[1]} - {gpu.uuid for gpu in expected})  # from a child that inherits
    return known[1].copy()


def listed() -> list[Device]:
    gpus = allowed()
    return gpus if _instances(gpus) else visible()


def refresh() -> None:
    """Find out what is on each GPU now."""
    if not _hides_every_gpu() or driver.gpu_uuids():
        _machine(fresh=True)


def devices() -> list[Device]:
    """List the GPUs that this process can see, with their free memory now. It does not start CUDA."""
    refresh()
    return listed()
