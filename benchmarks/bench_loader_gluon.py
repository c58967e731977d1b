"""gpupool's Gluon loader against the stock one, with equal worker counts and a consumer that reads each batch."""

from __future__ import annotations

import mxnet as mx
import numpy
from mxnet.gluon.data.vision import transforms

from benchmarks.loading import WORKERS, jpegs, throughput
from gpupool.data.gluon import DataLoader


class Cycle(mx.gluon.data.Dataset):
    def __init__(self, items, length):
        self.items, self.length = items, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.items[index % len(self.items)], index % 10


def read(batch):
    # Through NumPy and with no copy: MXNet's own reductions are so slow that they would be all that is measured.
    batch[0].wait_to_read()
    numpy.from_dlpack(_Exported(batch[0])).max()
    return len(batch[0])


class _Exported:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **_):
        return self._array.to_dlpack_for_read()

    def __dlpack_device__(self):
        return 1, 0


def rate(title, dataset, quick):
    loaders = {
        "stock": mx.gluon.data.DataLoader(dataset, 64, num_workers=WORKERS),
        "gpupool": DataLoader(dataset, 64, num_workers=WORKERS),
    }
    return throughput(f"Gluon: {title}", loaders, read, quick)


def rows(quick: bool):
    generator, scale = numpy.random.default_rng(0), 64 * WORKERS
    ready = [mx.nd.array(generator.random((3, 224, 224), "float32")) for _ in range(64)]
    yield rate("batches of 64x3x224x224 floats", Cycle(ready, scale * (2 if quick else 24)), quick)

    small = [mx.nd.array(image, dtype="uint8") for image in generator.integers(0, 255, (1000, 32, 32, 3))]
    augment = transforms.Compose([transforms.RandomFlipLeftRight(), transforms.ToTensor()])
    dataset = Cycle(small, scale * (8 if quick else 80)).transform_first(augment)
    yield rate("32x32 images, flip and ToTensor", dataset, quick)

    resize = transforms.Compose([transforms.Resize(224), transforms.RandomFlipLeftRight(), transforms.ToTensor()])
    dataset = Cycle(jpegs(32), scale * (1 if quick else 5)).transform_first(mx.image.imdecode).transform_first(resize)
    yield rate("JPEG decoding to 224x224", dataset, quick)
