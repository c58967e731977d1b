"""Send one CUDA tensor, and ResNet-50's state dict, to one worker in several ways, and print the median time of each.

Usage: send_tensor.py MEBIBYTES
"""

import json
import pickle
import statistics
import sys
import time
import traceback

import torch
import torch.multiprocessing
import torchvision
from bare_share import bare_loop

import gpupool


def read(sent):
    tensor = sent["fc.bias"] if isinstance(sent, dict) else sent
    return tensor[-1].item(), tensor.device.type


def read_pickled(data):
    return read(pickle.loads(data))


def read_shared(handle):
    return read(handle.get())


def median_time(work, expected, calls):
    samples = []
    for _ in range(1 + calls):
        began = time.perf_counter()
        result = work()
        samples.append(time.perf_counter() - began)
        assert result == expected, result
    return statistics.median(samples[1:])


def main(mebibytes):
    gpupool.start(backend="torch")
    spawn = torch.multiprocessing.get_context("spawn")
    with spawn.Pool(1) as peer, gpupool.Pool(1, backend="torch") as pool, bare_loop(read) as bare_share:
        tensor = torch.rand(mebibytes << 18, device="cuda")
        few = tensor[-4:].cpu()
        host, target = torch.zeros_like(tensor, device="cpu"), torch.zeros_like(tensor)
        kept, state = [], torchvision.models.resnet50().cuda().state_dict()
        state["fc.bias"][-1] = tensor[-1]

        def send_kept_handle():
            if not kept:
                kept.append(gpupool.share(tensor))
            return pool.apply(read_shared, kept)

        ways = {
            "copy": (lambda: pool.apply(read, [tensor]), 9),
            "pickle": (lambda: peer.apply(read_pickled, [pickle.dumps(tensor)]), 3),
            "bare": (lambda: read(target.copy_(host.copy_(tensor))), 9),
            "ipc": (lambda: peer.apply(read, [tensor]), 21),
            "clone": (lambda: peer.apply(read, [tensor.clone()]), 21),
            "share": (lambda: pool.apply(read_shared, [gpupool.share(tensor)]), 21),
            "bare share": (lambda: bare_share(tensor), 21),
            "few": (lambda: pool.apply(read_shared, [gpupool.share(few)]), 21),
            "handle": (send_kept_handle, 21),
            "state ipc": (lambda: peer.apply(read, [state]), 9),
            "state share": (lambda: pool.apply(read_shared, [gpupool.share(state)]), 9),
        }
        turns = {}
        quick, states = ["ipc", "clone", "share", "bare share", "few", "handle"], ["state ipc", "state share"]
        for name in "copy", "pickle", "bare", *quick * 9, *states * 3:  # these take turns
            work, calls = ways[name]
            try:
                seconds = median_time(work, read(few if name == "few" else tensor), calls)
                turns.setdefault(name, []).append(seconds)
            except Exception:  # the other ways are still worth having
                traceback.print_exc()
    figures = {name: statistics.median(seconds) for name, seconds in turns.items()}
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
