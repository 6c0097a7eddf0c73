"""Blurring and sharpening, as sums of shifted rows."""

from collections.abc import Sequence

import tensorflow as tf

from keras_tfdata_patch._core.types import Tensor
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Node, Value
from keras_tfdata_patch._optimizer.passes import depthwise
from keras_tfdata_patch._optimizer.writing import fence

# XLA's time to compile grows with the terms of a sum.
_MOST_TAPS = 25
_FEW_TAPS = 9
_ROUNDING = 2**-20


def lower_depthwise(node: Node, editor: Editor) -> Sequence[Value] | None:
    if (padding := depthwise.image_filter_padding(node)) is None:
        return None
    editor.rewrites["lowered DepthwiseConv2dNative"] += 1
    return editor.call(_filter, *node.inputs, padding=padding)


def _filter(images: Tensor, kernel: Tensor, padding: str) -> Tensor:
    height, width = kernel.shape[:2]
    if height and width and (height * width <= _FEW_TAPS or 1 in (height, width)):
        return _convolve(images, kernel, padding)
    # A Gaussian is a column times a row. That is looked for as the graph runs,
    # because the kernel is often drawn, and there are many ways to compute it.
    column, row = tf.reduce_sum(kernel, 1, True), tf.reduce_sum(kernel, 0, True)
    row = row / tf.reduce_sum(row, 1, True)
    error = tf.reduce_sum(tf.abs(column * row - kernel), (0, 1))
    is_separable = error <= _ROUNDING * tf.reduce_sum(tf.abs(kernel), (0, 1))
    return tf.cond(
        tf.reduce_all(is_separable),
        lambda: _convolve(_convolve(images, column, padding), row, padding),
        lambda: _convolve(images, kernel, padding),
    )


def _convolve(images: Tensor, kernel: Tensor, padding: str) -> Tensor:
    tall, wide = kernel.shape[:2]
    if not (tall and wide and images.shape.is_fully_defined()) or (
        tall * wide > _MOST_TAPS
    ):
        result = tf.nn.depthwise_conv2d(images, kernel, (1, 1, 1, 1), padding)
        return tf.ensure_shape(result, images.shape) if padding == "SAME" else result
    batch, height, width, channels = images.shape
    # A row of `width * channels` fills XLA's vectors, and a pixel does not.
    rows = tf.reshape(images, (batch, height, width * channels))
    if padding == "SAME":
        across = (wide - 1) // 2 * channels, wide // 2 * channels
        rows = tf.pad(rows, ((0, 0), ((tall - 1) // 2, tall // 2), across))
    else:
        height, width = height - tall + 1, width - wide + 1
    # Without a fence, what made the rows would be computed again for each tap.
    rows = fence(rows)
    weights = fence(tf.tile(tf.reshape(kernel, (tall * wide, channels)), (1, width)))
    terms = [
        rows[:, y : y + height, x * channels : (x + width) * channels]
        * weights[y * wide + x]
        for y in range(tall)
        for x in range(wide)
    ]
    result = tf.reshape(sum(terms[1:], terms[0]), (batch, height, width, channels))
    return result
