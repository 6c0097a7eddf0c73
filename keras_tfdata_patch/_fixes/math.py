"""Faults in the mathematical functions."""

import math
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.registry import fixes, patches
from keras_tfdata_patch._graph_helpers import as_tensor
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function


@fixes("math", "segment_max", "segment_min", "segment_prod", "segment_sum")
def _segments(
    original: Function,
    data: TensorLike,
    segment_ids: TensorLike,
    num_segments: Any,
    sorted: bool,
) -> Any:
    """Keras refuses a number of segments if the ids are sorted.

    TensorFlow also fills an empty segment of a maximum or a minimum with 0 or the
    largest float, where the other backends fill it with infinity.
    """
    if not native.is_foreign or original.__name__ in ("segment_prod", "segment_sum"):
        is_sorted = sorted and num_segments is None
        return original(data, segment_ids, num_segments, is_sorted)
    if num_segments is None:
        num_segments = tf.maximum(tf.reduce_max(tf.cast(segment_ids, tf.int32)), -1) + 1
    result = original(data, segment_ids, num_segments, sorted=False)
    if not result.dtype.is_floating:
        return result
    # A segment that holds nothing but infinities has the same fault.
    sign = -1 if original.__name__ == "segment_max" else 1
    infinity = tf.cast(sign * math.inf, result.dtype)
    others = tf.cast(as_tensor(data) != infinity, tf.int32)
    counts = tf.math.unsorted_segment_sum(others, segment_ids, tf.shape(result)[0])
    return tf.ensure_shape(tf.where(counts == 0, infinity, result), result.shape)


@fixes("math", "cdist")
def _cdist(original: Function, x: TensorLike, y: TensorLike) -> Any:
    """Keras takes an unknown width for one that differs from the other's."""
    points = as_tensor(x), as_tensor(y)
    if not all(each.shape.rank for each in points):
        return original(x, y)
    width = points[0].shape[-1] or points[1].shape[-1]
    return original(
        *(
            tf.ensure_shape(p, [*p.shape[:-1], width]) if p.shape[-1] is None else p
            for p in points
        )
    )


@patches("keras.src.ops.math:ViewAsComplex", "call", when=context.routing)
def _view_as_complex(original: Function, operation: Any, x: TensorLike) -> Any:
    """In a model, this op multiplies a float by `1j`, which TensorFlow refuses."""
    return keras.ops.view_as_complex(x) if tf.is_tensor(x) else original(operation, x)
