"""JPEGs into ResNet-50 through a service and through a loader, and the cost of updating the service's model.

Usage: serve_resnet.py cpu|cuda ROUNDS WORKERS BATCH BATCHES_PER_WORKER
"""

import copy
import io
import json
import statistics
import sys
import time

import numpy
import torch
import torchvision
from PIL import Image

import gpupool
from gpupool.data.torch import DataLoader

device, (rounds, workers, batch_size, batches) = sys.argv[1], map(int, sys.argv[2:])
share = batch_size * batches


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dtype = torch.float16 if device == "cuda" else torch.float32
        self.network = torchvision.models.resnet50().to(self.dtype, memory_format=torch.channels_last)

    def forward(self, images):
        return self.network(images.permute(0, 3, 1, 2).to(self.dtype) / 255).argmax(1)


class Photos:
    def __init__(self):
        rng, self.files = numpy.random.default_rng(0), []
        for _ in range(32):
            image = Image.fromarray(rng.integers(0, 256, (32, 40, 3), numpy.uint8)).resize((320, 256))
            image.save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self):
        return workers * share

    def __getitem__(self, index):
        return numpy.array(Image.open(io.BytesIO(self.files[index % len(self.files)])).crop((48, 16, 272, 240)))


def medians(contenders, rounds):
    def timed(work):
        began = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    samples = [{name: timed(work) for name, work in contenders.items()} for _ in range(1 + rounds)][1:]
    return {name: statistics.median(sample[name] for sample in samples) for name in contenders}


def images_per_second():
    photos, model = Photos(), Classifier()
    options = {"backend": "torch", "devices": device, "threads": 1}
    with (
        gpupool.Service(model, 1, max_batch=batch_size, max_wait=0.05, **options) as service,
        gpupool.Service(model, 1, **options) as eager,
        gpupool.Pool(workers, devices="cpu") as pool,
        torch.no_grad(),
    ):
        model.to(device).eval()
        loader = DataLoader(photos, batch_size, num_workers=workers, persistent_workers=True, to_device=device)
        parts = [range(start, start + share) for start in range(0, len(photos), share)]
        ready = torch.from_numpy(numpy.stack([photos[n] for n in range(batch_size)])).to(device)
        contenders = {
            "gpupool": lambda: pool.map(lambda part: service.map(photos[n] for n in part), parts),
            "a loop over the loader": lambda: torch.cat([model(images) for images in loader]).cpu(),
            "(the model alone)": lambda: [model(ready) for _ in range(workers * batches)],
        }
        rates = {name: len(photos) / seconds for name, seconds in medians(contenders, rounds).items()}
        print(service.status(), file=sys.stderr)
        few = range(max(len(photos) // 8, 1))
        [seconds] = medians({"": lambda: pool.map(lambda n: eager(photos[n]), few)}, 1).values()
        return rates | {"(one call at a time in each worker)": len(few) / seconds}


def update_seconds():
    model = torchvision.models.resnet50().to(device)
    other = copy.deepcopy(model)
    with gpupool.Service(model, 1, backend="torch", devices=device) as service:
        contenders = {
            "gpupool": lambda: service.update(model),
            "state_dict": lambda: other.load_state_dict(
                {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()}
            ),
        }
        return medians(contenders, 3 * rounds)


print(json.dumps({"images": images_per_second(), "update": update_seconds()}), flush=True)
