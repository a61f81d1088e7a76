"""An ordinary Gluon loop that times its own phases.

It needs an environment of its own, with Python 3.11 or older: pip install mxnet==1.9.1 "numpy<1.24"
"""

import os
import sys

os.environ["OMP_NUM_THREADS"] = "1"

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from timers import Timers


def main():
    model = gluon.nn.HybridSequential()
    for channels in (32, 64):
        model.add(gluon.nn.Conv2D(channels, 3, padding=1, activation="relu"), gluon.nn.MaxPool2D())
    model.add(gluon.nn.Dense(256, activation="relu"), gluon.nn.Dense(10))
    model.initialize()
    trainer = gluon.Trainer(model.collect_params(), "adam")
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    random = np.random.default_rng(0)
    samples = gluon.data.ArrayDataset(random.random((4096, 3, 32, 32), np.float32), random.integers(10, size=4096))
    loader = gluon.data.DataLoader(samples.transform_first(mx.nd.array), batch_size=64, shuffle=True)
    timed = Timers(sys.argv[1])
    while True:
        timed.switch("data")
        for images, labels in loader:
            with timed("forward"), autograd.record():
                loss = cross_entropy(model(images), labels)
            with timed("backward"):
                loss.backward()
            with timed("optimizer"):
                trainer.step(len(images))
            with timed("sync"):
                mx.nd.waitall()
            timed.end_step()


if __name__ == "__main__":
    main()
