"""Train a small Gluon network on handwritten digits, augmented in loader workers.

    python examples/gluon_augmentation.py [EPOCHS]

It needs MXNet, and scikit-learn for the images. The model goes on the GPU, if there is one, before the loaders are
made, and there is a new loader for each epoch: two things that break the stock loader's forked workers.
"""

import sys

import mxnet as mx
import numpy
from mxnet import gluon
from mxnet.gluon.data.vision import transforms
from sklearn.datasets import load_digits

import gpupool
from gpupool.data.gluon import DataLoader

epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 5
device = gpupool.current_device("mxnet")
mx.random.seed(0)
numpy.random.seed(0)

net = gluon.nn.HybridSequential()
net.add(gluon.nn.Conv2D(16, 3, activation="relu"), gluon.nn.MaxPool2D(), gluon.nn.Dense(64, activation="relu"))
net.add(gluon.nn.Dense(10))
net.initialize(mx.init.Xavier(), ctx=device)
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.005})
loss_of = gluon.loss.SoftmaxCrossEntropyLoss()

digits = load_digits()
images = mx.nd.array(digits.images[..., None].repeat(3, axis=-1) * 15, dtype="uint8")
labels = digits.target.astype("float32")
augment = transforms.Compose(
    [
        transforms.Resize(32),
        transforms.RandomResizedCrop(16, scale=(0.8, 1.0)),
        transforms.RandomBrightness(0.3),
        transforms.ToTensor(),
    ]
)
plain = transforms.Compose([transforms.Resize(16), transforms.ToTensor()])
training = gluon.data.ArrayDataset(images[:1500], labels[:1500]).transform_first(augment)
held_out = gluon.data.ArrayDataset(images[1500:], labels[1500:]).transform_first(plain)
validation = DataLoader(held_out, batch_size=100, num_workers=1)

for epoch in range(epochs):
    for batch, label in DataLoader(training, batch_size=50, shuffle=True, num_workers=2, seed=epoch):
        with mx.autograd.record():
            loss = loss_of(net(batch.as_in_context(device)), label.as_in_context(device))
        loss.backward()
        trainer.step(len(batch))
    accuracy = mx.metric.Accuracy()
    for batch, label in validation:
        accuracy.update(label, net(batch.as_in_context(device)))
    print(f"epoch {epoch + 1} on {device}: accuracy {accuracy.get()[1]:.2f}")
