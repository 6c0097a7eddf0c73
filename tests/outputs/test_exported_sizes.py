"""Models that pass sizes from layer to layer are traced and exported."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import only_on, to_numpy
from keras import layers, ops
from numpy.testing import assert_allclose

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.parametrize("size", [4, None]),
]
RANDOM = np.random.default_rng(0)


class Flatten(keras.Layer):
    def call(self, x):
        _, h, w, _ = ops.shape(x)
        return ops.reshape(x, (-1, h * w, 3)), h, w


class Transposed(keras.Layer):
    def call(self, x, h, w):
        return ops.reshape(x, (-1, w, h, 2))


def make_model(size):
    inputs = keras.Input((size, size, 3))
    x, h, w = Flatten()(inputs)
    x = layers.Dense(2)(x)
    outputs = Transposed()(x, h, w), ops.reshape(x, (-1, h, w * 2)), h
    model = keras.Model(inputs, outputs)
    model(np.zeros((1, 4, 4, 3), "float32"))
    return model


def export(model, size, path, **options):
    signature = [keras.InputSpec(shape=(None, size, size, 3), dtype="float32")]
    model.export(str(path), verbose=False, input_signature=signature, **options)


def assert_same(exported, model, size):
    x = RANDOM.random((3, size or 5, size or 7, 3), "float32")
    for actual, expected in zip(to_numpy(exported(x)), to_numpy(model(x)), strict=True):
        assert np.shape(actual) == np.shape(expected)
        assert_allclose(actual, expected, atol=1e-6)


def test_saved_model(size, tmp_path):
    model = make_model(size)
    export(model, size, tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    assert_same(loaded.serve, model, size)


@only_on("torch")
def test_onnx(size, tmp_path):
    import onnxruntime

    model = make_model(size)
    export(model, size, tmp_path / "model.onnx", format="onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    name = session.get_inputs()[0].name
    assert_same(lambda x: session.run(None, {name: x}), model, size)


@only_on("torch")
def test_torch_jit_trace(size):
    import torch

    model = make_model(size)
    traced = torch.jit.trace(model, torch.ones(2, 4, 4, 3))
    assert_same(lambda x: traced(torch.tensor(x)), model, size)


@only_on("torch")
def test_torch_export(size):
    import torch

    model, x = make_model(size), torch.ones(2, 4, size or 6, 3)
    shapes = torch.export.ShapesCollection()
    shapes[x] = dict.fromkeys(range(3), torch.export.Dim.AUTO)
    program = torch.export.export(model, (x,), dynamic_shapes=shapes).module()
    assert_same(lambda x: program(torch.tensor(x)), model, size)
