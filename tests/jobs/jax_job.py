"""An ordinary jitted Flax and Optax loop, with Orbax checkpoints, that times its own phases."""

import itertools
import os
import sys
import time

os.environ.update(NO_GCE_CHECK="true", JAX_PLATFORMS="cpu")

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState
from timers import Timers

BATCH = 512


class Perceptron(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(12):
            x = x + nn.gelu(nn.Dense(256)(nn.LayerNorm()(x)))
        return nn.Dense(10)(x)


@jax.jit
def train_step(state, features, labels):
    def loss_of(params):
        logits = state.apply_fn(params, features)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def get_batch(random):
    time.sleep(0.015)  # mark: storage
    return random.random((BATCH, 256), np.float32), random.integers(10, size=BATCH)


def main():
    # With `blocking` the call itself takes the step's time, as it does once a device's queue is full.
    jax.config.update("jax_cpu_enable_async_dispatch", "blocking" not in sys.argv[2:])
    model, random = Perceptron(), np.random.default_rng(0)
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 256), np.float32))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-4))
    checkpointer = ocp.StandardCheckpointer()
    timed = Timers(sys.argv[1])
    for step in itertools.count():
        with timed("data"):
            features, labels = get_batch(random)
        with timed("compute"):
            state, loss = train_step(state, features, labels)  # mark: step
        with timed("sync"):
            assert np.isfinite(float(loss))  # mark: read
        if step % 20 == 0:
            with timed("checkpoint"):
                checkpointer.save(os.path.abspath(f"{sys.argv[1]}.checkpoint"), state.params, force=True)
                checkpointer.wait_until_finished()
        timed.end_step()


if __name__ == "__main__":
    main()
