"""An ordinary Estimator that times its own phases. With `cluster` as a second argument it starts a parameter server.

It needs an environment of its own, with Python 3.11 or older: pip install tensorflow-cpu==2.15.1
"""

import json
import os
import socket
import subprocess
import sys

os.environ.update(NO_GCE_CHECK="true", JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="2")

import tensorflow as tf
from timers import Timers


class TimedSteps(tf.estimator.SessionRunHook, tf.estimator.CheckpointSaverListener):
    def __init__(self, timed):
        self.timed = timed

    def before_run(self, run_context):
        self.timed.switch("compute")

    def after_run(self, run_context, run_values):
        self.timed.end_step()

    def before_save(self, session, global_step_value):
        self.timed.switch("checkpoint")

    def after_save(self, session, global_step_value):
        self.timed.switch(None)


def input_fn():
    return tf.data.Dataset.from_tensors((tf.random.uniform((1024, 512)), tf.range(1024) % 10)).repeat()


def model_fn(features, labels, mode):
    for _ in range(6):
        features = tf.compat.v1.layers.dense(features, 512, tf.nn.relu)
    loss = tf.compat.v1.losses.sparse_softmax_cross_entropy(labels, tf.compat.v1.layers.dense(features, 10))
    step = tf.compat.v1.train.AdamOptimizer(1e-5).minimize(loss, tf.compat.v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def start_parameter_server():
    cluster = {"chief": [free_address()], "ps": [free_address()]}
    chief, server = (json.dumps({"cluster": cluster, "task": {"type": role, "index": 0}}) for role in cluster)
    subprocess.Popen([sys.executable, __file__, f"{sys.argv[1]}.ps"], env={**os.environ, "TF_CONFIG": server})
    os.environ["TF_CONFIG"] = chief


def main():
    if sys.argv[2:] == ["cluster"]:
        start_parameter_server()
    threads = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    config = tf.estimator.RunConfig(f"{sys.argv[1]}.model", session_config=threads, save_checkpoints_secs=None)
    timing = TimedSteps(Timers(sys.argv[1]))
    saver = tf.estimator.CheckpointSaverHook(config.model_dir, save_steps=20, listeners=[timing])
    estimator = tf.estimator.Estimator(model_fn, config=config)
    if "TF_CONFIG" in os.environ:
        training = tf.estimator.TrainSpec(input_fn, hooks=[timing, saver])
        tf.estimator.train_and_evaluate(estimator, training, tf.estimator.EvalSpec(input_fn))
    else:
        estimator.train(input_fn, hooks=[timing, saver])


if __name__ == "__main__":
    main()
