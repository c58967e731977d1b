"""gpupool in a minute. It needs no other package, and runs with or without a GPU."""

import os
import signal

import gpupool

print("GPUs:", ", ".join(gpu.name for gpu in gpupool.devices()) or "none, so the workers use the CPU")


def power(exponent):
    return lambda x: x**exponent


def introduce():
    worker = gpupool.current_worker()
    return f"Worker {worker.index} of {worker.count} computes on {gpupool.current_device()}"


def fragile(x):
    if x == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return x


with gpupool.Pool(2) as pool:  # no __main__ guard: this script is never run again
    print(*pool.broadcast(introduce), sep="\n")

    print("Closures work:", pool.map(power(2), range(8)))

    results = pool.map(fragile, range(4), return_exceptions=True)
    print("A crash costs one task:", [type(r).__name__ if isinstance(r, Exception) else r for r in results])
