"""Everything that needs a real GPU. Each part runs in new interpreters, so one failure loses only its own rows."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterator

import gpupool
from benchmarks import fresh
from benchmarks.harness import Row


def tensor_rows(quick: bool) -> Iterator[Row]:
    size = 4 if quick else 256
    times = fresh.program("send_tensor", size, timeout=45)
    ipc = "torch.multiprocessing"
    layout = {
        "as an argument": {"gpupool": "copy", "pickle": "pickle", "(to the host and back)": "bare"},
        "through a new share()": {
            "gpupool": "share",
            ipc: "ipc",
            f"({ipc}, of a clone)": "clone",
            "(bare loop)": "bare share",
            "(gpupool, four floats on the CPU)": "few",
        },
        "through a share() made earlier": {"gpupool": "handle", f"({ipc}, sent each time)": "ipc"},
    }
    for how, ways in layout.items():
        values = {name: times[way] for name, way in ways.items() if way in times}
        if "gpupool" in values:
            yield Row(f"{size} MiB CUDA tensor {how}", "s", values)
    values = {"gpupool": times["state share"], ipc: times["state ipc"]}
    yield Row("ResNet-50's state dict through a new share()", "s", values)


def startup_rows(quick: bool) -> Iterator[Row]:
    workers, bare = 2 if quick else 8, "(bare driver contexts)"
    contenders = "gpupool", "spawn", bare
    figures = fresh.compare("start_pools", contenders, workers, "cuda", rounds=1 if quick else 3, seconds=50)
    yield Row(f"{workers} workers past their first CUDA op, warm", "s", figures["second"])
    yield Row(f"{workers} workers past their first CUDA op, from cold", "s", figures["first"])
    yield Row(f"Host memory (PSS) of {workers} CUDA workers", "MB", figures["memory"])


def job_rows(quick: bool) -> Iterator[Row]:
    workers, batches = (1, 2) if quick else (4, 128)
    fresh.python("-c", "import torchvision; print('{}')", timeout=30)  # or the first contender would pay for the disk
    contenders = "gpupool", "spawn", "loky"
    figures = fresh.compare("resnet_job", contenders, workers, batches, "cuda", rounds=1 if quick else 3, seconds=60)
    checksums = figures["checksum"].values()
    assert math.isclose(min(checksums), max(checksums), rel_tol=1e-3), figures["checksum"]
    yield Row(f"ResNet-18 on {64 * batches:,} images, {workers} workers, launch to exit", "s", figures["wall"])


def rows(quick: bool) -> Iterator[Row]:
    if not gpupool.devices():
        print("skipped: it needs a GPU")
        return
    for part in tensor_rows, startup_rows, job_rows:
        try:
            yield from part(quick)
        except Exception:
            print(f"FAILED: {part.__name__}\n{traceback.format_exc()}", flush=True)
