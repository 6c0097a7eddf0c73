"""Sums, means and extremes per channel."""

import math

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import VECTOR, Node

_REDUCTIONS = {
    "Max": tf.reduce_max,
    "Mean": tf.reduce_mean,
    "Min": tf.reduce_min,
    "Sum": tf.reduce_sum,
}


@rule(*_REDUCTIONS, saves=2)
def reduce_rows_first(node: Node, editor: Editor) -> Outcome:
    """Neither TensorFlow nor XLA can vectorise over a few channels."""
    x, given = node.inputs
    if not x.may_be_large or x.dtype not in (tf.float32, tf.float64):
        return Declined("it does not read many floats")
    if given.constant is None or not given.constant.size:
        return Declined("its axes are not known")
    unique = np.unique(given.constant % x.shape.rank)
    if unique[-1] - unique[0] >= unique.size:
        return Declined("its axes are not neighbours")
    axes = range(unique[0], unique[-1] + 1)
    if not 1 < (x.shape[axes.stop :].num_elements() or 0) < VECTOR:
        return Declined("it fills vectors already")
    if len(axes) == 1 and _row_length(x.size and x.shape[axes[0]]) == 1:
        return Declined("its axis does not divide into rows")
    keep = node.attrs["keep_dims"].b
    return editor.call(_in_stages, x, op_type=node.type, axes=axes, keep=keep)


def _row_length(size: int | None) -> int:
    return max(n for n in range(1, math.isqrt(size or 1) + 1) if (size or 1) % n == 0)


def _in_stages(x: Tensor, op_type: str, axes: range, keep: bool) -> Tensor:
    reduce, (first, *others) = _REDUCTIONS[op_type], axes
    if others:
        return reduce(reduce(x, [*axes[:-1]], keepdims=True), [*axes], keep)
    rows = [*x.shape[:first], -1, _row_length(x.shape[first]), *x.shape[first + 1 :]]
    return reduce(reduce(tf.reshape(x, rows), first), first, keep)
