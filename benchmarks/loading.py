"""What the two loader suites share."""

from __future__ import annotations

import io
import os
import time

import numpy

from benchmarks.harness import Row, medians

WORKERS = min(len(os.sched_getaffinity(0)), 8)


def jpegs(count: int) -> list[bytes]:
    """Pictures of 500x375, with smooth areas and fine grain, so that they are about as large as photographs."""
    from PIL import Image

    generator, files = numpy.random.default_rng(0), []
    for _ in range(count):
        smooth = Image.fromarray(generator.integers(20, 235, (24, 32, 3), "uint8")).resize((500, 375))
        pixels = numpy.asarray(smooth) + generator.integers(0, 20, (375, 500, 3), "uint8")
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def throughput(title: str, loaders: dict, read, quick: bool) -> Row:
    """Whole epochs, after one to warm up. `read` looks at every value of a batch, and returns its length."""

    def epoch(loader) -> float:
        began = time.perf_counter()
        return sum(map(read, loader)) / (time.perf_counter() - began)

    contenders = {name: lambda loader=loader: epoch(loader) for name, loader in loaders.items()}
    return Row(f"{title}, {WORKERS} workers", "samples/s", medians(contenders, 1 if quick else 5))
