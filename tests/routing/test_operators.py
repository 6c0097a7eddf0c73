"""Operators promote natively in a layer, and are TensorFlow's everywhere else."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import foreign_only, mapped
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

import keras_tfdata_patch
from keras_tfdata_patch import _testing
from keras_tfdata_patch._compat import keras_internals

pytestmark = pytest.mark.core
PIXELS = np.uint8([[1, 2, 200]])
MEAN = np.float32([0.5, 1.5, 123.68])


def layer_of(fn, base=keras.Layer, **kwargs):
    class Apply(base):
        def call(self, x):
            return fn(x)

    return Apply(**kwargs)


def assert_as_natively(layer, array):
    _testing.check(layer, (array,), static=True, rtol=1e-6, atol=0, exact_dtypes=True)


@foreign_only
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x / 255.0,
        lambda x: 1.5 - x,
        lambda x: x > 1.5,
        lambda x: (x > 1) * 0.5,
        lambda x: ops.sqrt(x) * x,
        lambda x: x + ops.cast(x, "int32") * 1000,
        lambda x: x - MEAN,
        lambda x: x / MEAN[1],
        lambda x: x == MEAN[1],
        lambda x: x + np.int32([1, 2, 100]),
        lambda x: x + ops.array([1, 2, 100], "int32"),
        lambda x: ops.array(MEAN) - x,
        lambda x: (x > 1) * ops.array(MEAN),
        lambda x: (x > 1) * x,
        lambda x: x & ops.array([1, 256, 255], "int32"),
        lambda x: ops.cast(x, "int32") / 2,
        lambda x: 2 / ops.cast(x, "int32"),
        lambda x: ops.cast(x, "float32") * (ops.shape(x)[0] / 2),
        lambda x: ops.cond(ops.sum(x) > 0, lambda: x - MEAN, lambda: x + MEAN),
    ],
)
def test_operators_in_a_layer_promote_as_they_do_natively(fn):
    assert_as_natively(layer_of(fn), PIXELS)
    assert_as_natively(keras.layers.Lambda(fn, output_shape=(3,)), PIXELS)


@foreign_only
@pytest.mark.parametrize(
    "constant", [lambda: ops.array(MEAN), lambda: MEAN[1], lambda: 1.5]
)
def test_constant_widens_half_precision_as_it_does_natively(constant):
    layer = layer_of(lambda x: x * constant(), dtype="mixed_bfloat16")
    assert_as_natively(layer, np.float32([1, 2, 4]))


@foreign_only
@pytest.mark.parametrize("base", [keras.Layer, keras_tfdata_patch.DataLayer])
def test_float64_array_is_not_truncated_and_counts_as_float32(base):
    weights = np.array([[0.299], [0.587], [0.114]])
    actual = mapped(layer_of(lambda x: x @ weights, base), PIXELS)
    assert_allclose(actual, np.float32(PIXELS @ weights), 1e-6, strict=True)


@foreign_only
def test_variable_promotes_and_is_followed():
    offset = keras.Variable(MEAN)
    dataset = tf.data.Dataset.from_tensors(PIXELS).map(layer_of(lambda x: x - offset))
    offset.assign(MEAN * 2)
    assert_array_equal(dataset.get_single_element(), PIXELS - MEAN * 2, strict=True)


@pytest.mark.parametrize(
    ("element", "constant"),
    [(np.int64(2**53 + 1), np.int32(2)), (np.float64(1), np.float64(2**-40))],
)
def test_64_bit_elements_keep_their_bits(element, constant):
    layer = layer_of(lambda x: x + constant + 1, autocast=False)
    assert_array_equal(mapped(layer, element), element + constant + 1, strict=True)


def test_what_ran_without_the_import_keeps_tensorflows_rules():
    def halve(x):
        return tf.cast(x, tf.int32) / 2

    unconverted = layer_of(halve)
    unconverted._convert_input_args = False
    for fn in halve, unconverted, layer_of(halve, keras_internals.KerasDataLayer):
        assert mapped(fn, PIXELS).dtype == np.float64


def test_tensorflows_own_code_keeps_its_rules_in_a_layer():
    def mean_of_rows(x):  # TensorFlow divides the sums by the counts with `/`.
        return tf.reduce_mean(tf.RaggedTensor.from_row_lengths(x, [2, 1]), axis=1)

    ids = np.int32([1, 2, 2**24 + 1])
    actual = mapped(layer_of(mean_of_rows), ids)
    assert_array_equal(actual, np.float64([1.5, 2**24 + 1]), strict=True)
