"""Train on handwritten digits that the loader's workers warp and filter on the GPU.

    python examples/torch_gpu_preprocessing.py [EPOCHS]

It needs torch, and scikit-learn for the images. The dataset holds a CUDA module, which the stock loader's forked
workers cannot use. With several GPUs each worker gets its own, and with none it all runs on the CPU.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch.nn import functional

import gpupool
from gpupool.data.torch import DataLoader

epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 5
device = gpupool.current_device("torch")
torch.manual_seed(0)


class Digits(torch.utils.data.Dataset):
    def __init__(self, images, labels, filters, jitter):
        self.images, self.labels = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)
        self.filters, self.jitter = filters, jitter

    def __len__(self):
        return len(self.labels)

    @torch.no_grad()
    def __getitems__(self, indexes):  # a whole batch at a time keeps the GPU busy
        gpu = self.filters.weight.device  # in a worker, the module has landed on that worker's GPU
        images = self.images[indexes, None].to(gpu)
        warps = torch.eye(2, 3, device=gpu) + self.jitter * torch.randn(len(images), 2, 3, device=gpu)
        grid = functional.affine_grid(warps, (len(images), 1, 16, 16), align_corners=False)
        features = self.filters(functional.grid_sample(images, grid, align_corners=False)).relu()
        return list(zip(features.cpu(), self.labels[indexes], strict=True))


digits = load_digits()
filters = torch.nn.Conv2d(1, 16, 5, stride=2, bias=False).to(device)
options = {"batch_size": 50, "devices": "auto", "persistent_workers": True, "pin_memory": device.type == "cuda"}
training = Digits(digits.images[:1500], digits.target[:1500], filters, jitter=0.05)
held_out = Digits(digits.images[1500:], digits.target[1500:], filters, jitter=0)
loader = DataLoader(training, shuffle=True, num_workers=2, **options)
validation = DataLoader(held_out, num_workers=1, **options)

model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16 * 6 * 6, 10)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for epoch in range(epochs):
    for features, labels in loader:
        optimizer.zero_grad()
        functional.cross_entropy(model(features.to(device, non_blocking=True)), labels.to(device)).backward()
        optimizer.step()
    correct = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in validation)
    print(f"epoch {epoch + 1} on {device}: accuracy {correct / len(held_out):.2f}")
