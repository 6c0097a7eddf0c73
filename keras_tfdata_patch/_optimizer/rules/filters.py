"""Blurring and sharpening.

TensorFlow's kernel works on vectors of channels, and pays per pixel and tap to fill
them.
"""

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import FEW_CHANNELS, Node
from keras_tfdata_patch._optimizer.rules.late_casts import bytes_of
from keras_tfdata_patch._optimizer.writing import fence

# XLA's time to compile grows with the terms of a sum.
_MOST_TAPS = 25
_FEW_TAPS = 9
_ROUNDING = 2**-20


def _padding(node: Node) -> str | Declined:
    """The padding, if `node` filters each channel of images with stride 1."""
    images, kernel = node.inputs
    steps = {*node.attrs["strides"].list.i, *node.attrs["dilations"].list.i}
    padding = node.attrs["padding"].s.decode()
    if not images.may_be_large or images.dtype != tf.float32:
        return Declined("the images are not large and float32")
    if (
        node.attrs["data_format"].s != b"NHWC"
        or not 0 < (images.shape[-1] or 0) <= FEW_CHANNELS
    ):
        return Declined("the last axis does not hold a few channels")
    if kernel.shape.rank != 4 or kernel.shape[2:] != (images.shape[-1], 1):
        return Declined("it does not have one filter for each channel")
    if steps != {1} or padding not in ("SAME", "VALID"):
        return Declined("it has strides, dilations or a padding of its own")
    return padding


def is_small(node: Node) -> bool:
    """Whether `node` filters images of static size, with few taps along each axis."""
    if node.type != "DepthwiseConv2dNative" or isinstance(_padding(node), Declined):
        return False
    images, kernel = node.inputs
    return bool(images.size and kernel.size) and max(kernel.shape[:2]) <= _MOST_TAPS


@rule("DepthwiseConv2dNative")
def add_shifted_rows(node: Node, editor: Editor) -> Outcome:
    if isinstance(padding := _padding(node), Declined):
        return padding
    images, kernel = node.inputs
    if not is_small(node):
        return Declined("the filter is large, or a size is unknown")
    return editor.call(_filter, bytes_of(images) or images, kernel, padding=padding)


@rule("DepthwiseConv2dNative")
def one_axis_at_a_time(node: Node, editor: Editor) -> Outcome:
    if isinstance(padding := _padding(node), Declined):
        return padding
    if node.trusted or 1 in node.inputs[1].shape[:2]:
        return Declined("the filter has one axis")
    return editor.call(_in_turn, *node.inputs, padding=padding)


def _factors(kernel: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Whether the kernel is a row times a column, as a Gaussian is, and those two.

    That is looked for as the graph runs, because the kernel is often drawn, and
    there are many ways to compute it.
    """
    column, row = tf.reduce_sum(kernel, 1, True), tf.reduce_sum(kernel, 0, True)
    row = row / tf.reduce_sum(row, 1, True)
    error = tf.reduce_sum(tf.abs(column * row - kernel), (0, 1))
    is_separable = error <= _ROUNDING * tf.reduce_sum(tf.abs(kernel), (0, 1))
    return tf.reduce_all(is_separable), [row, column]


def _depthwise(images: Tensor, kernels: list[Tensor], padding: str) -> Tensor:
    images = tf.cast(images, kernels[0].dtype)
    for kernel in kernels:
        images = tf.nn.depthwise_conv2d(images, kernel, (1, 1, 1, 1), padding)
    return images


def _in_turn(images: Tensor, kernel: Tensor, padding: str) -> Tensor:
    is_separable, factors = _factors(kernel)
    return tf.cond(
        is_separable,
        lambda: _depthwise(images, factors, padding),
        lambda: _depthwise(images, [kernel], padding),
    )


def _filter(images: Tensor, kernel: Tensor, padding: str) -> Tensor:
    height, width = kernel.shape[:2]
    if height * width <= _FEW_TAPS or 1 in (height, width):
        return _convolve(images, [kernel], padding)
    is_separable, factors = _factors(kernel)
    return tf.cond(
        is_separable,
        lambda: _convolve(images, factors, padding),
        lambda: _depthwise(images, [kernel], padding),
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
