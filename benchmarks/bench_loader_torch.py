"""gpupool's torch loader against the stock one, with equal worker counts and a consumer that reads each batch."""

from __future__ import annotations

import gc
import io
import os
import time

import numpy
import psutil
import torch
from PIL import Image

from benchmarks.harness import Row, medians
from benchmarks.loading import WORKERS, jpegs, throughput
from gpupool.data import SharedList
from gpupool.data.torch import DataLoader

StockLoader = torch.utils.data.DataLoader


class Cycle(torch.utils.data.Dataset):
    def __init__(self, items, length, transform=None):
        self.items, self.length, self.transform = items, length, transform

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        item = self.items[index % len(self.items)]
        return self.transform(item) if self.transform else item, index % 10


def flip_and_normalize(pixels):
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    return ((image.flip(2) if torch.rand(()) < 0.5 else image) / 255 - 0.5) / 0.25


def decode(file):
    return flip_and_normalize(numpy.array(Image.open(io.BytesIO(file)).resize((224, 224), Image.BILINEAR)))


def read(batch):
    batch[0].numpy().max()  # on one thread, so as to leave the cores to the workers
    return len(batch[0])


def rate(title, dataset, quick):
    arguments = {"batch_size": 64, "num_workers": WORKERS, "persistent_workers": True}
    loaders = {
        "stock (fork)": StockLoader(dataset, multiprocessing_context="fork", **arguments),
        "gpupool": DataLoader(dataset, **arguments),
    }
    return throughput(f"torch: {title}", loaders, read, quick)


def second_epoch(quick):
    def first_batch(loader):
        began = time.perf_counter()
        batches = iter(loader)
        read(next(batches))
        waited = time.perf_counter() - began
        list(batches)
        return waited

    dataset = torch.utils.data.TensorDataset(torch.zeros(64 * WORKERS, 3, 32, 32))
    loaders = {
        "gpupool": DataLoader(dataset, 64, num_workers=WORKERS),
        "stock (spawn)": StockLoader(dataset, 64, num_workers=WORKERS, multiprocessing_context="spawn"),
        "(stock, fork)": StockLoader(dataset, 64, num_workers=WORKERS, multiprocessing_context="fork"),
    }
    contenders = {name: lambda loader=loader: first_batch(loader) for name, loader in loaders.items()}
    title = f"torch: first batch of a later epoch, {WORKERS} new workers"
    return Row(title, "s", medians(contenders, 1 if quick else 3))


def worker_pid(samples):
    for sample in samples:  # reading a field writes its reference count
        _ = len(sample["file"]) + sample["label"] + sum(list(sample["box"]))
    return os.getpid()


def private_memory(quick):
    def annotation(n):
        return {"file": f"train/{n:012}.jpg", "label": n % 1000, "box": [n / 7, n / 5, n / 3, n / 2]}

    def measure(loader_class, records, **arguments):
        arguments |= {"num_workers": 2, "collate_fn": worker_pid, "persistent_workers": True}
        loader = loader_class(records, 1024, shuffle=True, **arguments)
        pids = set(loader) | set(loader)
        # Anonymous pages that no other process maps. A segment's page is not one, even if one worker reads it.
        areas = [area for pid in pids for area in psutil.Process(pid).memory_maps() if "memfd:" not in area.path]
        return sum(area.private_dirty for area in areas) / len(pids) / 1e6

    count = 50_000 if quick else 1_000_000
    values = {"gpupool": measure(DataLoader, SharedList(map(annotation, range(count))))}
    records = list(map(annotation, range(count)))
    values["stock (list, fork)"] = measure(StockLoader, records, multiprocessing_context="fork")
    return Row(f"torch: private memory per worker after two epochs of {count:,} records", "MB", values)


def rows(quick: bool):
    torch.set_num_threads(1)  # OpenMP threads here would hang the stock loader's forks
    generator, scale = numpy.random.default_rng(0), 64 * WORKERS
    ready = [torch.rand(3, 224, 224) for _ in range(64)]
    yield rate("batches of 64x3x224x224 floats", Cycle(ready, scale * (2 if quick else 24)), quick)
    small = generator.integers(0, 255, (1000, 32, 32, 3), "uint8")
    yield rate(
        "32x32 images, flip and normalize", Cycle(small, scale * (8 if quick else 120), flip_and_normalize), quick
    )
    yield rate("JPEG decoding to 224x224", Cycle(jpegs(32), scale * (1 if quick else 5), decode), quick)
    gc.collect()
    yield second_epoch(quick)
    yield private_memory(quick)
