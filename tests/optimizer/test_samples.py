"""A batch goes through a chain a sample at a time, unless an op mixes samples."""

import numpy as np
import pytest
import tensorflow as tf
from comparing import check, compare, quick
from helpers import Dataset
from keras import layers, ops

pytestmark = pytest.mark.once

# As many samples as channels or rows, so that no size tells the axes apart.
SHAPES = {"channels": (3, 400, 300, 3), "rows": (8, 8, 5600, 3)}
STEPS = {
    "largest of the batch": lambda x: x - tf.reduce_max(x, 0, keepdims=True),
    "largest of a sample": lambda x: x - tf.reduce_max(x, (1, -2), keepdims=True),
    "reversed batch": lambda x: tf.reverse(x, [-4]) + x[::-1],
    "first sample": lambda x: x * x[0] + x[:1],
    "rolled": lambda x: tf.concat([x[1:], x[:1]], 0),
    "an ellipsis for no axis": lambda x: x[..., ::-1, :, :, :],
    "restacked": lambda x: tf.stack(tf.unstack(x, axis=-1)[::-1], 3),
    "transposed": lambda x: tf.reshape(tf.transpose(x, (1, 0, 2, 3)), tf.shape(x)),
    "a value per channel": lambda x: x * tf.reduce_max(x, (1, 2))[:3, 0],
    "a value per row": lambda x: x * tf.reduce_max(x, (1, 2))[:, :1, None, None],
    "flattened": lambda x: tf.reshape(tf.reshape(x, [-1]) * 0.7, tf.shape(x)),
}


def batches(shape, count):
    pixels = np.random.default_rng(0).integers(0, 256, (count, *shape[1:]), "uint8")
    return Dataset.from_tensor_slices(pixels).batch(shape[0])


@pytest.mark.parametrize("shape", quick(SHAPES))
@pytest.mark.parametrize("step", quick(STEPS, 3))
def test_steps_between_two_conversions(step, shape):
    def function(x):
        hsv = STEPS[step](tf.image.rgb_to_hsv(ops.cast(x, "float32")))
        return tf.image.hsv_to_rgb(hsv)

    source = batches(SHAPES[shape], SHAPES[shape][0] + 1)  # The last batch is short.
    check(function, source, "samples", atol=1e-3, rtol=1e-5)


def test_samples_that_are_broadcast_along_another_axis():
    def function(x):
        hsv = tf.image.rgb_to_hsv(ops.cast(x, "float32"))
        return hsv * tf.reduce_max(hsv, 1)

    check(function, batches(SHAPES["rows"], 8), "samples", atol=1e-3, rtol=1e-5)


def test_only_the_picked_samples_are_blurred():
    def make():
        return layers.RandomGaussianBlur((0.5, 0.5), 5)

    summary = compare(make, batches((8, 224, 224, 3), 8), atol=255e-5)
    assert {"samples", "lazy_where"} <= set(summary.fired), summary


def test_a_short_chain_takes_the_whole_batch():
    summary = check(
        lambda x: ops.cast(x, "float32") / 255 - 1, batches(SHAPES["rows"], 8)
    )
    assert ("samples", "it writes too little on the way") in summary.declined


def test_equal_conditionals_get_one_loop():
    def long(x):
        x = tf.image.rgb_to_hsv(x)
        for _ in range(17):
            x = x * 0.7 + 3
        return x

    def function(x):
        x = ops.cast(x, "float32") + 1
        for _ in range(2):
            x = tf.cond(x[0, 0, 0, 0] > 0, lambda x=x: long(x), lambda x=x: -x)
        return x

    summary = check(function, batches(SHAPES["rows"], 8), atol=1e-3)
    assert summary.fired.count("samples") == 1, summary
