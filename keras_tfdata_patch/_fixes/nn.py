"""Faults in the functions for neural networks."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core.types import TensorLike
from keras_tfdata_patch._fixes.common import as_tensor, is_static, shape_of
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._patching import Function


@fixes("nn", "batch_normalization", "moments", changes_results=True)
def _in_floats(original: Function, x: TensorLike, *args: Any, **kwargs: Any) -> Any:
    """Keras computes in the dtype of the input, even if that is an integer."""
    if as_tensor(x).dtype.is_integer:
        x = tf.cast(x, keras.config.floatx())
    return original(x, *args, **kwargs)


@fixes("nn", "unfold")
def _unfold(
    original: Function,
    input: TensorLike,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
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
