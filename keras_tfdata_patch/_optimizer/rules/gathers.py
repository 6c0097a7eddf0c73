"""Lets XLA take gathers of single values and pixels, which TensorFlow copies slowly.

XLA would clamp an index that is out of range. So TensorFlow first gathers at the
smallest and the largest index, which raises its usual error.
"""

import math

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import FEW_CHANNELS, Node
from keras_tfdata_patch._optimizer.writing import fence

_FEWEST_VALUES = 2**15
_DTYPES = (tf.float32, tf.float64, tf.int32, tf.int64, tf.uint8)


@rule("GatherV2")
def check_then_gather(node: Node, editor: Editor) -> Outcome:
    (params, indices, given_axis), (result,) = node.inputs, node.outputs
    if node.trusted or indices.constant is not None:
        return Declined("its indices need no check as it runs")
    if not (params.size and indices.size) or given_axis.constant is None:
        return Declined("its shapes or its axis are not static")
    if (result.size or 0) < _FEWEST_VALUES or params.size >= tf.int32.max:
        return Declined("it gathers too few values, or from too many")
    if indices.dtype not in (tf.int32, tf.int64) or params.dtype not in _DTYPES:
        return Declined("XLA lacks its dtype, or is slower in it")
    axis = int(given_axis.constant) % params.shape.rank
    if math.prod(params.shape[axis + 1 :]) > FEW_CHANNELS:
        return Declined("TensorFlow copies long slices quickly")
    batch_dims = node.attrs["batch_dims"].i
    if batch_dims < 0 or params.shape[:batch_dims] != indices.shape[:batch_dims]:
        return Declined("its batch axes are counted from the end, or differ")
    return editor.call(_gather, params, indices, axis=axis, batch_dims=batch_dims)


def _gather(params: Tensor, indices: Tensor, axis: int, batch_dims: int) -> Tensor:
    """Gathers once TensorFlow has checked the smallest and the largest index."""
    extremes = tf.stack([tf.reduce_min(indices), tf.reduce_max(indices)])
    nothing = tf.gather(tf.zeros((params.shape[axis], 1), tf.uint8), fence(extremes))
    checked = indices + tf.cast(nothing[0, 0], indices.dtype)
    return tf.gather(fence(params), checked, axis=axis, batch_dims=batch_dims)
