"""Pipelines run on `tf.data` service workers that import only TensorFlow."""

import contextlib
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, collect, count_distinct, to_numpy
from numpy.testing import assert_allclose, assert_array_equal

from keras_tfdata_patch import jit_compile

service = tf.data.experimental.service
pytestmark = [pytest.mark.process, pytest.mark.xdist_group("service")]

WORKER = """
import sys
sys.modules["keras"] = sys.modules["keras_tfdata_patch"] = None  # Unimportable.
import tensorflow as tf
service = tf.data.experimental.service
worker = service.WorkerServer(service.WorkerConfig(sys.argv[1], "localhost:%port%"))
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def target():
    dispatcher = service.DispatchServer()
    command = [sys.executable, "-c", WORKER, dispatcher.target.split("://")[1]]
    with contextlib.ExitStack() as stack:
        workers = []
        for _ in range(2):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            stack.callback(workers[-1].kill)
        assert [worker.stdout.readline() for worker in workers] == [b"ready\n"] * 2
        yield dispatcher.target


@pytest.mark.parametrize(
    ("sharding", "copies"),
    [(service.ShardingPolicy.OFF, 2), (service.ShardingPolicy.DYNAMIC, 1)],
)
def test_seeded_workers_and_epochs_draw_apart(target, sharding, copies):
    keras.utils.set_random_seed(1)
    a, b = (keras.random.SeedGenerator(7) for _ in range(2))
    dataset = Dataset.range(20).map(lambda _: keras.random.normal((4,), seed=a))
    dataset = dataset.map(lambda x: (x, keras.random.normal((4,), seed=b)), 2)
    dataset = dataset.apply(service.distribute(sharding, target))
    rows = np.concatenate([collect(dataset), collect(dataset)])
    assert count_distinct(rows) == len(rows) == 40 * copies
    assert_array_equal(rows[:, 0], rows[:, 1])


@pytest.mark.parametrize("compiled", [False, True])
def test_workers_get_the_current_weights_with_a_warning(target, compiled):
    dense, x = keras.layers.Dense(2), np.ones((512, 256), "float32")

    def fn(x):
        outputs = keras.ops.tanh(dense(keras.ops.exp(x) * 0.01 - 1) * 0.1)
        return outputs, keras.random.normal((4,))

    dataset = Dataset.from_tensors(x).map(jit_compile(fn) if compiled else fn)
    dense.set_weights([weight + 0.01 for weight in dense.get_weights()])
    with pytest.warns(UserWarning, match="do not follow later changes"):
        dataset = dataset.apply(service.distribute("parallel_epochs", target))
    outputs, draws = zip(*dataset.as_numpy_iterator(), strict=True)
    assert_allclose(outputs, [to_numpy(fn(x)[0])] * 2, atol=1e-5)
    assert count_distinct(np.stack(draws)) == 2
