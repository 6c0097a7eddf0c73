"""Layers and models in `tf.data` functions."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, foreign_only, graph_of, mapped, only_on, to_numpy
from keras import layers, ops
from numpy.testing import assert_allclose

pytestmark = pytest.mark.core
X = np.random.default_rng(0).random((2, 3, 4), "float32")


@keras.saving.register_keras_serializable("test_layers")
class Residual(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(4)

    def call(self, x):
        return x + self.dense(x)


@keras.saving.register_keras_serializable("test_layers")
class Shift(layers.Layer):
    def build(self, input_shape):
        self.shift = self.add_weight(shape=input_shape[-1:], initializer="normal")
        self.ramp = ops.arange(input_shape[-1], dtype="float32")

    def call(self, x):
        return x + self.shift * self.ramp


BLOCKS = {
    "custom": Shift,
    "subclassed": Residual,
    "sequential": lambda: keras.Sequential([layers.Dense(2), layers.Dense(4)]),
    "pipeline": lambda: layers.Pipeline([layers.Rescaling(2.0), layers.Dense(4)]),
    "recurrent": lambda: layers.GRU(4, return_sequences=True),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_built_in_a_map_then_trained_and_saved(kind, tmp_path):
    block = BLOCKS[kind]()
    dataset = Dataset.from_tensor_slices(X).batch(2).map(block)
    assert block.built
    assert_allclose(next(iter(dataset)), to_numpy(block(X)), atol=1e-5)
    if NATIVE == "torch":
        assert len(list(block.parameters())) >= len(block.weights) > 0

    model, before = keras.Sequential([keras.Input((3, 4)), block]), to_numpy(block(X))
    model.compile("sgd", "mse")
    model.fit(X, X + 5, verbose=0)
    after = to_numpy(block(X))
    assert not np.allclose(before, after)
    assert_allclose(next(iter(dataset)), after, atol=1e-5)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    assert_allclose(to_numpy(loaded(X)), after, atol=1e-6)


def test_layer_sees_its_input_unconverted_and_runs_on_the_cpu():
    seen = {}

    class Probe(layers.Layer):
        def call(self, x):
            seen.update(x=x, backend=keras.config.backend())
            seen["converts"] = self._convert_input_args
            return tf.bitwise.invert(x)

    def fn(x):
        outputs = Probe()(x)
        assert seen["x"] is x
        return outputs

    graph = graph_of(Dataset.from_tensors(np.uint8(1)).map(fn))
    assert (seen["backend"], seen["converts"]) == ("tensorflow", True)
    assert [op.device for op in graph.get_operations() if op.type == "Invert"] == [
        "/device:CPU:0"
    ]


def test_loop_over_a_dataset_in_a_tf_function_is_not_moved_to_the_cpu():
    devices = []

    class Probe(layers.Layer):
        def call(self, x):
            devices.append((x * 2).device)
            return x

    probe = Probe()

    @tf.function
    def total(dataset):
        result = 0.0
        for x in dataset:
            result += probe(x)
        return result

    assert total(Dataset.from_tensor_slices([1.0, 2.0])) == 3
    assert set(devices) == {""}


def test_masks_reach_the_next_layer():
    model = keras.Sequential(
        [layers.Embedding(5, 2, mask_zero=True), layers.GlobalAveragePooling1D()]
    )
    padded = mapped(model, np.array([[3, 1, 0, 0]]))
    assert_allclose(padded, to_numpy(model(np.array([[3, 1]]))), atol=1e-6)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    dense = layers.Dense(2, dtype=policy)
    actual, expected = mapped(dense, X), to_numpy(dense(X))
    assert actual.dtype == expected.dtype == policy.removeprefix("mixed_")
    assert_allclose(actual.astype(float), expected.astype(float), atol=0.03)


def test_dict_inputs_with_unknown_shapes():
    inputs = {name: keras.Input((None, 4), name=name) for name in "ab"}
    model = keras.Model(inputs, layers.Dense(1)(inputs["a"] - inputs["b"]))
    spec = dict.fromkeys("ab", tf.TensorSpec((None, None, 4)))
    sample = {"a": X, "b": X**2}
    dataset = Dataset.from_generator(lambda: [sample], output_signature=spec)
    assert_allclose(next(iter(dataset.map(model))), to_numpy(model(sample)), atol=1e-5)


class Lengths(layers.Layer):
    def call(self, text):
        return ops.cast(tf.strings.length(text), "float32")


def test_models_with_tensorflow_only_layers():
    functional_inputs = keras.Input((1,), dtype="string")
    functional = keras.Model(functional_inputs, Lengths()(functional_inputs))
    assert mapped(functional, [["abc"]]) == 3
    dense = layers.Dense(1, kernel_initializer="ones")
    unbuilt = keras.Sequential([layers.Lambda(tf.math.sqrt), dense])
    assert mapped(unbuilt, [[4.0, 9.0]]) == 5
    assert to_numpy(dense(np.ones((1, 2)))) == 2


def test_ragged_and_sparse_inputs():
    lookup = layers.IntegerLookup(vocabulary=[2**40, 7])
    ragged = Dataset.from_tensors(tf.ragged.constant([[7], [2**40, 1]], tf.int64))
    assert ragged.map(lookup).get_single_element().to_list() == [[2], [1, 0]]
    dense = layers.Dense(1, kernel_initializer="ones")
    assert mapped(dense, tf.sparse.from_dense([[0.0, 2.0, 3.0]])) == 5


@foreign_only
def test_layer_given_constants_runs_natively():
    dense = layers.Dense(1, kernel_initializer="ones")
    assert mapped(lambda x: x * float(dense(np.ones((1, 3)))[0, 0]), 2.0) == 6


class Hoarder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.last, self.history = None, []

    def call(self, x, fail=False):
        self.last = self.new = x
        self.history.append(x)
        self.add_loss(ops.sum(x))
        if fail:
            raise KeyboardInterrupt
        return x


@pytest.mark.parametrize("fail", [False, True])
def test_no_graph_tensor_stays_on_a_layer(fail):
    layer = Hoarder()
    try:
        Dataset.from_tensors(X).map(lambda x: layer(x, fail=fail))
    except KeyboardInterrupt:
        assert fail
    assert (layer.last, list(layer.history), layer.losses) == (None, [], [])
    assert not hasattr(layer, "new")
    assert keras.config.backend() == NATIVE


def test_recurrent_layer_can_still_be_compiled():
    lstm = layers.LSTM(2)
    mapped(lstm, X)
    assert lstm.supports_jit


def test_composite_layer_is_native_again_after_a_map():
    layer, images = layers.RandomColorJitter(brightness_factor=0.2), X[..., None]
    mapped(layer, images)
    assert layer.random_brightness.backend.name == NATIVE
    assert ops.is_tensor(layer(images))


def test_native_call_while_another_thread_traces_the_same_layer():
    inside, finished = threading.Event(), threading.Event()

    class Paused(layers.Rescaling):
        def call(self, x):
            if not tf.executing_eagerly():
                inside.set()
                finished.wait(60)
            return super().call(x)

    layer, results = Paused(2.0), []
    tracer = threading.Thread(target=lambda: results.append(mapped(layer, X)))
    tracer.start()
    try:
        assert inside.wait(60)
        native = layer(X)
        assert keras.config.backend() == NATIVE
    finally:
        finished.set()
        tracer.join()
    assert type(native) is type(ops.ones(1))
    assert_allclose(results[0], to_numpy(native))


@only_on("jax")
def test_native_distribution_is_not_applied_in_a_pipeline():
    import jax

    mesh = keras.distribution.DeviceMesh((1,), ["model"], jax.devices()[:1])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*output"] = (None, None, "model")
    with keras.distribution.ModelParallel(layout_map=layouts).scope():
        dense = layers.Dense(2)
        assert_allclose(mapped(dense, X), to_numpy(dense(X)), atol=1e-5)


@only_on("jax", "tensorflow")
def test_export_after_use_in_a_map(tmp_path):
    model = keras.Sequential(
        [keras.Input((3, 4)), layers.Rescaling(2.0), layers.Dropout(0.5), Shift()]
    )
    mapped(lambda x: model(x, training=True), X)
    model.export(str(tmp_path), verbose=False)
    served = tf.saved_model.load(str(tmp_path))
    assert_allclose(served.serve(X), to_numpy(model(X)), atol=1e-6)


@only_on("torch")
def test_torch_compile_makes_the_same_graph_around_a_trace():
    import torch

    graphs = []
    model = keras.Sequential([keras.Input((3, 4)), layers.Dense(2), layers.ReLU()])
    compiled = torch.compile(
        lambda x: model(x), backend=lambda graph, _: graphs.append(graph) or graph
    )
    x = ops.convert_to_tensor(X)
    expected = to_numpy(model(x))  # Keras's first call changes what Dynamo guards.
    compiled(x)
    count = len(graphs)
    assert_allclose(mapped(model, X), expected, atol=1e-5)
    assert_allclose(to_numpy(compiled(x)), expected)
    assert len(graphs) == count > 0


def test_layer_keeps_its_own_rules_inside_a_built_in_layer():
    mean = layers.Lambda(lambda x: ops.moments(ops.cast(x, "int32"), [0])[0])

    class Outer(layers.Rescaling):
        def call(self, x):
            return mean(x)

    assert mapped(mean, np.float32([0, 1])) == 0.5
    assert mapped(Outer(1.0), np.float32([0, 1])) == 0.5
