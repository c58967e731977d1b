"""Run many tasks while workers are killed at random: no hang, no wrong or repeated result, and nothing grows.

python -m benchmarks.soak [--tasks N] [--kills N]
"""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import os
import random
import signal
import tempfile
import time

import psutil

import gpupool

SLOTS = 4


def open_ledger(path: str, every: int) -> None:
    global ledger, fuse_every
    ledger, fuse_every = os.open(path, os.O_WRONLY | os.O_APPEND), every


def task(index: int) -> object:
    os.write(ledger, index.to_bytes(4, "little"))  # a record of each start, which no kill can lose
    if index % fuse_every == 0:  # a kill from outside often finds a worker idle; this one lands amid tasks
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-4))
    return expected(index)


def expected(index: int) -> object:
    """Each form of result: a scalar, a pickle, and now and then a shared segment."""
    if index % 5000 == 0:
        return index.to_bytes(4, "little") * 100_000
    return [index] if index % 3 else index * 2


def kill_a_worker(chance: random.Random, dead: set[int]) -> bool:
    """Any worker will do, even one that is still starting."""
    workers = [w for server in psutil.Process().children() for w in server.children() if w.pid not in dead]
    if not workers:
        return False
    victim = chance.choice(workers)
    dead.add(victim.pid)
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.send_signal(signal.SIGKILL)
    return True


def soak(tasks: int, kills: int, retries: int) -> dict[str, object]:
    chance, dead, me = random.Random(0), set(), psutil.Process()
    every = tasks // kills
    lost, samples, began = 0, [], time.monotonic()
    with (
        tempfile.NamedTemporaryFile() as file,
        gpupool.Pool(SLOTS, open_ledger, [file.name, every], retries=retries) as pool,
    ):
        pool.broadcast(int)
        results = pool.imap(task, iter(range(tasks)), return_exceptions=True)
        for index, result in enumerate(results):
            if isinstance(result, gpupool.WorkerDiedError):
                assert result.task_index == index
                assert not retries or index % every == 0, f"task {index} set no timer, yet failed on every try"
                lost += 1
            else:
                assert result == expected(index), f"task {index} gave {result!r}"
            if len(dead) < (index + 1) * kills // tasks:
                kill_a_worker(chance, dead)
            if index % (tasks // 20) == 0:
                faulthandler.dump_traceback_later(120, exit=True)  # a hang ends the run, with the stacks
                samples.append((me.memory_info().rss / 1e6, me.num_fds()))
        faulthandler.cancel_dump_traceback_later()
        starts = memoryview(file.read()).cast("I")
    repeats = len(starts) - len(set(starts))
    early, late = samples[2:10], samples[10:]
    growth = max(memory for memory, _ in late) - max(memory for memory, _ in early)
    fuses = sum(start % every == 0 for start in starts)
    assert index == tasks - 1
    assert lost <= len(dead) + fuses
    assert repeats <= (len(dead) + fuses if retries else 0), f"{repeats} tasks ran again"
    assert growth < 20, f"the parent grew by {growth:.0f} MB"
    assert min(fds for _, fds in late) <= max(fds for _, fds in early), samples
    figures = {
        "tasks": tasks,
        "kills": len(dead),
        "timers": fuses,
        "retries": retries,
        "failed": lost,
        "ran again": repeats,
    }
    return figures | {
        "seconds": round(time.monotonic() - began, 1),
        "MB, early and late": [round(max(memory for memory, _ in part)) for part in (early, late)],
        "descriptors, early and late": [max(fds for _, fds in part) for part in (early, late)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=1000)
    arguments = parser.parse_args()
    for retries in 0, 3:
        print(soak(arguments.tasks, arguments.kills, retries), flush=True)


if __name__ == "__main__":
    main()
