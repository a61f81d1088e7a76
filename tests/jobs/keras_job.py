"""An ordinary Keras `fit` with validation and checkpoints that times its own phases. It heeds KERAS_BACKEND."""

import os
import sys
import time

os.environ.update(NO_GCE_CHECK="true", JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="2")
os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", OMP_NUM_THREADS="1")

import keras
import numpy as np
from timers import Timers

BATCH = 64


class TimedCheckpoint(keras.callbacks.ModelCheckpoint):
    def __init__(self, timed, path):
        super().__init__(path)
        self.timed = timed

    def on_epoch_end(self, epoch, logs=None):
        with self.timed("checkpoint"):
            super().on_epoch_end(epoch, logs)


class TimedLoop(keras.callbacks.Callback):
    """Keras takes the batch inside its step, so the pipeline is one that keeps ahead of it."""

    def __init__(self, timed):
        super().__init__()
        self.timed = timed

    def on_epoch_begin(self, epoch, logs=None):
        self.timed.switch("data")

    def on_train_batch_begin(self, batch, logs=None):
        self.timed.stop_if_asked()
        self.timed.switch("compute")

    def on_train_batch_end(self, batch, logs=None):
        self.timed.switch("data")
        self.timed.end_step()

    def on_test_begin(self, logs=None):
        self.timed.switch("evaluation")

    def on_test_end(self, logs=None):
        self.timed.switch("data")

    def on_epoch_end(self, epoch, logs=None):
        with self.timed("other"):
            time.sleep(0.02)  # mark: callback


def main():
    model = keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(64, 3, padding="same", activation="relu"),
            keras.layers.Conv2D(64, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    random = np.random.default_rng(0)
    images, labels = random.random((16 * BATCH, 32, 32, 3), np.float32), random.integers(10, size=16 * BATCH)
    # The first epoch also compiles the validation step.
    timed = Timers(sys.argv[1], warm_up_steps=17)
    model.fit(  # mark: fit
        images,
        labels,
        batch_size=BATCH,
        epochs=10**9,
        validation_data=(images[: 8 * BATCH], labels[: 8 * BATCH]),
        callbacks=[TimedLoop(timed), TimedCheckpoint(timed, f"{sys.argv[1]}.keras")],
        verbose=0,
    )


if __name__ == "__main__":
    main()
