"""sweep.py in MXNet: a dozen settings, from a closure, after the parent has itself used MXNet.

It needs scikit-learn, MXNet 1.9.1 and numpy<1.24. It has been run only on the CPU.
"""

import itertools

import mxnet as mx
from sklearn.datasets import load_digits

import gpupool


def make_trainer(images, labels, epochs=15):
    def train(setting):
        hidden, rate = setting
        context = gpupool.current_device()
        x, y = images.as_in_context(context), labels.as_in_context(context)
        held_out = len(x) // 5
        model = mx.gluon.nn.HybridSequential()
        model.add(mx.gluon.nn.Dense(hidden, activation="relu"), mx.gluon.nn.Dense(10))
        model.initialize(mx.init.Xavier(), ctx=context)
        model.hybridize()
        trainer = mx.gluon.Trainer(model.collect_params(), "sgd", {"learning_rate": rate, "momentum": 0.9})
        cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()
        for _ in range(epochs):
            order = mx.nd.random.shuffle(mx.nd.arange(held_out, len(x), ctx=context))
            for start in range(0, len(order), 128):
                batch = order[start : start + 128]
                inputs, targets = x.take(batch), y.take(batch)
                with mx.autograd.record():
                    loss = cross_entropy(model(inputs), targets)
                loss.backward()
                trainer.step(len(batch))
        correct = model(x[:held_out]).argmax(axis=1) == y[:held_out]
        return correct.mean().asscalar(), context

    return train


here = gpupool.current_device("mxnet")
digits = load_digits()
images = mx.nd.array(digits.data, here) / 16
labels = mx.nd.array(digits.target, here)
print(f"The parent prepared the data on {images.context}")

settings = list(itertools.product([16, 64, 256], [0.001, 0.01, 0.03, 0.1]))
with gpupool.Pool(backend="mxnet", workers_per_device=2, seed=0) as pool:
    results = pool.map(make_trainer(images, labels), settings, progress="sweep")

for (hidden, rate), (accuracy, context) in zip(settings, results, strict=True):
    print(f"hidden {hidden:3}  rate {rate:<5}  accuracy {accuracy:.3f}  on {context}")
