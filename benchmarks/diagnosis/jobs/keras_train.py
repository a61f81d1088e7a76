"""A Keras training script on TensorFlow, on the CPU. Its options plant faults."""

import argparse
import itertools
import os
import queue
import time

os.environ.update(NO_GCE_CHECK="true", KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="2")
os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")

import keras
import numpy as np
import tensorflow as tf

WIDTH, BATCH, WARM_UP_STEPS = 512, 1024, 3


def parse_arguments():
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("--read-s", type=float, default=0, help="latency of the storage")
    add("--save-every", type=int)
    add("--hang-at", type=int, metavar="STEP")
    add("--own-loop", choices=["python-rate", "tensor-rate"], help="how a tf.function is given the learning rate")
    return parser.parse_args()


class Records(keras.utils.PyDataset):
    def __init__(self, args):
        super().__init__()
        self.args, random = args, np.random.default_rng(0)
        self.batch = random.random((BATCH, WIDTH), np.float32), random.integers(10, size=BATCH)

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        if self.args.read_s:
            time.sleep(self.args.read_s)  # mark: read
        return self.batch


class Progress(keras.callbacks.Callback):
    def __init__(self, hang_at):
        super().__init__()
        self.steps, self.hang_at, self.rewards = 0, hang_at, queue.Queue()

    def on_train_batch_begin(self, batch, logs=None):
        if self.steps == WARM_UP_STEPS:
            print("training", flush=True)
        if self.steps == self.hang_at:
            self.rewards.get()  # mark: hang
        self.steps += 1


def fit(args, model, records):
    callbacks = [Progress(args.hang_at)]
    if args.save_every:
        callbacks.append(keras.callbacks.ModelCheckpoint("model.keras", save_freq=args.save_every))
    model.fit(records, epochs=10**6, callbacks=callbacks, verbose=0)  # mark: fit


def own_loop(args, model, records):
    @tf.function
    def train_step(features, labels, rate):
        with tf.GradientTape() as tape:
            loss = model.loss(labels, model(features))
        for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights), strict=True):
            weight.assign_sub(rate * gradient)
        return loss

    running_loss = 0
    for step in itertools.count():
        if step == WARM_UP_STEPS:
            print("training", flush=True)
        features, labels = records[step]
        rate = 1e-5 * 0.999**step
        if args.own_loop == "tensor-rate":
            rate = tf.constant(rate)
        loss = train_step(features, labels, rate)  # mark: step
        running_loss += float(loss)


def main():
    args = parse_arguments()
    model = keras.Sequential([keras.Input((WIDTH,)), *(keras.layers.Dense(WIDTH, "tanh") for _ in range(4))])
    model.compile(keras.optimizers.Adam(1e-6), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    (own_loop if args.own_loop else fit)(args, model, Records(args))


if __name__ == "__main__":
    main()
