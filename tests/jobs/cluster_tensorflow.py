"""One task of a TensorFlow job with a parameter server. TF_CONFIG says which."""

import os
import time

os.environ.update(NO_GCE_CHECK="true", JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="2")

import tensorflow as tf

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if resolver.task_type != "chief":
    tf.distribute.Server(resolver.cluster_spec(), job_name=resolver.task_type, task_index=resolver.task_id).join()

strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    weights = tf.Variable(tf.ones((256, 256)))


@tf.function
def step():
    weights.assign_sub(1e-9 * tf.matmul(weights, weights))


while True:
    for _ in range(4):
        coordinator.schedule(step)
    coordinator.join()
    print("step", flush=True)
    time.sleep(0.05)
