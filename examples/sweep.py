"""Train a small network on scikit-learn's digits for a dozen settings, two at a time on each GPU.

The parent uses the GPU first, the task is a closure, and there is no __main__ guard. Without a GPU it runs
on the CPU. It needs torch and scikit-learn.
"""

import itertools

import torch
from sklearn.datasets import load_digits

import gpupool


def make_trainer(images, labels, epochs=30):
    def train(setting):
        hidden, rate = setting
        device = gpupool.current_device()
        x, y = images.to(device), labels.to(device)
        held_out = len(x) // 5
        model = torch.nn.Sequential(torch.nn.Linear(64, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 10))
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=rate, momentum=0.9)
        for _ in range(epochs):
            for batch in (held_out + torch.randperm(len(x) - held_out, device=device)).split(128):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
        correct = model(x[:held_out]).argmax(dim=1) == y[:held_out]
        return correct.float().mean().item(), device

    return train


here = gpupool.current_device("torch")
digits = load_digits()
images = torch.tensor(digits.data, dtype=torch.float32, device=here) / 16  # after this, a fork could not use CUDA
labels = torch.tensor(digits.target, device=here)
print(f"The parent prepared the data on {images.device}")

settings = list(itertools.product([16, 64, 256], [0.001, 0.01, 0.03, 0.1]))
with gpupool.Pool(backend="torch", workers_per_device=2, seed=0) as pool:
    results = pool.map(make_trainer(images, labels), settings, progress="sweep")

for (hidden, rate), (accuracy, device) in zip(settings, results, strict=True):
    print(f"hidden {hidden:3}  rate {rate:<5}  accuracy {accuracy:.3f}  on {device}")
