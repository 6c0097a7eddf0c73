"""Conversions to and from HSV, in the steps of TensorFlow's kernels, on vectors."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._optimizer import trials
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Node, Value
from keras_tfdata_patch._optimizer.writing import fence

_EDGES = (0.0, -0.0, 0.5, 1.0, -1.0, 255.0, 3e38, np.inf, -np.inf, np.nan)


def spell_out(node: Node, editor: Editor) -> Sequence[Value] | None:
    if node.type not in _STEPS:
        return None
    (images,) = node.inputs
    if not images.is_large or images.dtype != tf.float32:
        return None
    if editor.exact and not _is_exact(node.type):
        return None
    editor.rewrites[f"{node.type} on vectors"] += 1
    return editor.call(_STEPS[node.type], images)


@functools.cache
def _is_exact(op_type: str) -> bool:
    edges = np.array([*itertools.product(_EDGES, repeat=3)], "float32")
    pixels = np.concatenate([edges, trials.noise(1001, 3), edges])
    kernel = getattr(tf.raw_ops, op_type)
    return trials.agree(lambda x: kernel(images=x), _STEPS[op_type], [pixels])


def _larger(x: Tensor, y: Tensor) -> Tensor:
    """As the processor's instruction, which takes `y` at a tie and at a NaN."""
    return tf.where(x > y, x, y)


def _smaller(x: Tensor, y: Tensor) -> Tensor:
    return tf.where(x < y, x, y)


def _to_hsv(images: Tensor) -> Tensor:
    red, green, blue = channels = tf.unstack(images, axis=-1)
    value = functools.reduce(_larger, channels)
    spread = value - functools.reduce(_smaller, channels)
    saturation = tf.where(value > 0, spread / value, 0.0)
    scale = 1 / spread * (1 / 6)
    hue = tf.where(
        tf.equal(green, value),
        scale * (blue - red) + 2 / 6,
        scale * (red - green) + 4 / 6,
    )
    hue = tf.where(tf.equal(red, value), scale * (green - blue), hue)
    hue = tf.where(spread > 0, hue, 0.0)
    return tf.stack([tf.where(hue < 0, hue + 1, hue), saturation, value], axis=-1)


def _to_rgb(images: Tensor) -> Tensor:
    # With what made the channels, the loop would be too long for XLA to vectorise.
    hue, saturation, value = (fence(x)[..., None] for x in tf.unstack(images, axis=-1))
    # Red rises away from its centre, and green and blue fall away from theirs.
    centres, signs, offsets = np.array([[3, 2, 4], [1, -1, -1], [-1, 2, 2]], "float32")
    share = _smaller(1.0, _larger(0.0, tf.abs(hue * 6 - centres) * signs + offsets))
    return (1 - saturation + saturation * share) * value


_STEPS = {"HSVToRGB": _to_rgb, "RGBToHSV": _to_hsv}
