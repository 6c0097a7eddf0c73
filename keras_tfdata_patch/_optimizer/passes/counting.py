"""Makes histograms by counting, not by comparing each value with each bin."""

from collections.abc import Sequence

import tensorflow as tf

from keras_tfdata_patch._core.aliases import DType, Tensor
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
    *rows, length = indices.shape
    if indices.dtype != tf.int64:
        indices = tf.cast(indices, tf.int32)
    # `one_hot` ignores what is out of range, and this op ignores what is too large.
    places = tf.cast(
        tf.where((indices >= 0) & (indices < bins), indices, bins), tf.int32
    )
    counts = tf.raw_ops.DenseBincount(
        input=tf.reshape(places, (-1, length)),
        size=bins,
        weights=tf.zeros([0], tf.int32),
    )
    return tf.cast(tf.reshape(counts, [*rows, bins]), dtype)
