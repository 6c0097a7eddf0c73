"""Makes indices mean on a graph tensor what they mean on a native one."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._compat import operator_internals
from keras_tfdata_patch._core import context, scopes, tensors
from keras_tfdata_patch._core.types import Tensor, TensorLike
from keras_tfdata_patch._patching import Function, around


def _is_index_array(part: Any) -> bool:
    return (
        isinstance(part, tf.Tensor | np.ndarray)
        and tf.as_dtype(part.dtype).is_integer
        and bool(part.ndim)
    )


def _as_index(part: Any) -> Any:
    part = tensors.to_tensorflow(part)
    if isinstance(part, tf.Tensor) and part.dtype.is_integer and part.dtype.size < 4:
        return tf.cast(part, tf.int32)
    return part


def _index_graph_tensor(
    original: Function, tensor: Tensor, *args: Any, **kw: Any
) -> Any:
    """Lets a graph tensor take native indices, and index arrays as NumPy does."""
    if len(args) != 1 or not context.routing():
        return original(tensor, *args, **kw)
    index = tensors.map_index(_as_index, args[0])
    parts = list(index) if isinstance(index, tuple) else [index]
    if not any(map(_is_index_array, parts)):
        return original(tensor, index, **kw)
    # TensorFlow's gather refuses negative indices, which count from the end.
    axis = 0
    for position, part in enumerate(parts):
        if part is Ellipsis:
            axis = -sum(later is not None for later in parts[position + 1 :])
        elif part is not None:
            if not isinstance(part, slice):
                part = tf.cast(part, tf.int32)
                parts[position] = tf.where(
                    part < 0, part + tf.shape(tensor)[axis], part
                )
            axis += 1
    with scopes.natively():
        return operator_internals.numpy_getitem(tensor, tuple(parts))


@around
def index(original: Function, tensor: TensorLike, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensor, tf.Tensor | tf.Variable):
        return _index_graph_tensor(original, tensor, *args, **kwargs)
    return tensors.index_native_tensor(original, tensor, *args)
