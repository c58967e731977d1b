"""gpupool beside `ray.util.multiprocessing.Pool`, on a two-node Ray cluster on this machine.

The cluster is the tests', so the measuring is done in a second process that has nothing but loopback.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import pathlib
import random
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.harness import Row, medians, timed

ROOT = pathlib.Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests" / "support"))

import isolation  # noqa: E402
import ray_cluster  # noqa: E402

WORKERS = 4
_ROW = "row "


def rows(quick: bool) -> Iterator[Row]:
    if problem := isolation.obstacle() if importlib.util.find_spec("ray") else "it needs ray":
        print(f"skipped: {problem}")
        return
    command = isolation.wrap([sys.executable, "-m", "benchmarks.bench_cluster", *["--quick"] * quick])
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith(_ROW):
                yield Row(**json.loads(line.removeprefix(_ROW)))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def _measure(ours: Any, theirs: Any, quick: bool) -> Iterator[Row]:
    rounds, scale = (1, 10) if quick else (5, 1)

    def empty(x: int) -> int:
        return x

    def compare(work: Callable[..., object], *chunksizes: int) -> dict[str, float]:
        """gpupool runs with its defaults, and Ray's pool with its defaults and with each of `chunksizes`."""
        contenders = {"gpupool": lambda: timed(lambda: work(ours)), "ray Pool": lambda: timed(lambda: work(theirs))}
        for size in chunksizes:
            contenders[f"ray Pool, chunksize={size}"] = lambda size=size: timed(lambda: work(theirs, chunksize=size))
        return medians(contenders, rounds)

    def rate(title: str, count: int, work: Callable[..., object]) -> Row:
        return Row(title, "tasks/s", {name: count / took for name, took in compare(work).items()})

    calls, items, chunked = 300 // scale, 100_000 // scale, 20_000 // scale
    seconds = compare(lambda pool: [pool.apply(empty, (i,)) for i in range(calls)])
    yield Row("Cluster: one empty task, there and back", "s", {name: took / calls for name, took in seconds.items()})
    yield rate("Cluster: map of empty tasks", items, lambda pool: pool.map(empty, range(items)))
    yield rate("Cluster: imap of empty tasks", calls * 2, lambda pool: list(pool.imap(empty, range(calls * 2))))
    yield rate(
        "Cluster: imap of empty tasks, chunksize=100", chunked, lambda pool: list(pool.imap(empty, range(chunked), 100))
    )
    yield rate(
        "Cluster: apply_async of empty tasks",
        calls,
        lambda pool: [result.get() for result in [pool.apply_async(empty, (i,)) for i in range(calls)]],
    )
    draw = random.Random(0)
    lengths = [0.02 * draw.lognormvariate(0, 1.2) / scale for _ in range(100)]
    uneven = compare(lambda pool, **how: pool.map(time.sleep, lengths, **how), 1)
    yield Row("Cluster: 100 tasks of uneven length", "s", {**uneven, "(an even split)": sum(lengths) / WORKERS})


def _main(quick: bool) -> None:
    with ray_cluster.running() as cluster:
        from ray.util.multiprocessing import Pool as RayPool

        import gpupool

        for name in "head", "other":
            cluster.add_node(name, cores=WORKERS // 2, gpus=WORKERS // 2)
        warnings.filterwarnings("ignore", "gpupool: Ray counts GPUs")  # they are only declared
        # Ours holds the GPUs and theirs the cores, so both stay up, with two workers on each node.
        with gpupool.Pool(WORKERS, address=cluster.address) as ours, RayPool(WORKERS) as theirs:
            ours.broadcast(int)
            for row in _measure(ours, theirs, quick):
                print(_ROW + json.dumps(dataclasses.asdict(row)), flush=True)


if __name__ == "__main__":
    _main("--quick" in sys.argv)
