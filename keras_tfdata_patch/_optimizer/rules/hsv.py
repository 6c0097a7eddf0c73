"""Conversions to and from HSV, in the steps of TensorFlow's kernels, on vectors."""

import functools

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import Node
from keras_tfdata_patch._optimizer.writing import fence


@rule("HSVToRGB", "RGBToHSV")
def convert_on_vectors(node: Node, editor: Editor) -> Outcome:
    (images,) = node.inputs
    if not images.is_large or images.dtype != tf.float32:
        return Declined("the images are not large, float32 and of static shape")
    return editor.call(_to_rgb if node.type == "HSVToRGB" else _to_hsv, images)


def _larger(x: Tensor, y: Tensor) -> Tensor:
    """Returns the maximum as the processor does: `y` at a tie and at a NaN."""
    return tf.where(x > y, x, y)


def _smaller(x: Tensor, y: Tensor) -> Tensor:
    return tf.where(x < y, x, y)


def _to_hsv(images: Tensor) -> Tensor:
    red, green, blue = channels = tf.unstack(images, axis=-1)
    value = functools.reduce(_larger, channels)
    # The instruction makes zero of a subnormal number, which `where` passes on.
    value = tf.where(tf.equal(value, 0), value * 0, value)
    spread = value - functools.reduce(_smaller, channels)
    saturation = tf.where(value > 0, spread / value, 0.0)
    is_red, is_green = tf.equal(red, value), tf.equal(green, value)
    turn = tf.where(is_red, green - blue, tf.where(is_green, blue - red, red - green))
    start = tf.where(is_red, -0.0, tf.where(is_green, 2 / 6, 4 / 6))
    hue = 1 / spread * (1 / 6) * turn + start
    hue = tf.where(spread > 0, hue, 0.0)
    return tf.stack([tf.where(hue < 0, hue + 1, hue), saturation, value], axis=-1)


def _to_rgb(images: Tensor) -> Tensor:
    # With what made the channels, the loop would be too long for XLA to vectorise.
    hue, saturation, value = map(fence, tf.unstack(images, axis=-1))
    # Red rises away from its centre, and green and blue fall away from theirs.
    red, green, blue = (tf.abs(hue * 6 - centre) for centre in (3, 2, 4))
    shares = (_smaller(1.0, _larger(0.0, x)) for x in (red - 1, 2 - green, 2 - blue))
    return tf.stack([(1 - saturation + saturation * x) * value for x in shares], -1)
