"""Moving NumPy arrays to and from a worker."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping

import numpy

from benchmarks.harness import Row, medians, timed
from benchmarks.pools import Standard, everyone


@functools.cache
def ones(mebibytes: int) -> numpy.ndarray:
    """Cached, so that a worker's time goes on sending it and not on making it."""
    return numpy.ones(mebibytes << 20, numpy.uint8)


def count_pages(array: numpy.ndarray) -> int:
    """Read a byte of each page, so that memory which was only mapped is paid for."""
    return int(array[::4096].sum())


def send(pool: Standard, mebibytes: int) -> None:
    assert pool.apply(count_pages, ones(mebibytes)) == mebibytes << 8


def fetch(pool: Standard, mebibytes: int) -> None:
    assert count_pages(pool.apply(ones, mebibytes)) == mebibytes << 8


def send_many(pool: Standard, arrays: list[numpy.ndarray]) -> None:
    assert pool.map(count_pages, arrays) == [1 << 8] * len(arrays)


def steady(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """A turn is several calls in a row: the cost in a stream of arrays, not that of the first after a pause."""

    def turn(work: Callable[[], object]) -> float:
        samples: list[float] = []
        while len(samples) < 3 or (len(samples) < 15 and sum(samples) < 0.3):
            samples.append(timed(work))
        return statistics.median(samples)

    return medians({name: functools.partial(turn, work) for name, work in works.items()}, rounds, warm_up=0)


def rows(quick: bool) -> Iterator[Row]:
    size, rounds = (2, 1) if quick else (64, 3)
    with everyone(2) as pools:
        target = ones(size).copy()
        copy = {"(one copy)": lambda: numpy.copyto(target, ones(size))}
        for role, move in ("an argument", send), ("a result", fetch):
            works = {name: functools.partial(move, pool, size) for name, pool in pools.items()}
            yield Row(f"{size} MiB array as {role}", "s", steady(works | copy, rounds))

        arrays = numpy.split(ones(size), size)
        works = {name: functools.partial(send_many, pool, arrays) for name, pool in pools.items()}
        yield Row(f"map over {size} arrays of 1 MiB", "s", steady(works, rounds))

        # Both are larger than most caches. One copy shows how far from proportion the machine itself is.
        def cost(mebibytes: int) -> dict[str, float]:
            target = ones(mebibytes).copy()
            works = {
                "gpupool": lambda: send(pools["gpupool"], mebibytes),
                "(one copy)": lambda: numpy.copyto(target, ones(mebibytes)),
            }
            return steady(works, rounds)

        few, many = cost(size), cost(10 * size)
        yield Row("Time for ten times the bytes", "x", {name: many[name] / few[name] for name in few})
