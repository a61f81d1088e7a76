"""An ordinary eager TensorFlow loop on tf.data, with Keras layers, that times its own phases."""

import os
import sys

os.environ.update(NO_GCE_CHECK="true", JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="2", KERAS_BACKEND="tensorflow")
os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")

import tensorflow as tf
from timers import Timers


class Convnet(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.first = tf.keras.layers.Conv2D(32, 3, padding="same", activation="relu")
        self.second = tf.keras.layers.Conv2D(64, 3, padding="same", activation="relu")
        self.hidden = tf.keras.layers.Dense(256, activation="relu")
        self.head = tf.keras.layers.Dense(10)

    def call(self, x):
        x = tf.nn.max_pool2d(self.first(x), 2, 2, "VALID")
        x = self.second(x)  # mark: conv
        x = tf.nn.max_pool2d(x, 2, 2, "VALID")
        return self.head(self.hidden(tf.reshape(x, (len(x), -1))))


def load(index):
    return tf.image.resize(tf.random.uniform((224, 224, 3)), (32, 32)), index % 10


def main():
    model, optimizer = Convnet(), tf.keras.optimizers.Adam()
    cross_entropy = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    options = tf.data.Options()
    options.autotune.enabled = False  # it would prefetch, and leave no wait to measure
    batches = iter(tf.data.Dataset.range(10**12).map(load).batch(64).with_options(options))
    timed = Timers(sys.argv[1])
    while True:
        with timed("data"):
            images, labels = next(batches)
        with timed("forward"), tf.GradientTape() as tape:
            loss = cross_entropy(labels, model(images))
        with timed("backward"):
            gradients = tape.gradient(loss, model.trainable_variables)  # mark: backward
        with timed("optimizer"):
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        timed.end_step()


if __name__ == "__main__":
    main()
