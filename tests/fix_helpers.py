"""What the tests of the fixes share."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, to_numpy
from keras import ops
from numpy.testing import assert_array_equal

X = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
IMAGES = np.random.default_rng(1).uniform(size=(3, 8, 6, 2)).astype("float32")


def batched(fn, *arrays):
    """What a map makes of arrays whose leading dimension it does not know."""
    batches = [Dataset.from_tensor_slices(x).batch(len(x)) for x in arrays]
    return to_numpy(Dataset.zip(*batches).map(fn).get_single_element())


def op_named(name):
    if not hasattr(ops, name):
        pytest.skip(f"Keras {keras.__version__} has no `{name}`")
    return getattr(ops, name)


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        assert_array_equal(one, other, strict=True)


def of_unknown_length(sequences):
    """One batch, with a static size, in which the number of steps is unknown."""
    rows = Dataset.from_tensor_slices(sequences)
    return rows.map(
        lambda x: tf.compat.v1.placeholder_with_default(x, [None, *x.shape[1:]])
    ).batch(len(sequences), drop_remainder=True)


def without_sizes(fn, *arrays):
    """What a map makes of arrays of which it knows only the ranks."""

    @tf.autograph.experimental.do_not_convert
    def call(*tensors):
        forget = tf.compat.v1.placeholder_with_default
        return fn(*(forget(x, [None] * x.shape.rank) for x in tensors))

    return to_numpy(Dataset.from_tensors(arrays).map(call).get_single_element())
