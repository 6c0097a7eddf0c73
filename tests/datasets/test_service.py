"""Pipelines run on `tf.data` service workers that import only TensorFlow."""

import contextlib
import subprocess
import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from drawing import are_distinct, drawer, draws, noise, op_determinism
from helpers import Dataset, collect, count_distinct, to_numpy
from numpy.testing import assert_allclose, assert_array_equal

from keras_tfdata_patch import jit_compile
from keras_tfdata_patch._datasets import service as our_service

service = tf.data.experimental.service
pytestmark = pytest.mark.once

WORKER = """
import sys
sys.modules["keras"] = sys.modules["keras_tfdata_patch"] = None  # Unimportable.
import tensorflow as tf
service = tf.data.experimental.service
worker = service.WorkerServer(
    service.WorkerConfig(sys.argv[1], "localhost:%port%", heartbeat_interval_ms=100)
)
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("work"))
    config = service.DispatcherConfig(work_dir=folder, fault_tolerant_mode=True)
    dispatcher = service.DispatchServer(config)
    command = [sys.executable, "-c", WORKER, dispatcher.target.split("://")[1]]
    with contextlib.ExitStack() as stack:
        workers = []
        for _ in range(2):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            stack.callback(workers[-1].kill)
        assert [worker.stdout.readline() for worker in workers] == [b"ready\n"] * 2
        yield dispatcher.target


def distributed(dataset, target, sharding="parallel_epochs"):
    with pytest.warns(UserWarning, match="no seed can repeat them"):
        return dataset.apply(service.distribute(sharding, target))


@pytest.mark.parametrize(
    ("sharding", "copies"),
    [(service.ShardingPolicy.OFF, 2), (service.ShardingPolicy.DYNAMIC, 1)],
)
def test_seeded_workers_and_epochs_draw_apart(target, sharding, copies):
    keras.utils.set_random_seed(1)
    a, b = (keras.random.SeedGenerator(7) for _ in range(2))
    dataset = Dataset.range(20).map(lambda _: keras.random.normal((4,), seed=a))
    dataset = dataset.map(lambda x: (x, keras.random.normal((4,), seed=b)), 2)
    dataset = distributed(dataset, target, sharding)
    rows = np.concatenate([collect(dataset), collect(dataset)])
    assert count_distinct(rows) == len(rows) == 40 * copies
    assert_array_equal(rows[:, 0], rows[:, 1])


@pytest.mark.parametrize("compiled", [False, True])
def test_workers_get_the_current_weights(target, compiled):
    dense, x = keras.layers.Dense(2), np.ones((512, 256), "float32")

    def fn(x):
        outputs = keras.ops.tanh(dense(keras.ops.exp(x) * 0.01 - 1) * 0.1)
        return outputs, keras.random.normal((4,))

    dataset = Dataset.from_tensors(x).map(jit_compile(fn) if compiled else fn)
    dense.set_weights([weight + 0.01 for weight in dense.get_weights()])
    dataset = distributed(dataset, target)
    outputs, drawn = zip(*dataset.as_numpy_iterator(), strict=True)
    assert_allclose(outputs, [to_numpy(fn(x)[0])] * 2, atol=1e-5)
    assert count_distinct(np.stack(drawn)) == 2


@pytest.mark.parametrize("kind", ["elements", "captured", "nested"])
def test_workers_draw_apart_in_datasets_inside_datasets(target, kind):
    inner, two = noise(), Dataset.range(2)
    dataset = {
        "elements": lambda: Dataset.from_tensor_slices([inner, noise(seed=2)]).flat_map(
            lambda part: part
        ),
        "captured": lambda: two.flat_map(lambda _: inner),
        "nested": lambda: two.flat_map(lambda _: noise()),
    }[kind]()
    rows = draws(distributed(dataset, target))
    assert are_distinct(rows) and len(rows) == 12


@pytest.mark.filterwarnings("ignore:To make it possible to preserve")
@pytest.mark.parametrize("how", ["argument", "captured", "made_inside"])
def test_workers_draw_apart_when_a_tf_function_distributes(target, how):
    weight, draw = keras.Variable(5.0), drawer()

    def make():
        return Dataset.range(3).map(lambda _: draw() + weight)

    def read(dataset):
        shared = dataset.apply(service.distribute("parallel_epochs", target))
        # TensorFlow 2.18 crashes in `get_single_element` here, also without Keras.
        none = tf.zeros((0, *shared.element_spec.shape))
        return shared.batch(9).reduce(none, lambda _, rows: rows)

    dataset = make()
    function, arguments = {
        "argument": (read, [dataset]),
        "captured": (lambda: read(dataset), []),
        "made_inside": (lambda: read(make()), []),
    }[how]
    with pytest.warns(UserWarning, match="no seed can repeat them"):
        rows = draws(tf.function(function)(*arguments))
    assert are_distinct(rows) and len(rows) == 6 and np.min(rows) >= 5


def test_workers_draw_apart_under_op_determinism():
    dispatcher = service.DispatchServer()
    config = service.WorkerConfig(dispatcher.target.split("://")[1])
    with op_determinism():  # It holds for this process, so these workers are in it.
        workers = [service.WorkerServer(config) for _ in range(2)]
        rows = draws(distributed(noise(), dispatcher.target))
    for server in (*workers, dispatcher):
        server._stop()
    assert are_distinct(rows) and len(rows) == 6


def test_distributed_save_draws_apart_with_the_current_weights(target, tmp_path):
    weight, path = keras.Variable(0.0), tmp_path / "saved"
    dataset = noise(40).map(lambda x: x + weight)
    weight.assign(5.0)
    address = target.partition("://")[2]
    with pytest.warns(UserWarning, match="no seed can repeat"):
        tf.data.experimental.distributed_save(dataset, str(path), address)
    while not {"DONE", "ERROR"} & {file.name for file in path.iterdir()}:
        time.sleep(0.05)
    rows = draws(Dataset.load(str(path)))
    assert are_distinct(rows) and len(rows) == 40 and np.min(rows) >= 5


def test_dataset_that_is_too_large_is_refused(target, monkeypatch):
    monkeypatch.setattr(our_service, "_MOST_BYTES", 1000)
    table = keras.ops.ones(300)
    dataset = Dataset.range(2).map(lambda i: keras.ops.take(table, i))
    with pytest.raises(ValueError, match="too large to send"):
        dataset.apply(service.distribute("parallel_epochs", target))
