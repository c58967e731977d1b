"""Importing, starting pools whose workers have torch, and the memory that they take."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Iterator

from benchmarks import fresh
from benchmarks.harness import Row, medians
from benchmarks.pools import CORES

_ONE_POOL = fresh.PROGRAMS / "one_pool.py"


def import_time(statement: str) -> float:
    source = f"import time; t = time.perf_counter(); {statement}; print('{{\"s\": %r}}' % (time.perf_counter() - t))"
    return fresh.python("-c", source)["s"]


def rows(quick: bool) -> Iterator[Row]:
    statements = "import gpupool", "from gpupool import Pool", "import multiprocessing.pool"
    times = medians({s: functools.partial(import_time, s) for s in statements}, 1 if quick else 15)
    for statement in statements[:2]:
        yield Row(statement, "s", {"gpupool": times[statement], statements[2]: times[statements[2]]})

    if importlib.util.find_spec("torch") is None:
        print("the rest needs torch")
        return
    workers = 1 if quick else min(8, CORES)
    # Neither of the last two takes a closure and is safe with CUDA, but they show what a fork can do.
    contenders = "gpupool", "spawn", "(forkserver, preloading torch)", "(fork)"
    figures = fresh.compare("start_pools", contenders, workers, "cpu", rounds=1 if quick else 3, seconds=90)
    yield Row(f"The first pool of {workers} with torch imported, from cold", "s", figures["first"])
    yield Row(f"A second pool of {workers} with torch imported", "s", figures["second"])
    yield Row(f"Host memory (PSS) of {workers} workers with torch imported", "MB", figures["memory"])

    workers = 1 if quick else 8
    ways = {
        "gpupool": functools.partial(fresh.python, "-m", "gpupool", "run", _ONE_POOL, "spawn", workers),
        "(after gpupool.start)": functools.partial(fresh.python, _ONE_POOL, "start", workers),
        "(gpupool, with no early start)": functools.partial(fresh.python, _ONE_POOL, "gpupool", workers),
        "spawn": functools.partial(fresh.python, _ONE_POOL, "spawn", workers),
        "(no pool)": functools.partial(fresh.python, "-c", "import torch; print('{}')"),
    }
    times = medians({name: lambda run=run: run()["wall"] for name, run in ways.items()}, 1 if quick else 5)
    yield Row(f"A whole script under `gpupool run`: import torch, one pool of {workers}, exit", "s", times)

    for package in ("lightning", "transformers") if not quick else ():
        if importlib.util.find_spec(package):
            figures = fresh.compare("replace_worker", ("gpupool", "spawn"), package, 3, rounds=1, seconds=300)
            yield Row(f"Replacing a worker whose tasks use {package}", "s", figures["replace"])
