"""Makes histograms by counting, not by comparing each value with each bin."""

import math
from collections.abc import Sequence

import tensorflow as tf

from keras_tfdata_patch._core.types import DType, Tensor
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Node, Value

# Up to here a sum of ones is exact in float32, in any order.
_MOST_COUNTED = 2**24


def count(indices: Tensor, bins: int) -> Tensor:
    """How often each of `range(bins)` occurs in `indices`, which has no others."""
    no_weights = tf.zeros([0], tf.int32)
    flat = tf.reshape(indices, [-1])
    counts = tf.raw_ops.DenseBincount(input=flat, size=bins, weights=no_weights)
    return tf.reshape(counts, [bins])


def count_one_hots(node: Node, editor: Editor) -> Sequence[Value] | None:
    """For `sum(one_hot(indices), axis=-2)`."""
    if node.type != "Sum" or node.attrs["keep_dims"].b:
        return None
    hot, axes = node.inputs
    one_hot = hot.made_by("OneHot")
    if not one_hot or not hot.is_large or hot.shape.rank < 2 or axes.constant is None:
        return None
    indices, _, on, off = one_hot.inputs
    last = hot.shape.rank - 1
    if (
        hot.dtype not in (tf.float32, tf.float64, tf.int32, tf.int64)
        or one_hot.attrs["axis"].i not in (-1, last)
        or list(axes.constant.ravel() % hot.shape.rank) != [last - 1]
        or not (on.constant == 1 and off.constant == 0)
        or hot.shape[-2] > _MOST_COUNTED
        or (node.outputs[0].size or 0) >= tf.int32.max
    ):
        return None
    editor.rewrites["a histogram by counting"] += 1
    return editor.call(_count_rows, indices, bins=hot.shape[-1], dtype=hot.dtype)


def _count_rows(indices: Tensor, bins: int, dtype: DType) -> Tensor:
    *rows, _ = indices.shape
    total = math.prod(rows) * bins
    if indices.dtype != tf.int64:
        indices = tf.cast(indices, tf.int32)
    starts = tf.reshape(tf.range(0, total, bins), [*rows, 1])
    # `one_hot` ignores what is out of range, so that goes to a bin of its own.
    is_valid = (indices >= 0) & (indices < bins)
    places = tf.where(is_valid, tf.cast(indices, tf.int32) + starts, total)
    return tf.cast(tf.reshape(count(places, total + 1)[:-1], [*rows, bins]), dtype)
