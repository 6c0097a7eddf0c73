"""Sums, means and extremes per channel."""

import math

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import VECTOR, Node

_REDUCTIONS = {
    "Max": tf.reduce_max,
    "Mean": tf.reduce_mean,
    "Min": tf.reduce_min,
    "Sum": tf.reduce_sum,
}


@rule(*_REDUCTIONS)
def reduce_rows_first(node: Node, editor: Editor) -> Outcome:
    """Neither TensorFlow nor XLA can vectorise over a few channels."""
    x, axes = node.inputs
    if not x.is_large or x.dtype not in (tf.float32, tf.float64):
        return Declined("it does not read many floats of static shape")
    if axes.constant is None or not axes.constant.size:
        return Declined("its axes are not known")
    unique = np.unique(axes.constant % x.shape.rank)
    if unique[-1] - unique[0] >= unique.size:
        return Declined("its axes are not neighbours")
    before, reduced, channels = (
        int(np.prod(sizes))
        for sizes in np.split(x.shape.as_list(), [unique[0], unique[-1] + 1])
    )
    row = max(n for n in range(1, math.isqrt(reduced) + 1) if reduced % n == 0)
    if not 1 < channels < VECTOR <= row * channels:
        return Declined("it fills vectors already, or has no long rows")
    shape = tuple(node.outputs[0].shape)
    return editor.call(
        _in_stages, x, op_type=node.type, stage=(before, row, channels), shape=shape
    )


def _in_stages(
    x: Tensor, op_type: str, stage: tuple[int, int, int], shape: tuple[int, ...]
) -> Tensor:
    reduce, (before, row, channels) = _REDUCTIONS[op_type], stage
    rows = reduce(tf.reshape(x, (before, -1, row * channels)), axis=1)
    return tf.reshape(reduce(tf.reshape(rows, stage), axis=1), shape)
