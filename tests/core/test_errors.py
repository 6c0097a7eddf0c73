"""Code that a graph cannot run gets an error that says what to write."""

import keras
import numpy as np
import pytest
from helpers import NATIVE, Dataset, foreign_only
from keras import layers

pytestmark = pytest.mark.core
ROWS = Dataset.from_tensors(np.ones((1, 2), "float32"))


def assign_item(x):
    x[0] = 1


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (lambda x: x.astype("int32"), r"no `\.astype`.*keras\.ops\.cast"),
        (lambda x: x.sum(), r"no `\.sum`.*`keras\.ops` function"),
        (lambda x: np.tanh(x), r"`keras\.ops` function instead"),
        (assign_item, r"keras\.ops\.slice_update"),
    ],
)
@pytest.mark.parametrize("in_layer", [False, True])
def test_array_idioms(fn, advice, in_layer):
    with pytest.raises(Exception, match=advice):
        ROWS.map(layers.Lambda(fn) if in_layer else fn)


@foreign_only
@pytest.mark.parametrize("in_layer", [False, True])
def test_raw_backend_call(in_layer):
    library = pytest.importorskip({"jax": "jax.numpy", "torch": "torch"}[NATIVE])

    def fn(x):
        return library.tanh(x)

    with pytest.raises(Exception, match=r"`keras\.ops` function instead"):
        ROWS.map(layers.Lambda(fn) if in_layer else fn)


def test_python_if_inside_call():
    class Gate(layers.Layer):
        def call(self, x):
            return x if keras.ops.sum(x) > 0 else -x

    with pytest.raises(Exception, match=r"keras\.ops\.cond"):
        ROWS.map(Gate())


@foreign_only
def test_wrapped_native_module():
    if NATIVE == "jax":
        layer = layers.JaxLayer(lambda params, inputs: inputs, params={})
    else:
        import torch

        layer = layers.TorchModuleWrapper(torch.nn.Identity())
    with pytest.raises(TypeError, match=r"keras\.ops.*move it into the model"):
        ROWS.map(layer)


def test_unrelated_error_gets_no_advice():
    def fail(x):
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine") as error:
        ROWS.map(layers.Lambda(fail))
    assert "keras_tfdata_patch:" not in str(error.value)


def test_variable_made_from_an_element():
    with pytest.raises(ValueError, match=r"Dataset\.scan"):
        ROWS.map(lambda x: keras.Variable(x) * 2)


def test_seed_of_the_wrong_shape():
    with pytest.raises(ValueError, match="two integers"):
        Dataset.range(2).map(lambda i: keras.random.normal((), seed=i))
