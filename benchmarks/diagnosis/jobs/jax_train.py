"""A jitted JAX training script on the CPU. Its options plant faults."""

import argparse
import itertools
import os
import queue
import time

os.environ.update(NO_GCE_CHECK="true", JAX_PLATFORMS="cpu", PJRT_NPROC="1")

import jax
import jax.numpy as jnp
import numpy as np

WIDTH = 512


def parse_arguments():
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("--layers", type=int, default=4)
    add("--batch", type=int, default=1024)
    add("--warm-up", type=int, default=3, help="steps before the first line is printed")
    add("--steps-per-call", type=int, default=1)
    add("--read-s", type=float, default=0, help="latency of the storage")
    add("--ragged", action="store_true", help="every batch has another size")
    add("--save-every", type=int)
    add("--hang-at", type=int, metavar="STEP")
    return parser.parse_args()


def loss_of(weights, features, layers):
    for layer in range(layers):
        features = features + jax.nn.gelu(jax.nn.standardize(features) @ weights[layer % len(weights)])
    return jnp.mean(features**2)


@jax.jit(static_argnames=("layers", "steps"))
def train_step(weights, features, layers, steps):
    def update(weights, _):
        loss, gradients = jax.value_and_grad(loss_of)(weights, features, layers)
        return jax.tree.map(lambda weight, gradient: weight - 1e-6 * gradient, weights, gradients), loss

    weights, losses = jax.lax.scan(update, weights, length=steps)
    return weights, losses.mean()


def load_batches(args):
    features = np.random.default_rng(0).random((args.batch, WIDTH), np.float32)
    for index in itertools.count():
        if args.read_s:
            time.sleep(args.read_s)  # mark: read
        yield features[: args.batch - index % 500 * args.ragged]


def main():
    args, random = parse_arguments(), np.random.default_rng(0)
    weights = [jnp.asarray(random.normal(0, 0.01, (WIDTH, WIDTH)), jnp.float32) for _ in range(4)]
    rewards, running_loss = queue.Queue(), 0
    if args.save_every:
        import orbax.checkpoint as ocp

        checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler())
    for step, features in enumerate(load_batches(args)):
        if step == args.warm_up:
            print("training", flush=True)
        if step == args.hang_at:
            rewards.get()  # mark: hang
        weights, loss = train_step(weights, features, args.layers, args.steps_per_call)  # mark: step
        running_loss += float(loss)
        if args.save_every and step % args.save_every == 0:
            checkpointer.save(os.path.abspath("checkpoint"), {"weights": weights}, force=True)  # mark: save


if __name__ == "__main__":
    main()
