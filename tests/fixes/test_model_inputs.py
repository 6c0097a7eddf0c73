"""Integers that the `Input` of a model cannot hold."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import mapped
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core
SMALL, LARGE = np.int64([[3, 2**24]]), np.int64([[3, 2**32 + 1]])


class LastDigit(keras.Layer):
    def call(self, ids):
        return ids % 10


def functional(dtype=None):
    ids = keras.Input((2,), dtype=dtype)
    return keras.Model(ids, LastDigit()(ids))


MODELS = {
    "own layer": lambda: keras.Sequential([LastDigit()]),
    "lambda": lambda: keras.Sequential([layers.Lambda(lambda ids: ids % 10)]),
    "behind another": lambda: keras.Sequential([layers.Flatten(), LastDigit()]),
    "default input": functional,
    "int32 input": lambda: functional("int32"),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_id_is_right_or_refused(make):
    model = make()
    assert_array_equal(mapped(model, SMALL), SMALL % 10)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"dtype=.?'int64"):
        mapped(model, LARGE)


def test_int32_id_for_an_embedding_is_refused():
    model = keras.Sequential([layers.Embedding(2**24 + 2, 1, "zeros")])
    with pytest.raises(tf.errors.InvalidArgumentError, match="int32 input to float32"):
        mapped(model, np.int32([[2**24 + 1]]))


def test_ragged_ids_are_refused():
    ids = keras.Input((None,), dtype="int32")
    model = keras.Model(ids, layers.Identity()(ids))
    with pytest.raises(tf.errors.InvalidArgumentError, match="int64 input to int32"):
        mapped(model, tf.ragged.constant([[2**32 + 1], []], tf.int64))


def test_both_ways_out_work():
    model = keras.Sequential([keras.Input((2,), dtype="int64"), LastDigit()])
    assert_array_equal(mapped(model, LARGE), LARGE % 10)
    model = functional()
    rounded = mapped(lambda ids: model(ops.cast(ids, "float32")), LARGE)
    assert_array_equal(rounded, np.float32(LARGE) % 10)


@pytest.mark.parametrize("make", [lambda: layers.Dense(1), lambda: layers.Rescaling(2)])
def test_quantity_is_rounded(make):
    counts = keras.Input((2,))
    model = keras.Model(counts, make()(counts))
    assert_allclose(mapped(model, LARGE), mapped(model, np.float32(LARGE)), rtol=1e-6)
