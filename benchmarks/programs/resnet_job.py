"""A whole job: ResNet-18 inference, with random weights, on batches of images that are passed as arrays.

Usage: resnet_job.py gpupool|spawn|loky WORKERS BATCHES cpu|cuda

It is written to suit the peers: the parent does not import torch, and the images travel as bytes, not floats.
"""

import json
import sys

import numpy

BATCH = 64
model = None


def load_model(device):
    global model
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet18(weights=None).eval().to(device)


def classify(images):
    import torch

    with torch.inference_mode():
        batch = torch.from_numpy(images).to(next(model.parameters()).device)
        return model(batch.permute(0, 3, 1, 2) / 255).cpu().numpy()


def run(contender, workers, batches, device):
    if contender == "gpupool":
        import gpupool

        with gpupool.Pool(workers, load_model, (device,), backend="torch", preload="torchvision") as pool:
            return pool.map(classify, batches)
    if contender == "spawn":
        import multiprocessing

        with multiprocessing.get_context("spawn").Pool(workers, load_model, (device,)) as pool:
            return pool.map(classify, batches, chunksize=1)
    try:
        import loky
    except ModuleNotFoundError:
        from joblib.externals import loky
    # loky sends a script's functions by value, each with globals of its own, so it needs them from a module.
    import resnet_job

    with loky.ProcessPoolExecutor(workers, initializer=resnet_job.load_model, initargs=(device,)) as executor:
        return list(executor.map(resnet_job.classify, batches))


if __name__ == "__main__":
    contender, workers, count, device = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    images = numpy.random.default_rng(0).integers(0, 256, (BATCH + count, 224, 224, 3), numpy.uint8)
    scores = numpy.concatenate(run(contender, workers, [images[n : n + BATCH] for n in range(count)], device))
    print(json.dumps({"checksum": float(numpy.abs(scores).sum(dtype=numpy.float64))}), flush=True)
