"""TensorFlow does not check `set_shape`, so nothing may rely on it unchecked."""

import numpy as np
import pytest
import tensorflow as tf
from comparing import check, quick, traced
from helpers import Dataset
from keras import ops

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
CLAIMED = (96, 128, 3)
SHAPES = [CLAIMED, (128, 96, 3), (100, 130, 3)]


def files(shapes):
    images = (RNG.integers(0, 256, shape, "uint8") for shape in shapes)
    return Dataset.from_tensor_slices([*map(tf.io.serialize_tensor, images)])


def claim(x, shape=CLAIMED):
    x.set_shape(shape)
    return x


def load(data):
    return claim(tf.io.parse_tensor(data, "uint8"))


def augment(x):
    x = tf.image.resize(ops.cast(x, "float32"), CLAIMED[:2])
    x = ops.image.affine_transform(x, np.float32([1, 0, 3, 0, 1, 2, 0, 0]))
    return ops.maximum(x / 7 - np.float32([1, 2, 3]), 1.0)


def in_a_branch(data):
    x = claim(tf.io.parse_tensor(data, "uint8"), (None, None, None))
    return tf.cond(
        tf.size(x) > 0, lambda: augment(claim(x + 1)), lambda: tf.zeros(CLAIMED)
    )


def after_a_side_effect(data):
    x = tf.numpy_function(np.copy, [tf.io.parse_tensor(data, "uint8")], "uint8")
    return augment(claim(x))


@pytest.mark.parametrize(
    "function", quick([lambda x: augment(load(x)), in_a_branch, after_a_side_effect], 2)
)
def test_claim_in_the_function(function):
    check(function, files(SHAPES), "warp_on_vectors")


def test_claim_in_an_earlier_map():
    check(augment, files(SHAPES).map(load), "warp_on_vectors")


def test_the_plain_ops_assume_nothing_of_the_fast_ones():
    """If a short batch were taken to have 8 samples, the reshape would be dropped."""

    def function(x):
        x = ops.cast(x, "float32") * 2
        return tf.reshape(tf.transpose(x, (1, 0, 2, 3)), tf.shape(x)) * 3 + 1

    pixels = RNG.integers(0, 256, (10, 8, 999, 3), "uint8")
    check(function, Dataset.from_tensor_slices(pixels).batch(8), compiled="Mul")


def test_untrue_rank():
    def scale(x):
        x = (ops.cast(x, "float32") / 255 - np.float32([1, 2, 3])) / 7
        return tf.io.serialize_tensor(x)  # An iterator checks the shapes that it gives.

    source = files([CLAIMED, (96, 3), (1, *CLAIMED), ()]).map(load)
    check(scale, source, compiled="RealDiv")


@pytest.mark.parametrize("start", [1, -1])
def test_whole_slice_that_starts_elsewhere_is_an_error(start):
    def function(x):
        return ops.cast(tf.slice(x, (start, 0, 0, 0), (2, *CLAIMED)), "float32") / 7 - 1

    source = Dataset.from_tensor_slices(np.ones((2, *CLAIMED), "uint8")).batch(2)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        list(traced(lambda: function, source))
