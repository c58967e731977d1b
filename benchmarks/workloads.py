"""The work that `compare` times. It uses only what every release has, and no peer.

Run as a script, it reads a workload's name from each line of its input, and answers with the seconds for one run.
"""

from __future__ import annotations

import contextlib
import importlib.util
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import gpupool

Run = Callable[[], object]
WORKLOADS: dict[str, Callable[[], contextlib.AbstractContextManager[Run]]] = {}
SETTINGS = {"rate": 0.1, "layers": [64, 64]}


def workload(title: str, needs: str = "numpy") -> Callable[[Callable[[], Iterator[Run]]], None]:
    def register(function: Callable[[], Iterator[Run]]) -> None:
        if importlib.util.find_spec(needs):
            WORKLOADS[title] = contextlib.contextmanager(function)

    return register


def on_pool(title: str, work: Callable[[Any, Any], object], data: Callable[[], Any] = int, **options: Any) -> None:
    @workload(title)
    def _() -> Iterator[Run]:
        made = data()
        with gpupool.Pool(devices="cpu", **options) as pool:
            pool.broadcast(int)
            yield lambda: work(pool, made)


def identity(x: Any) -> Any:
    return x


def with_global(x: Any) -> Any:
    return SETTINGS["rate"]


def array(size: int) -> Callable[[], Any]:
    return lambda: importlib.import_module("numpy").ones(size, "uint8")


def applies(count: int, function: Callable[[Any], Any] = identity) -> Callable[[Any, Any], object]:
    def work(pool: Any, item: Any) -> None:
        for _ in range(count):
            pool.apply(function, (item,))

    return work


def mapped(pool: Any, items: Any) -> object:
    return pool.map(identity, items)


on_pool("apply", applies(2000))
on_pool("apply, with task_timeout", applies(2000), task_timeout=60)
on_pool("apply, naming a global", applies(1000, with_global))
on_pool("apply of a new closure", lambda pool, _: [pool.apply(lambda n=n: n) for n in range(500)])
on_pool("apply_async(...).get()", lambda pool, _: [pool.apply_async(identity, (n,)).get() for n in range(1000)])
on_pool(
    "apply_async, many", lambda pool, _: [r.get() for r in [pool.apply_async(identity, (n,)) for n in range(10**4)]]
)
on_pool("imap of a range", lambda pool, _: sum(pool.imap(identity, range(200_000))))
on_pool("imap of an iterator", lambda pool, _: sum(pool.imap(identity, iter(range(50_000)))))
on_pool("map of a range", mapped, lambda: range(10**6))
on_pool("map of numbers", mapped, lambda: list(range(10**6)))
on_pool("map of small dicts", mapped, lambda: [{"id": n, "name": f"item {n}", "score": n / 7} for n in range(50_000)])
on_pool("map of 1 KB arrays", mapped, lambda: [array(1000)() for _ in range(5000)])
on_pool("100 KB array, there and back", applies(300), array(100_000))
on_pool("1 MiB array, there and back", applies(200), array(1 << 20))
on_pool("64 MiB array, there and back", applies(4), array(1 << 26))


@workload("a later pool of 4, from start to end")
def _later_pool() -> Iterator[Run]:
    def run() -> None:
        with gpupool.Pool(4, devices="cpu") as pool:
            pool.broadcast(int)

    yield run


def _interpreter(*arguments: str) -> Iterator[Run]:
    folder = pathlib.Path(__file__).parent / "programs"  # in the checkout's root, `-c` and `-m` would find its gpupool
    yield lambda: subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)


workload("a script that only imports Pool")(lambda: _interpreter("-c", "from gpupool import Pool"))
workload("a whole script, with torch and one pool", "torch")(
    lambda: _interpreter("-m", "gpupool", "run", "one_pool.py", "spawn", "2")
)


@workload("a Process, from start to end")
def _process() -> Iterator[Run]:
    def run() -> None:
        for _ in range(5):
            process = gpupool.Process(target=int)
            process.start()
            process.join()

    yield run


@workload("a step of 64 CartPoles", "gymnasium")
def _cartpoles() -> Iterator[Run]:
    from gpupool.vector import make_vec

    with contextlib.closing(make_vec("CartPole-v1", 64, devices="cpu")) as envs:
        envs.reset(seed=0)
        actions = envs.action_space.sample()
        yield lambda: [None for _ in range(300) if envs.step(actions)]


def _loader(shape: tuple[int, ...], batches: int) -> Iterator[Run]:
    import torch

    from gpupool.data.torch import DataLoader

    samples = [torch.ones(shape)] * (32 * batches)
    loader = DataLoader(samples, batch_size=32, num_workers=2, persistent_workers=True)
    yield lambda: sum(1 for _ in loader)


workload("an epoch of small batches", "torch")(lambda: (yield from _loader((8,), 500)))
workload("an epoch of image batches", "torch")(lambda: (yield from _loader((3, 224, 224), 30)))


def serve() -> None:
    present, run = None, int
    with contextlib.ExitStack() as stack:
        for line in sys.stdin:
            if (title := line.strip()) != present:
                stack.close()
                present, run = title, stack.enter_context(WORKLOADS[title]())
                run()
            began = time.perf_counter()
            run()
            print(time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    serve()
