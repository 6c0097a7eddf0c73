"""Blurring and sharpening, as sums of shifted rows."""

from collections.abc import Sequence

import tensorflow as tf

from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Node, Value
from keras_tfdata_patch._optimizer.passes import depthwise
from keras_tfdata_patch._optimizer.passes.late_casts import bytes_of
from keras_tfdata_patch._optimizer.writing import fence

# XLA's time to compile grows with the terms of a sum.
_MOST_TAPS = 25
_FEW_TAPS = 9
_ROUNDING = 2**-20


def lower_depthwise(node: Node, editor: Editor) -> Sequence[Value] | None:
    if (padding := depthwise.image_filter_padding(node)) is None:
        return None
    height, width = node.inputs[1].shape[:2]
    if not (height and width) or max(height, width) > _MOST_TAPS:
        return None
    editor.rewrites["lowered DepthwiseConv2dNative"] += 1
    images, kernel = node.inputs
    return editor.call(_filter, bytes_of(images) or images, kernel, padding=padding)


def _filter(images: Tensor, kernel: Tensor, padding: str) -> Tensor:
    height, width = kernel.shape[:2]
    if height * width <= _FEW_TAPS or 1 in (height, width):
        return _convolve(images, [kernel], padding)
    # A Gaussian is a column times a row. That is looked for as the graph runs,
    # because the kernel is often drawn, and there are many ways to compute it.
    column, row = tf.reduce_sum(kernel, 1, True), tf.reduce_sum(kernel, 0, True)
    row = row / tf.reduce_sum(row, 1, True)
    error = tf.reduce_sum(tf.abs(column * row - kernel), (0, 1))
    is_separable = error <= _ROUNDING * tf.reduce_sum(tf.abs(kernel), (0, 1))
    return tf.cond(
        tf.reduce_all(is_separable),
        lambda: _convolve(images, [row, column], padding),
        lambda: tf.nn.depthwise_conv2d(
            tf.cast(images, kernel.dtype), kernel, (1, 1, 1, 1), padding
        ),
    )


def _convolve(images: Tensor, kernels: list[Tensor], padding: str) -> Tensor:
    batch, height, width, channels = images.shape
    # A row of `width * channels` fills XLA's vectors, and a pixel does not.
    rows = tf.reshape(images, (batch, height, width * channels))
    if padding == "SAME":
        tall, wide = (max(k.shape[axis] for k in kernels) for axis in (0, 1))
        across = (wide - 1) // 2 * channels, wide // 2 * channels
        rows = tf.pad(fence(rows), ((0, 0), ((tall - 1) // 2, tall // 2), across))
    for kernel in kernels:
        rows = _sum_of_shifts(rows, kernel)
    # XLA would not vectorise the sum, if it fused it with what works on pixels.
    return tf.reshape(fence(rows), (batch, rows.shape[1], -1, channels))


def _sum_of_shifts(rows: Tensor, kernel: Tensor) -> Tensor:
    tall, wide, channels, _ = kernel.shape
    height, width = rows.shape[1] - tall + 1, rows.shape[2] // channels - wide + 1
    # Without a fence, what made the rows would be computed again for each tap.
    rows = tf.cast(fence(rows), kernel.dtype)
    weights = fence(tf.tile(tf.reshape(kernel, (tall * wide, channels)), (1, width)))
    terms = [
        rows[:, y : y + height, x * channels : (x + width) * channels]
        * weights[y * wide + x]
        for y in range(tall)
        for x in range(wide)
    ]
    return sum(terms[1:], terms[0])
