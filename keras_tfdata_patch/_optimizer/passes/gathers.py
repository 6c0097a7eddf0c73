"""Lets XLA take gathers of single values and pixels, which TensorFlow copies slowly.

XLA would clamp an index that is out of range. So TensorFlow first gathers at the
smallest and the largest index, which raises its usual error.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Node, Value
from keras_tfdata_patch._optimizer.writing import fence

_LONGEST_SLICE = 4
_FEWEST_VALUES = 2**15
_DTYPES = (tf.float32, tf.float64, tf.int32, tf.int64, tf.uint8)


def check_then_gather(node: Node, editor: Editor) -> Sequence[Value] | None:
    if node.type not in ("GatherNd", "GatherV2") or node.trusted:
        return None
    (params, indices, *axes), (result,) = node.inputs, node.outputs
    if (
        (result.size or 0) < _FEWEST_VALUES
        or not (params.size and indices.size and params.size < tf.int32.max)
        or indices.constant is not None
        or indices.dtype not in (tf.int32, tf.int64)
        or params.dtype not in _DTYPES
    ):
        return None
    if node.type == "GatherNd":
        policy = node.attrs.get("bad_indices_policy")
        depth = indices.shape[-1]
        if (policy and policy.s) or math.prod(params.shape[depth:]) > _LONGEST_SLICE:
            return None
        return editor.call(_gather_nd, params, indices)
    if axes[0].constant is None:
        return None
    axis = int(axes[0].constant) % params.shape.rank
    if math.prod(params.shape[axis + 1 :]) > _LONGEST_SLICE:
        return None
    batch_dims = node.attrs["batch_dims"].i
    if batch_dims < 0 or params.shape[:batch_dims] != indices.shape[:batch_dims]:
        return None
    return editor.call(_gather, params, indices, axis=axis, batch_dims=batch_dims)


def _checked(indices: Tensor, limit: int) -> Tensor:
    """`indices`, for readers that must wait for the check."""
    extremes = tf.stack([tf.reduce_min(indices), tf.reduce_max(indices)])
    nothing = tf.gather(tf.zeros((limit, 1), tf.uint8), fence(extremes))
    return indices + tf.cast(nothing[0, 0], indices.dtype)


def _gather(params: Tensor, indices: Tensor, axis: int, batch_dims: int) -> Tensor:
    indices = _checked(indices, params.shape[axis])
    return tf.gather(fence(params), indices, axis=axis, batch_dims=batch_dims)


def _gather_nd(params: Tensor, indices: Tensor) -> Tensor:
    columns = tf.unstack(indices, axis=-1)
    flat = tf.zeros((), indices.dtype)
    for column, limit in zip(columns, params.shape, strict=False):
        flat = flat * limit + _checked(column, limit)
    rows = tf.reshape(params, (-1, *params.shape[len(columns) :]))
    return tf.gather(fence(rows), flat)
