"""Sharing out the machine: which GPUs, and how many threads, each worker gets."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping, Sequence

from gpupool import _gpus, _identity
from gpupool._errors import DeviceError, warn_once
from gpupool._gpus import VISIBILITY, Device
from gpupool._options import WorkerOptions

THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"),
    "NUMEXPR_NUM_THREADS",
)


def _words(path: str) -> list[str]:
    with contextlib.suppress(OSError), open(path) as file:
        return file.read().split()
    return []


def cgroup_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    """The tightest CPU quota, in cores, on our cgroup or any above it."""
    quota = math.inf
    for line in _words(membership):
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        steps = group.rstrip("/").split("/")
        for folder in ("/".join([f"{root}/{controllers}", *steps[:n]]) for n in range(1, len(steps) + 1)):
            limit = _words(f"{folder}/cpu.max")
            limit = limit or _words(f"{folder}/cpu.cfs_quota_us") + _words(f"{folder}/cpu.cfs_period_us")
            if len(limit) == 2 and limit[0].isdecimal():
                quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def usable_cores() -> int:
    """What affinity and cgroup quotas allow. In a worker, no more than its own share."""
    cores = min(len(os.sched_getaffinity(0)), cgroup_quota(), _identity.this.threads or math.inf)
    return max(1, math.ceil(cores))


def thread_variables(threads: int, users_own: Mapping[str, str]) -> dict[str, str]:
    if users_own.get("OMP_NUM_THREADS"):  # every BLAS falls back on it, so any other would override it
        return {}
    return {name: str(threads) for name in THREAD_VARIABLES if not users_own.get(name)}


def _listing(visible: Sequence[Device]) -> str:
    setting = os.environ.get(VISIBILITY)
    note = "" if setting is None else f" ({VISIBILITY}={setting!r})"
    if not visible:
        return f"No GPU is visible{note}. Use devices='auto' to fall back on the CPU."
    return f"The visible GPUs{note} are:" + "".join(f"\n  {g.index}: {g.name}, {g.uuid}" for g in visible)


def _choose(wanted: Sequence[int | str], visible: Sequence[Device]) -> list[Device]:
    chosen: list[Device] = []
    for choice in wanted:
        matches = [g for g in visible if g.index == choice or g.uuid.lower().startswith(str(choice).lower())]
        if len(matches) != 1:
            problem = "matches more than one GPU" if matches else "is not there"
            raise DeviceError(f"GPU {choice!r} was asked for in devices=, but {problem}. {_listing(visible)}")
        if matches[0] in chosen:
            raise ValueError(f"devices= names GPU {matches[0].index} twice. To share it, use workers_per_device=.")
        chosen += matches
    return chosen


class Placement:
    """`groups` are the sets of GPUs to hand out in turn. With none, workers inherit, or use the CPU."""

    def __init__(self, options: WorkerOptions, default: str) -> None:
        shapes = options.workers_per_device or options.devices_per_worker
        choice = options.devices or ("auto" if shapes else default)
        self.inherits = choice == "inherit"
        self.hides_gpus = choice == "cpu"
        self.groups: list[tuple[Device, ...]] = []
        if self.inherits or self.hides_gpus:
            return
        visible = _gpus.visible()
        gpus = visible if isinstance(choice, str) else _choose(choice, visible)
        if choice == "all" and not gpus:
            raise DeviceError(f"devices='all' needs a GPU. {_listing(visible)}")
        if gpus and options.backend and not options.backend.supports_gpu():
            problem = f"the installed {options.backend.name} is a CPU-only build"
            if choice != "auto":
                raise DeviceError(f"GPUs were asked for, but {problem}. Install a CUDA build of it.")
            warn_once(f"this machine has a GPU, but {problem}, so workers use the CPU.")
            self.hides_gpus = True
            return
        size = options.devices_per_worker or 1
        if 0 < len(gpus) < size:
            raise DeviceError(f"devices_per_worker={size} needs more than {len(gpus)}. {_listing(visible)}")
        self.groups = [tuple(gpus[start : start + size]) for start in range(0, len(gpus) - size + 1, size)]


def default_workers(options: WorkerOptions, placement: Placement) -> int:
    named = options.backend or options.devices or options.workers_per_device or options.devices_per_worker
    if placement.groups and (named or options.gpu_memory):
        return len(placement.groups) * (options.workers_per_device or 1)
    return usable_cores()
