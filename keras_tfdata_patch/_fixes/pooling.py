"""Faults in pooling."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import as_tensor, shape_of
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function


def _pooled(x: Tensor, axis: int, count: int, average: bool) -> Tensor:
    """Reduces `count` windows that together cover one axis."""
    size = shape_of(x)[axis]
    starts = tf.range(count)[:, None] * size // count
    ends = -(-tf.range(1, count + 1)[:, None] * size // count)
    wanted = starts + tf.range(tf.reduce_max(ends - starts))
    # A short window repeats its last entry, which an average must leave out.
    windows = tf.gather(x, tf.minimum(wanted, ends - 1), axis=axis)
    if not average:
        return tf.reduce_max(windows, axis + 1)
    trailing = (..., *[None] * (x.shape.rank - 1 - axis))
    shares = windows / tf.cast(ends - starts, x.dtype)[trailing]
    inside = (wanted < ends)[trailing]
    return tf.reduce_sum(tf.where(inside, shares, tf.zeros_like(shares)), axis + 1)


def _adaptive_pool(
    original: Function, x: Tensor, output_size: Any, data_format: Any
) -> Any:
    """Keras needs static sizes, which is what adaptive pooling is there to make."""
    first = (data_format or keras.config.image_data_format()) == "channels_first"
    axes = range(2, x.shape.rank) if first else range(1, x.shape.rank - 1)
    if all(x.shape[axis] is not None for axis in axes):
        return original(x, output_size, data_format)
    counts = np.broadcast_to(output_size, len(axes)).tolist()
    for axis, count in zip(axes, counts, strict=True):
        shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
        x = _pooled(x, axis, count, average="average" in original.__name__)
        x = tf.ensure_shape(x, shape)
    return x


@fixes("nn", "adaptive_average_pool", "adaptive_max_pool", "average_pool", "max_pool")
def _pool(original: Function, inputs: TensorLike, *args: Any) -> Any:
    """TensorFlow lacks kernels for integers, and its maximum skips a NaN."""

    def pool(x: Tensor) -> Tensor:
        if original.__name__.startswith("adaptive"):
            return _adaptive_pool(original, x, *args)
        return original(x, *args)

    x = as_tensor(inputs)
    if "average" in original.__name__:
        return pool(tf.cast(x, keras.config.floatx()) if x.dtype.is_integer else x)
    if x.dtype.is_integer and x.dtype.size < 4 and x.shape.rank == 5:
        return tf.cast(pool(tf.cast(x, tf.float32)), x.dtype)
    if not (x.dtype.is_floating and native.is_foreign):
        return pool(x)
    missing = pool(tf.cast(tf.math.is_nan(x), x.dtype)) > 0
    return tf.where(missing, tf.cast(math.nan, x.dtype), pool(x))
