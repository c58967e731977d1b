"""Start two pools, one after the other. Print how long each took, and the memory of the second.

Usage: start_pools.py CONTENDER WORKERS cpu|cuda

A pool is ready once every worker has imported torch and, for "cuda", has finished an operation on the GPU.
"""

import ctypes
import importlib
import json
import multiprocessing
import os
import select
import sys
import tempfile
import time


def get_ready(contender, device, fifo):
    if contender == "(bare driver contexts)":
        driver = ctypes.CDLL("libcuda.so.1")
        assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
    else:
        import torch

        if device == "cuda":
            assert torch.ones(1, device="cuda").item() == 1
    with open(fifo, "wb") as file:
        file.write(b".")


def pool_class(contender):
    if contender == "gpupool":
        import gpupool

        return gpupool.Pool
    if contender == "(forkserver, preloading torch)":
        multiprocessing.set_forkserver_preload(["torch"])
        return multiprocessing.get_context("forkserver").Pool
    return multiprocessing.get_context("spawn" if contender == "spawn" else "fork").Pool


def megabytes_of_descendants():
    """Their proportional set size. It counts forkservers and templates as well as workers."""
    import psutil

    children = psutil.Process().children(recursive=True)
    return sum(child.memory_full_info().pss for child in children if child.status() != psutil.STATUS_ZOMBIE) / 1e6


def main(contender, workers, device, fifo):
    if contender != "(bare driver contexts)":
        importlib.import_module("torch")
    os.mkfifo(fifo)
    reports = os.open(fifo, os.O_RDWR)
    figures = {}
    for which in "first", "second":
        began = time.perf_counter()
        with pool_class(contender)(workers, get_ready, (contender, device, fifo)) as pool:
            for _ in range(workers):
                if not select.select([reports], [], [], 60)[0]:
                    sys.exit("a worker did not start")
                os.read(reports, 1)
            pool.apply(os.getpid)
            figures[which] = time.perf_counter() - began
            if which == "second":
                figures["memory"] = megabytes_of_descendants()
        pool.join()
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], int(sys.argv[2]), sys.argv[3], os.path.join(folder, "ready"))
