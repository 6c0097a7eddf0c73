"""Faults in sorting and searching.

TensorFlow's kernels compare floats with `<`, so one NaN disorders the numbers
around it. NumPy and the other backends count a NaN as the largest value.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._compat.keras_internals import tensorflow_op
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.registry import fixed, fixes
from keras_tfdata_patch._graph_helpers import (
    arguments_of,
    as_tensor,
    is_dense,
    shape_of,
)
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import dtypes
from keras_tfdata_patch._operators.dtypes import promoted
from keras_tfdata_patch._patching import Function


def _has_floats(x: TensorLike) -> bool:
    return is_dense(x) and bool(as_tensor(x).dtype.is_floating)


def _keys(x: Tensor) -> Tensor:
    """Integers in the order of the floats, with one largest key for all NaNs."""
    if not x.dtype.is_floating:
        return x
    x = x if x.dtype == tf.float64 else tf.cast(x, tf.float32)
    bits = tf.bitcast(tf.abs(x), tf.int64 if x.dtype == tf.float64 else tf.int32)
    return tf.where(tf.math.is_nan(x), bits.dtype.max, tf.where(x < 0, -bits, bits))


@fixes("numpy", "argsort", wrong_by_numpy=True)
def _argsort(original: Function, x: TensorLike, axis: Any) -> Any:
    return original(_keys(as_tensor(x)), axis)


@fixes("numpy", "sort", wrong_by_numpy=True)
def _sort(original: Function, x: TensorLike, axis: Any) -> Any:
    if not _has_floats(x):
        return original(x, axis)
    x = as_tensor(x)
    if axis is None:
        x, axis = tf.reshape(x, [-1]), 0
    missing = tf.math.is_nan(x)
    count = tf.reduce_sum(tf.cast(missing, tf.int32), axis, keepdims=True)
    from_the_end = tf.cumsum(tf.ones_like(x, tf.int32), axis, reverse=True)
    numbers = original(tf.where(missing, tf.cast(math.inf, x.dtype), x), axis)
    return tf.where(from_the_end <= count, tf.cast(math.nan, x.dtype), numbers)


@fixes("numpy", "argmax", "argmin", wrong_by_numpy=True)
def _first_nan_wins(
    original: Function, x: TensorLike, axis: Any, keepdims: bool
) -> Any:
    x, argmax = as_tensor(x), tensorflow_op("numpy", "argmax")
    if original.__name__ == "argmin":
        # Keras 3.12's own `argmin` fails in a pipeline, as it asks for the devices.
        integers = x.dtype.is_integer
        x = tf.bitwise.invert(x) if integers else ~x if x.dtype.is_bool else -x
    if not x.dtype.is_floating:
        return argmax(x, axis, keepdims)
    missing = tf.math.is_nan(x)
    return tf.where(
        tf.reduce_any(missing, axis, keepdims),
        argmax(tf.cast(missing, tf.int32), axis, keepdims),
        argmax(x, axis, keepdims),
    )


@fixes("math", "top_k", wrong_by_numpy=True)
def _top_k(original: Function, x: TensorLike, k: Any, *args: Any) -> Any:
    if not _has_floats(x):
        return original(x, k, *args)
    x = as_tensor(x)
    top = original(_keys(x), k, *args)
    return type(top)(tf.gather(x, top.indices, axis=-1, batch_dims=-1), top.indices)


@fixes("numpy", "unique", wrong_by_numpy=True)
def _unique(original: Function, x: TensorLike, *args: Any) -> Any:
    if not _has_floats(x):
        return original(x, *args)
    x = as_tensor(x)
    given = arguments_of(original, x, *args)
    # No NaN equals another, so each gets a key of its own, which is a NaN's bits.
    missing, keys = tf.math.is_nan(x), _keys(x)
    later = tf.cumsum(tf.cast(tf.reshape(missing, [-1]), keys.dtype), reverse=True)
    given["x"] = tf.where(missing, keys - tf.reshape(later, tf.shape(x)), keys)
    if given.get("fill_value") is not None:
        given["fill_value"] = _keys(as_tensor(given["fill_value"], x.dtype))
    results = original(**given)
    keys, *rest = tf.nest.flatten(results)
    sizes = tf.bitcast(tf.abs(keys), tf.float64 if x.dtype.size == 8 else tf.float32)
    values = tf.cast(tf.where(keys < 0, -sizes, sizes), x.dtype)
    return tf.nest.pack_sequence_as(results, [values, *rest])


@fixes("numpy", "percentile", "quantile")
def _quantile(original: Function, *args: Any) -> Any:
    """Keras gives a neighbour a weight of 0, which is NaN if it is infinite.

    It also rounds the `q` of `percentile` to float32, even for 64-bit values.
    """
    given = arguments_of(original, *args)
    is_wide = dtypes.is_64_bit(given["x"]) and context.in_non_native_graph()
    if is_wide and original.__name__ == "percentile":
        given["q"] = as_tensor(given["q"], tf.float64) / 100
        return fixed(tensorflow_op("numpy", "quantile"))(**given)
    result = original(**given)
    if given["method"] != "linear" or not _has_floats(given["x"]):
        return result
    # TensorFlow merges the three sorts into one.
    low, high = (original(**given | {"method": end}) for end in ("lower", "higher"))
    return tf.where(tf.math.is_nan(result) & (low == high), low, result)


@fixes("numpy", "median")
def _median(_: Function, x: TensorLike, axis: Any, keepdims: bool) -> Any:
    """Keras calls its own `quantile`, not the fixed one."""
    return fixed(tensorflow_op("numpy", "quantile"))(x, 0.5, axis, keepdims=keepdims)


def _search(edges: TensorLike, values: TensorLike, side: str) -> Tensor:
    edges, values = map(_keys, promoted(as_tensor(edges), values))
    # `tf.searchsorted` cannot take an empty tensor.
    bound = {"left": tf.raw_ops.LowerBound, "right": tf.raw_ops.UpperBound}[side]
    found = bound(sorted_inputs=edges[None], values=tf.reshape(values, [1, -1]))
    shape = tf.shape(values) if values.shape.rank is None else shape_of(values)
    return tf.reshape(found, shape)


@fixes("numpy", "searchsorted")
def _searchsorted(
    original: Function, sorted_sequence: TensorLike, values: TensorLike, side: str
) -> Any:
    """Keras does not promote, and answers in int64 if the length is unknown."""
    edges = as_tensor(sorted_sequence)
    if edges.shape.rank != 1 or side not in ("left", "right") or not native.is_foreign:
        return original(*promoted(edges, values), side)
    return _search(edges, values, side)


@fixes("numpy", "digitize")
def _digitize(original: Function, x: TensorLike, bins: TensorLike) -> Any:
    """Keras iterates over the bins, which a graph cannot do with a tensor.

    It also rounds the bins to float32, even for integers and 64-bit values.
    """
    if not any(map(tf.is_tensor, tf.nest.flatten(bins))):
        if np.asarray(bins).dtype.kind != "i" and not dtypes.is_64_bit(x):
            return original(x, bins)
    if not is_dense(x):
        return x.with_values(_digitize(original, x.values, bins))
    return _search(bins, x, "right")
