"""Two JAX hosts, as two processes on localhost."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

from helpers import only_on, run_python

pytestmark = [only_on("jax")]

HOST = """
import json, sys, jax
rank, address = int(sys.argv[1]), sys.argv[2]
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
import keras, numpy as np, tensorflow as tf, keras_tfdata_patch

class Noise(keras_tfdata_patch.DataLayer):
    def call(self, x):
        return x + keras.random.uniform((), seed=self.seed_generator)

def through_dense(layout):
    lib = keras.distribution
    mesh = lib.DeviceMesh((1, 2), ["batch", "model"], lib.list_devices())
    layouts = lib.LayoutMap(mesh)
    layouts[".*kernel"] = layout
    with lib.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        dense = keras.layers.Dense(2, kernel_initializer="ones")
        dense.build((None, 3))
        try:
            rows = tf.data.Dataset.from_tensors(np.ones((1, 3), "float32")).map(dense)
        except ValueError as error:
            return str(error)
        return next(iter(rows)).numpy().tolist()

zeros = tf.data.Dataset.from_tensors(0.0).repeat(4)
print(json.dumps({
    "eager": float(Noise(seed=1)(np.zeros((), "float32"))),
    "whole": [float(x) for x in zeros.map(Noise(seed=1))],
    "shard": [float(x) for x in zeros.shard(2, rank).map(Noise(seed=1))],
    "replicated": through_dense((None, None)),
    "sharded": through_dense((None, "model")),
}))
"""


def test_each_host_runs_layers_and_pipelines():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda rank: run_python(HOST, rank, address), range(2)))
    one, two = (json.loads(run.stdout.splitlines()[-1]) for run in runs)
    assert one["eager"] == two["eager"] > 0
    assert one["whole"] == two["whole"]  # `DataParallel` slices the same batches.
    assert len({*one["shard"], *two["shard"]}) == 4
    assert one["replicated"] == two["replicated"] == [[3, 3]]
    assert all("a replicated layout" in host["sharded"] for host in (one, two))
