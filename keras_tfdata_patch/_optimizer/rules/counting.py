"""Makes histograms by counting, not by comparing each value with each bin."""

import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import Node

# Up to here a sum of ones is exact in float32, in any order.
_MOST_COUNTED = 2**24


@rule("Sum")
def count_one_hots(node: Node, editor: Editor) -> Outcome:
    """Replaces `sum(one_hot(indices), axis=-2)` by a count."""
    hot, axes = node.inputs
    if not (one_hot := hot.made_by("OneHot")) or not hot.is_large:
        return Declined("it does not add large one-hots of static shape")
    indices, _, on, off = one_hot.inputs
    last = hot.shape.rank - 1
    is_plain = on.constant == 1 and off.constant == 0
    if one_hot.attrs["axis"].i not in (-1, last) or not is_plain:
        return Declined("they are not ones and zeros along the last axis")
    if axes.constant is None or [*axes.constant.ravel() % (last + 1)] != [last - 1]:
        return Declined("it does not add along the axis before the last")
    if node.attrs["keep_dims"].b:
        return Declined("it keeps that axis")
    if hot.dtype not in (tf.float32, tf.float64, tf.int32, tf.int64):
        return Declined("the sum may round or overflow in this dtype")
    if hot.shape[-2] > _MOST_COUNTED or (node.outputs[0].size or 0) >= tf.int32.max:
        return Declined("there are too many to count")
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
