"""Faults in the functions for neural networks."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import (
    arguments_of,
    as_tensor,
    is_static,
    shape_of,
)
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators.dtypes import promoted
from keras_tfdata_patch._patching import Function


@fixes("nn", "batch_normalization")
def _batch_normalization(original: Function, *args: Any) -> Any:
    """Keras reshapes to a static size, and computes in the dtype of the input."""
    given = arguments_of(original, *args)
    x = as_tensor(given["x"])
    names = [n for n in ("mean", "variance", "offset", "scale") if given[n] is not None]
    if native.is_foreign or x.dtype.is_integer:
        x, _, *values = promoted(x, 1.0, *map(given.get, names))
        given |= zip(names, values, strict=True)
    if given["axis"] != -1:
        shape = [1] * x.shape.rank
        shape[given["axis"]] = -1
        given |= {name: tf.reshape(given[name], shape) for name in names}
    return original(**given | {"x": x, "axis": -1})


@fixes("nn", "conv", "conv_transpose", "depthwise_conv", "separable_conv")
def _convolution(original: Function, *args: Any) -> Any:
    """TensorFlow needs inputs in the kernel's dtype, and on a CPU the channels last.

    Keras moves the channels only if the machine has no GPU, wherever the op runs.
    """
    given = arguments_of(original, *args)
    names = [name for name in given if name == "inputs" or name.endswith("kernel")]
    given |= zip(names, promoted(*map(given.get, names)), strict=True)
    data_format = given["data_format"] or keras.config.image_data_format()
    if data_format != "channels_first" or not context.in_pipeline():
        return original(**given)
    spatial = range(2, len(given["inputs"].shape))
    inputs = tf.transpose(given["inputs"], [0, *spatial, 1])
    outputs = original(**given | {"inputs": inputs, "data_format": "channels_last"})
    return tf.transpose(outputs, [0, spatial[-1], *(axis - 1 for axis in spatial)])


@fixes("nn", "softmax", changes_results=True)
def _softmax(original: Function, x: TensorLike, axis: Any) -> Any:
    """TensorFlow's kernel gives 0 for the numbers beside a NaN."""
    x = as_tensor(x)
    if x.dtype.is_floating:
        missing = tf.reduce_any(tf.math.is_nan(x), axis, keepdims=True)
        x = tf.where(missing, tf.cast(math.nan, x.dtype), x)
    return original(x, axis)


@fixes("nn", "glu")
def _glu(original: Function, x: TensorLike, axis: int) -> Any:
    """Keras tests the size with a Python `if`."""
    x = as_tensor(x)
    if x.shape[axis] is not None:
        return original(x, axis)
    values, gates = tf.split(x, 2, axis)
    return values * tf.sigmoid(gates)


@fixes("nn", "dot_product_attention")
def _attention(
    original: Function,
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    *args: Any,
) -> Any:
    """Keras shares keys among a group of heads only if their number is static."""
    query, key, value = map(as_tensor, (query, key, value))
    if query.shape.rank == 4 and None in (query.shape[2], key.shape[2]):
        groups = tf.shape(query)[2] // tf.shape(key)[2]
        key, value = (tf.repeat(x, groups, axis=2) for x in (key, value))
    return original(query, key, value, *args)


@fixes("nn", "depth_to_space", "space_to_depth", changes_results=True)
def _blocks_within_channels(
    original: Function, x: TensorLike, block_size: int, data_format: str
) -> Any:
    """With channels first, the other backends keep each channel's block together."""
    if data_format == "channels_last":
        return original(x, block_size, data_format)
    x = as_tensor(x)
    depth = block_size**2 if original.__name__ == "depth_to_space" else 1
    return _channel_by_channel(lambda x: original(x, block_size, data_format), x, depth)


@fixes("nn", "fold")
def _fold(
    original: Function, x: TensorLike, output_size: Any, kernel_size: Any, *args: Any
) -> Any:
    """Keras divides the static number of channels."""

    def fold(x: Tensor) -> Tensor:
        return original(x, output_size, kernel_size, *args)

    x = as_tensor(x)
    if x.shape.rank != 3 or x.shape[1] is not None:
        return fold(x)
    return _channel_by_channel(fold, x, int(np.broadcast_to(kernel_size, 2).prod()))


def _channel_by_channel(function: Function, x: Tensor, depth: int) -> Tensor:
    """Applies `function` to each run of `depth` channels as to an image of its own."""
    batch, channels, *rest = shape_of(x)
    runs = channels // depth
    y = function(tf.reshape(x, [batch * runs, depth, *rest]))
    _, new_depth, *rest = shape_of(y)
    return tf.reshape(y, [batch, runs * new_depth, *rest])


@fixes("nn", "unfold")
def _unfold(
    original: Function,
    input: TensorLike,
    kernel_size: Any,
    dilation: Any,
    padding: Any,
    stride: Any,
) -> Any:
    """Keras reshapes to a static shape."""
    if is_static(as_tensor(input)):
        return original(input, kernel_size, dilation, padding, stride)
    window, rates, margins, strides = (
        np.broadcast_to(pair, 2).tolist()
        for pair in (kernel_size, dilation, padding, stride)
    )
    images = tf.transpose(input, [0, 2, 3, 1])
    images = tf.pad(images, [[margin] * 2 for margin in (0, *margins, 0)])
    patches = tf.image.extract_patches(
        images, [1, *window, 1], [1, *strides, 1], [1, *rates, 1], "VALID"
    )
    batch, height, width, depth = shape_of(patches)
    patches = tf.reshape(
        patches, (batch, height * width, math.prod(window), shape_of(images)[-1])
    )
    return tf.reshape(
        tf.transpose(patches, [0, 3, 2, 1]), (batch, depth, height * width)
    )
