"""Fills the vectors of TensorFlow's depthwise convolution."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._optimizer import trials
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Node, Value

# The kernel works on vectors of channels, and pays per pixel and tap to fill them.
_FEW_CHANNELS = 4
_ROWS_TRIED = 16
#: For a filter whose size is drawn.
_SIDE_TRIED = 13


def image_filter_padding(node: Node) -> str | None:
    """The padding, if `node` filters each channel of large images with stride 1."""
    if node.type != "DepthwiseConv2dNative":
        return None
    images, kernel = node.inputs
    steps = {*node.attrs["strides"].list.i, *node.attrs["dilations"].list.i}
    padding = node.attrs["padding"].s.decode()
    is_filter = (
        images.is_large
        and images.dtype == tf.float32
        and images.shape[-1] <= _FEW_CHANNELS
        and node.attrs["data_format"].s == b"NHWC"
        and kernel.shape.rank == 4
        and kernel.shape[-1] == 1
        and steps == {1}
    )
    return padding if is_filter and padding in ("SAME", "VALID") else None


def batch_as_channels(node: Node, editor: Editor) -> Sequence[Value] | None:
    padding = image_filter_padding(node)
    if padding is None or node.inputs[0].shape[0] == 1:
        return None
    images, kernel = (tuple(value.shape) for value in node.inputs)
    if editor.exact and not _is_exact(images, kernel, padding):
        return None
    editor.rewrites["a batch filtered as the channels of one image"] += 1
    return editor.call(_filter_as_one_image, *node.inputs, padding=padding)


@functools.lru_cache
def _is_exact(images: tuple[int, ...], kernel: tuple[int, ...], padding: str) -> bool:
    """Each output should be the same sum in the same order, by the same kernel."""
    sides = zip(kernel, images[1:3], strict=False)
    kernel = *(n or min(_SIDE_TRIED, most) for n, most in sides), images[3], 1
    rows = min(images[1], kernel[0] + _ROWS_TRIED)
    return trials.agree(
        lambda x, y: tf.nn.depthwise_conv2d(x, y, (1, 1, 1, 1), padding),
        lambda x, y: _filter_as_one_image(x, y, padding),
        (trials.noise(images[0], rows, *images[2:]), trials.noise(*kernel)),
    )


def _filter_as_one_image(images: Tensor, kernel: Tensor, padding: str) -> Tensor:
    batch, height, width, channels = images.shape
    wide = tf.transpose(images, (1, 2, 0, 3))
    wide = tf.reshape(wide, (1, height, width, batch * channels))
    kernels = tf.tile(kernel, (1, 1, batch, 1))
    wide = tf.nn.depthwise_conv2d(wide, kernels, (1, 1, 1, 1), padding)
    if padding == "VALID":
        height, width = tf.unstack(tf.shape(wide)[1:3])
    wide = tf.reshape(wide, (height, width, batch, channels))
    return tf.transpose(wide, (2, 0, 1, 3))
