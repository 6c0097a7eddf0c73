"""Lets XLA take casts from floats to integers, which would split a kernel in two.

What a NaN or a huge value becomes differs between processors, and XLA has rules of
its own. So TensorFlow casts one of each kind, and the kernel uses those answers.
"""

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core.aliases import DType, Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import Node, Value
from keras_tfdata_patch._optimizer.writing import fence

_FEWEST_VALUES = 2**15
_ODD_VALUES = np.array([np.nan, np.inf, -np.inf], "float32")


@rule("Cast")
def truncate_on_vectors(node: Node, editor: Editor) -> Outcome:
    (x,), (result,) = node.inputs, node.outputs
    if (
        x.dtype != tf.float32
        or result.dtype not in (tf.int32, tf.uint8)
        or node.trusted
    ):
        return Declined("it is not a cast from float32 to int32 or uint8")
    if (x.size or 0) < _FEWEST_VALUES:
        return Declined("it has too few values, or their number is unknown")
    if result.dtype == tf.uint8 and not _fits_a_byte(x):
        return Declined("its values may not fit a byte")
    return editor.call(_cast, x, dtype=result.dtype)


def _fits_a_byte(value: Value) -> bool:
    """Whether it has just been clipped to a part of [0, 255]."""
    low, high = -np.inf, np.inf
    while node := value.made_by("Floor", "Maximum", "Minimum", "Round"):
        if node.type in ("Floor", "Round"):
            value = node.inputs[0]
            continue
        value, limit = sorted(node.inputs, key=lambda x: x.constant is not None)
        if limit.constant is None or not np.all(abs(limit.constant - 127.5) <= 127.5):
            break
        low, high = (0, high) if node.type == "Maximum" else (low, 255)
    return (low, high) == (0, 255)


def truncate(x: Tensor) -> Tensor:
    """For `abs(x) < 2**31`. XLA's own cast takes one element at a time."""
    bits = tf.bitcast(x, tf.int32)
    exponent = tf.bitwise.right_shift(bits, 23) & 0xFF
    digits = tf.bitwise.left_shift(bits & 0x7FFFFF | 0x800000, 7)
    whole = tf.bitwise.right_shift(digits, tf.clip_by_value(157 - exponent, 0, 31))
    return tf.where(bits < 0, -whole, whole)


def _cast(x: Tensor, dtype: DType) -> Tensor:
    nan, above, below = tf.unstack(tf.cast(fence(_ODD_VALUES), dtype))
    odd = tf.where(x > 0, above, tf.where(x < 0, below, nan))
    return tf.where(tf.abs(x) < 2.0**31, tf.cast(truncate(x), dtype), odd)
