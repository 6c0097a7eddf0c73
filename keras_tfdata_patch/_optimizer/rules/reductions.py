"""Sums, means and extremes per channel."""

import functools
import math

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import VECTOR, Node
from keras_tfdata_patch._optimizer.rules.late_casts import bytes_of

_REDUCTIONS = {
    "Max": tf.reduce_max,
    "Mean": tf.reduce_mean,
    "Min": tf.reduce_min,
    "Sum": tf.reduce_sum,
}


_COMBINE = {"Max": tf.maximum, "Mean": tf.add, "Min": tf.minimum, "Sum": tf.add}
# XLA adds so many slices in one loop.
_SLICES = range(16, 3, -1)
_FEWEST_VALUES = 2**16


def _axes(node: Node) -> range | Declined:
    """The axes, if they are neighbours in a large tensor of floats."""
    x, axes = node.inputs
    if not x.may_be_large or x.dtype not in (tf.float32, tf.float64):
        return Declined("it does not read many floats")
    if axes.constant is None or not axes.constant.size:
        return Declined("its axes are not known")
    unique = np.unique(axes.constant % x.shape.rank)
    if unique[-1] - unique[0] >= unique.size:
        return Declined("its axes are not neighbours")
    return range(unique[0], unique[-1] + 1)


@rule(*_REDUCTIONS)
def add_slices_first(node: Node, editor: Editor) -> Outcome:
    """XLA does that straight from bytes, so that their cast need not be written."""
    if isinstance(axes := _axes(node), Declined):
        return axes
    x = node.inputs[0]
    if (x.size or 0) < _FEWEST_VALUES or (narrow := bytes_of(x)) is None:
        return Declined("it does not read many bytes of static shape")
    count = next((n for n in _SLICES if x.shape[axes[0]] % n == 0), None)
    if count is None or math.prod(x.shape[axes[0] :]) < count * VECTOR:
        return Declined("its first axis does not divide into long slices")
    settings = {"op_type": node.type, "axes": axes, "keep": node.attrs["keep_dims"].b}
    return editor.call(_by_slices, narrow, dtype=x.dtype, count=count, **settings)


def _by_slices(
    x: Tensor, dtype: DType, count: int, op_type: str, axes: range, keep: bool
) -> Tensor:
    shape = x.shape.as_list()
    slices = tf.unstack(tf.reshape(x, (math.prod(shape[: axes[0]]), count, -1)), axis=1)
    x = functools.reduce(_COMBINE[op_type], (tf.cast(each, dtype) for each in slices))
    shape[axes[0]] //= count
    result = _in_stages(tf.reshape(x, shape), op_type, axes, keep)
    return result / count if op_type == "Mean" else result


@rule(*_REDUCTIONS)
def reduce_rows_first(node: Node, editor: Editor) -> Outcome:
    """Neither TensorFlow nor XLA can vectorise over a few channels."""
    if isinstance(axes := _axes(node), Declined):
        return axes
    x = node.inputs[0]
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
