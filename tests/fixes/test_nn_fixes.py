"""The fixes in `_fixes.nn` give the right values."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fix_helpers import IMAGES, X, batched, op_named, without_sizes
from helpers import foreign_only, mapped
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core


def test_statistics_of_integers_are_not_rounded():
    pixels = np.uint8([[0, 200], [1, 255]])

    def standardize(x):
        mean, variance = ops.moments(x, [0])
        return mean, variance, ops.batch_normalization(x, mean, variance, -1, epsilon=0)

    expected = pixels.mean(0), pixels.var(0), [[-1, -1], [1, 1]]
    for one, other in zip(batched(standardize, pixels), expected, strict=True):
        assert_allclose(one, np.float32(other), rtol=1e-5, strict=True)


def test_unfold():
    unfold = op_named("unfold")
    padded = np.pad(IMAGES, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), axis=(2, 3))
    windows = windows[:, :, ::2, ::2, ::2].transpose(0, 1, 4, 5, 2, 3)
    actual = batched(lambda x: unfold(x, 2, (2, 1), padding=1, stride=2), IMAGES)
    assert_array_equal(actual, windows.reshape(3, 8 * 2 * 2, -1))


def test_batch_normalization_with_statistics_of_unknown_size():
    def standardize(x, mean, variance):
        return ops.batch_normalization(x, mean, variance, axis=0, epsilon=0)

    actual = without_sizes(standardize, X, X.mean(1), X.var(1))
    assert_allclose(actual.T, (X.T - X.mean(1)) / X.std(1), atol=1e-5)


def test_glu_of_an_unknown_size():
    expected = X[:, :2] / (1 + np.exp(-X[:, 2:]))
    assert_allclose(without_sizes(ops.glu, X), expected, rtol=1e-5)


def test_attention_shares_keys_among_an_unknown_number_of_heads():
    keys = IMAGES[:, :, :2]
    actual = without_sizes(ops.dot_product_attention, IMAGES, keys, keys)
    keys = np.repeat(keys, 3, axis=2)
    assert_allclose(
        actual, mapped(ops.dot_product_attention, (IMAGES, keys, keys)), 1e-5
    )


@foreign_only
def test_blocks_stay_within_their_channel():
    to_depth, to_space = op_named("space_to_depth"), op_named("depth_to_space")
    blocks = IMAGES.reshape(3, 8, 3, 2, 1, 2).transpose(0, 1, 3, 5, 2, 4)
    deep = blocks.reshape(3, 32, 3, 1)
    assert_array_equal(
        without_sizes(lambda x: to_depth(x, 2, "channels_first"), IMAGES), deep
    )
    assert_array_equal(
        without_sizes(lambda x: to_space(x, 2, "channels_first"), deep), IMAGES
    )


def test_fold_undoes_unfold_with_unknown_channels():
    fold = op_named("fold")
    patches = mapped(lambda x: ops.unfold(x, 2, stride=2), IMAGES)
    actual = without_sizes(lambda x: fold(x, (6, 2), 2, stride=2), patches)
    assert_array_equal(actual, IMAGES)


def test_conv_transpose_with_the_channels_first():
    def upsample(x):
        return ops.conv_transpose(x, kernel, 2, data_format="channels_first")

    kernel = np.ones((2, 2, 1, 8), "float32")
    expected = IMAGES.sum(1, keepdims=True).repeat(2, axis=2).repeat(2, axis=3)
    assert_allclose(batched(upsample, IMAGES), expected, rtol=1e-5, strict=True)


@foreign_only
def test_a_nan_spreads_along_the_axis_of_a_softmax():
    actual = mapped(ops.softmax, np.float32([[0, np.nan], [1, 1]]))
    assert_array_equal(actual, [[np.nan, np.nan], [0.5, 0.5]])


@pytest.mark.parametrize(
    "kind", ["Conv1D", "Conv2D", "DepthwiseConv2D", "SeparableConv2D"]
)
def test_convolutions_have_their_channels_last_whatever_the_machine_has(kind):
    """Keras keeps them first if it sees a GPU, but a pipeline runs on the CPU."""
    sizes = (3,) if "Depthwise" in kind else (2, 3)
    layer = getattr(keras.layers, kind)(*sizes, data_format="channels_first")
    x = np.ones((1, 3, 5) if kind == "Conv1D" else (1, 3, 5, 5), "float32")
    graph = tf.data.Dataset.from_tensors(x).map(layer)._map_func.function.graph
    convolutions = [op for op in graph.get_operations() if "Conv" in op.type]
    assert {op.get_attr("data_format") for op in convolutions} == {b"NHWC"}
