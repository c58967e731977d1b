"""A page on which each replica shows how busy it is, for choosing among them and for `status`.

It is only advice. Callers and replicas write it with no lock, and a wrong figure costs time but never an answer.
"""

from __future__ import annotations

import time

from gpupool._ipc.descriptors import Descriptor
from gpupool._shm import segments

IS_READY, IS_BUSY, SINCE, WAITING, BATCH_SECONDS, BATCH_SIZE, STARTED_AT, BUSY_SECONDS, BATCHES, ITEMS = range(10)
"""A replica's row. SINCE is when IS_BUSY last changed, and the two after WAITING are moving averages."""
SPARE_CORES = 10
"""How many cores callers may use to poll for this replica's answers."""
_ROW = 16
_NOT_READY = 1e9
_LEAST_SECONDS = 1e-4  # for a batch, so that calls are spread before any has been timed
_SHORT_BATCH_SECONDS = 1e-3
_WEIGHT = 0.25


def new_page(replicas: int) -> Descriptor:
    return segments.new_file(8 * _ROW * replicas)


def rows(page: Descriptor, replicas: int) -> list[memoryview[float]]:
    words = segments.map_view(page.fileno(), 8 * _ROW * replicas).cast("d")
    return [words[start : start + _ROW] for start in range(0, len(words), _ROW)]


def reset(row: memoryview[float], spare_cores: float) -> None:
    """For a new replica, before its first batch. The supervisor sets IS_READY."""
    row[IS_BUSY] = row[BATCH_SECONDS] = row[BATCH_SIZE] = 0.0
    row[SINCE], row[SPARE_CORES] = time.monotonic(), spare_cores
    row[STARTED_AT] = row[STARTED_AT] or row[SINCE]


def begin_batch(row: memoryview[float], size: int, waiting: int) -> None:
    row[SINCE], row[IS_BUSY], row[WAITING] = time.monotonic(), size, waiting


def end_batch(row: memoryview[float]) -> None:
    now, size = time.monotonic(), row[IS_BUSY]
    seconds, weight = now - row[SINCE], _WEIGHT if row[BATCH_SIZE] else 1.0
    row[BATCH_SECONDS] += weight * (seconds - row[BATCH_SECONDS])
    row[BATCH_SIZE] += weight * (size - row[BATCH_SIZE])
    row[BUSY_SECONDS] += seconds
    row[BATCHES] += 1
    row[ITEMS] += size
    row[SINCE], row[IS_BUSY] = now, 0.0


def seconds_to_poll(row: memoryview[float]) -> float:
    """How long a caller should poll before it sleeps. Waking takes a fair share of a short batch's time."""
    if 0 < row[BATCH_SECONDS] < _SHORT_BATCH_SECONDS and 2 * (row[BATCH_SIZE] + row[WAITING]) <= row[SPARE_CORES]:
        return 2 * _SHORT_BATCH_SECONDS
    return 0.0


def _seconds_to_answer(row: memoryview[float], now: float) -> float:
    batch, elapsed = max(row[BATCH_SECONDS], _LEAST_SECONDS), now - row[SINCE]
    queue = row[WAITING] * batch / max(row[BATCH_SIZE], 1.0)
    if not row[IS_READY]:
        return _NOT_READY + row[WAITING]
    if row[IS_BUSY]:  # the longer that a batch has overrun, the longer it is likely to go on
        return abs(batch - elapsed) + queue + batch
    if row[WAITING]:  # one that leaves a call waiting may have been stopped
        return elapsed + queue + batch
    return max(batch - elapsed / 16, 0.0)  # a replica that was slow once gets another chance in time


def choose(replicas: list[memoryview[float]]) -> int:
    """The index of the replica that is likely to answer first. This counts a call as waiting for it."""
    now = time.monotonic()
    _, index = min([(_seconds_to_answer(row, now), index) for index, row in enumerate(replicas)])
    row = replicas[index]
    if not (row[IS_BUSY] or row[WAITING]):
        row[SINCE] = now
    row[WAITING] += 1
    return index
