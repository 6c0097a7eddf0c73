"""Conversions between colour spaces."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core.types import Tensor
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Node, Value

_FEW_CHANNELS = 4


def lower_hsv(node: Node, editor: Editor) -> Sequence[Value] | None:
    if node.type not in ("HSVToRGB", "RGBToHSV"):
        return None
    (images,) = node.inputs
    if not images.is_large or images.dtype not in (tf.float32, tf.float64):
        return None
    editor.rewrites[f"lowered {node.type}"] += 1
    return editor.call(_to_hsv if node.type == "RGBToHSV" else _to_rgb, images)


def _to_hsv(images: Tensor) -> Tensor:
    red, green, blue = tf.unstack(images, axis=-1)
    value = tf.maximum(tf.maximum(red, green), blue)
    spread = value - tf.minimum(tf.minimum(red, green), blue)
    zero = tf.zeros((), images.dtype)
    saturation = tf.where(value > 0, spread / value, zero)
    scale = 1 / spread * (1 / 6)
    hue = tf.where(
        red == value,
        scale * (green - blue),
        tf.where(
            green == value, scale * (blue - red) + 2 / 6, scale * (red - green) + 4 / 6
        ),
    )
    hue = tf.where(spread > 0, hue, zero)
    return tf.stack([tf.where(hue < 0, hue + 1, hue), saturation, value], axis=-1)


def _to_rgb(images: Tensor) -> Tensor:
    hue, saturation, value = (x[..., None] for x in tf.unstack(images, axis=-1))
    # Red falls away from its centre, and green and blue rise towards theirs.
    centres, signs, offsets = np.array([[3, 2, 4], [1, -1, -1], [-1, 2, 2]])
    share = tf.clip_by_value(tf.abs(hue * 6 - centres) * signs + offsets, 0, 1)
    return (1 - saturation + saturation * share) * value


def lower_channel_product(node: Node, editor: Editor) -> Sequence[Value] | None:
    """For a product of pixels and a tiny matrix, as in a conversion to grey."""
    if node.type not in ("BatchMatMulV2", "MatMul"):
        return None
    pixels, matrix = node.inputs
    flags = ("adj_x", "adj_y", "transpose_a", "transpose_b")
    if (
        any(name in node.attrs and node.attrs[name].b for name in flags)
        or not (pixels.is_large and pixels.dtype == tf.float32)
        or not (matrix.size and matrix.shape.rank == 2)
        or max(matrix.shape) > _FEW_CHANNELS
    ):
        return None
    # `tensordot` flattens the pixels, which would hide their rows from XLA.
    flattening = pixels.made_by("Reshape")
    if flattening and flattening.inputs[0].size:
        if flattening.inputs[0].shape[-1:] == pixels.shape[-1:]:
            pixels = flattening.inputs[0]
    editor.rewrites["lowered a product over channels"] += 1
    return editor.call(_mix, pixels, matrix, shape=tuple(node.outputs[0].shape))


def _mix(pixels: Tensor, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    terms = [pixels[..., n : n + 1] * row for n, row in enumerate(tf.unstack(matrix))]
    return tf.reshape(sum(terms[1:], terms[0]), shape)
