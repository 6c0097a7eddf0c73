"""Pipelines and `DataLayer` keep off the accelerator. The GPU must be idle."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from accelerator import (
    IS_DRY_RUN,
    hide_gpus_from_tensorflow,
    let_tensorflow_grow,
    megabytes_in_use,
    peak_bytes_of_tensorflow,
    platform_of,
)
from helpers import (
    NATIVE,
    Dataset,
    collect,
    count_distinct,
    foreign_only,
    mapped,
    only_on,
    run_python,
    to_numpy,
)
from keras import layers, ops

from keras_tfdata_patch import DataLayer, jit_compile

ONES = np.ones((4, 2), "float32")


@keras.saving.register_keras_serializable("gpu_tests")
class Jitter(DataLayer):
    def call(self, x):
        return x + keras.random.normal((), seed=self.seed_generator)


def busy_pipeline(wrap=lambda fn: fn):
    """It reads weights and adapted state, and draws. A batch has 12 MB as floats."""
    stack = keras.Sequential(
        [
            layers.RandomFlip(),
            layers.Normalization(mean=128, variance=4096, axis=None),
            layers.Conv2D(3, 3, activation="tanh"),
        ]
    )
    batches = Dataset.from_tensors(np.ones((16, 256, 256, 3), "uint8")).repeat(2)
    return batches.map(wrap(lambda x: stack(x / 1.0, training=True) * 2 - 1))


def leave_the_gpu_to_the_model():
    if NATIVE != "tensorflow":
        hide_gpus_from_tensorflow()


@contextlib.contextmanager
def refusing_to_wait_for_cuda():
    import torch

    if not IS_DRY_RUN:
        torch.cuda.set_sync_debug_mode("error")
    yield


def test_import_takes_no_memory():
    assert megabytes_in_use() < 50


@foreign_only
def test_tensorflow_takes_no_memory_from_the_model():
    assert len(list(busy_pipeline())) == 2
    assert megabytes_in_use() < 2500  # A context for each framework.


@foreign_only
def test_gpu_can_be_hidden_after_layers_are_built(accelerator):
    layers.Dense(2)(keras.Input((2,)))
    hide_gpus_from_tensorflow()
    before = megabytes_in_use()
    assert len(list(busy_pipeline(jit_compile))) == 2
    assert not tf.config.list_logical_devices("GPU")
    assert megabytes_in_use() - before < 1500


@pytest.mark.parametrize("compiled", [False, True])
def test_pipeline_and_its_compilation_stay_on_the_cpu(compiled):
    let_tensorflow_grow()
    dataset = busy_pipeline(jit_compile) if compiled else busy_pipeline()
    assert {platform_of(batch) for _ in range(2) for batch in dataset} == {"cpu"}
    assert peak_bytes_of_tensorflow() < 2**22


def test_pipeline_follows_weights_that_train_on_the_accelerator(request):
    leave_the_gpu_to_the_model()
    request.getfixturevalue("accelerator")
    x = np.random.default_rng(0).random((8, 5, 4), "float32")
    model = keras.Sequential([keras.Input((5, 4)), layers.LSTM(4)])
    model.compile("adam", "mse")
    dataset = Dataset.from_tensors(x).map(lambda x: (x, model(x) + 1))
    model.fit(dataset.repeat(4).prefetch(2), epochs=2, verbose=0, shuffle=False)
    # The accelerator multiplies in TF32.
    np.testing.assert_allclose(
        next(iter(dataset))[1], to_numpy(model(x)) + 1, atol=5e-3
    )


@foreign_only
def test_constants_get_the_answer_of_the_native_backend(accelerator):
    hide_gpus_from_tensorflow()
    a = np.random.default_rng(0).standard_normal((256, 256), "float32")
    folded = mapped(lambda x: x + ops.matmul(a, a), 0.0)
    np.testing.assert_array_equal(folded, to_numpy(ops.matmul(a, a)))


@pytest.mark.parametrize("device", ["cpu", None])
def test_data_layer_trains_inside_a_model(device, request):
    leave_the_gpu_to_the_model()
    request.getfixturevalue("accelerator")
    model = keras.Sequential([layers.Dense(2), Jitter(0, device), layers.Dense(2)])
    model.compile("sgd", "mse")
    assert np.isfinite(model.fit(ONES, ONES, verbose=0).history["loss"]).all()
    assert model(ONES).shape == ONES.shape


def test_data_layer_computes_on_the_cpu(accelerator):
    assert {platform_of(Jitter()(x)) for x in (ONES, ops.ones(2))} == {"cpu"}


@only_on("torch")
def test_forked_loader_workers_draw(accelerator):
    import torch

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(ONES, None, collate_fn=Jitter(0), **options)
    assert count_distinct(np.stack(list(loader))) == 4


@only_on("torch")
def test_data_layer_and_unrelated_datasets_do_not_wait_for_the_gpu(accelerator):
    hide_gpus_from_tensorflow()
    layer, other = Jitter(0), busy_pipeline()
    layer(ONES)
    with refusing_to_wait_for_cuda():
        assert platform_of(layer(ONES)) == "cpu"
        assert len(list(Dataset.range(2))) == other.cardinality()


@only_on("torch")
def test_native_device_scope_and_float64(accelerator):
    name = platform_of(ops.ones(1))

    def shift(x):
        with keras.device(name.replace("cuda", "gpu")):
            return x + ops.ones(())

    hide_gpus_from_tensorflow()
    assert mapped(shift, 1.0) == 2
    assert Jitter(0, device=None)(np.ones(2)).shape == (2,)  # Apple's GPUs lack it.


@only_on("jax")
def test_data_layer_without_a_cpu_platform():
    program = "from test_gpu import Jitter, ONES\nprint(Jitter()(ONES).shape)"
    platforms = "cpu" if IS_DRY_RUN else "cuda"
    result = run_python(program, JAX_PLATFORMS=platforms, PYTHONPATH="tests:tests/gpu")
    assert result.stdout.split("\n")[-2] == str(ONES.shape)


def jitter_and_measure(x):
    return to_numpy(Jitter()(x)), megabytes_in_use()


@foreign_only
def test_grain_workers_take_no_memory(accelerator, monkeypatch):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    hide_gpus_from_tensorflow()
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # For the workers, as the docs advise.
    before = megabytes_in_use()
    source = grain.MapDataset.source(ONES).map(jitter_and_measure).to_iter_dataset()
    workers = source.mp_prefetch(grain.MultiprocessingOptions(num_workers=1))
    assert max(megabytes for _, megabytes in workers) - before < 50


@only_on("tensorflow")
def test_draws_are_fresh_on_a_device_and_under_a_strategy():
    let_tensorflow_grow()
    dataset = Dataset.range(4).map(lambda _: keras.random.normal((8, 4)))
    target = "/cpu:0" if IS_DRY_RUN else "/gpu:0"
    copied = dataset.apply(tf.data.experimental.prefetch_to_device(target))
    assert count_distinct(np.concatenate([collect(copied), collect(copied)])) == 8
    strategy = tf.distribute.MirroredStrategy()
    spread = strategy.experimental_distribute_dataset(dataset)
    rows = [strategy.gather(x, 0) for _ in range(2) for x in spread]
    assert count_distinct(np.stack(rows)) == 8
