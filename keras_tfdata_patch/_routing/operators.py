"""Makes the operators of graph tensors promote dtypes inside a layer.

TensorFlow refuses two tensors of different dtypes, and casts any other operand
to the tensor's dtype, so that `uint8_images - mean` would round the mean down.
"""

import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core import context, dtypes, tensors
from keras_tfdata_patch._core.context import LayerKind
from keras_tfdata_patch._core.types import Tensor
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
NAMES = (
    *(f"__{side}{name}__" for name in _ARITHMETIC + _BITWISE for side in ("", "r")),
    *(f"__{name}__" for name in _COMPARISONS),
)

_DIVISIONS = (tf.Tensor.__truediv__, tf.Tensor.__rtruediv__)

# Code that is written for TensorFlow's rules, though a layer may call it.
_TENSORFLOW_CODE = ("tensorflow.", "keras.src.backend.", "keras_tfdata_patch.")


@around
def promote(original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    layer = context.current().layer
    applies = layer is not None and len(args) == 1 and context.is_guest()
    if not applies or not dtypes.is_number(tensor.dtype):
        return original(tensor, *args, **kwargs)
    # Past this function and the wrapper that `around` makes of it.
    caller = sys._getframe(2).f_globals.get("__name__", "")
    is_native_code = layer is LayerKind.ORDINARY and native.is_foreign
    if is_native_code and not caller.startswith(_TENSORFLOW_CODE):
        # TensorFlow would divide int32 in float64.
        at_least = (float,) if original in _DIVISIONS else ()
        return original(*_as_natively(tensor, args[0], *at_least), **kwargs)
    return original(*_where_tensorflow_refuses(tensor, args[0]), **kwargs)


def _where_tensorflow_refuses(tensor: Tensor, other: Any) -> tuple[Any, Any]:
    """Promotes only what would raise, and so changes no result."""
    if isinstance(other, float) and (tensor.dtype.is_integer or tensor.dtype.is_bool):
        return tf.cast(tensor, keras.config.floatx()), other
    if isinstance(other, tf.Tensor) and tensor.dtype != other.dtype:
        return _as_natively(tensor, other)
    return tensor, other


def _as_natively(tensor: Tensor, other: Any, *at_least: type) -> tuple[Any, Any]:
    kind = dtypes.kind_of(other)
    if kind is None:
        return tensor, other
    dtype = dtypes.promoted(tensor.dtype, kind, *at_least)
    if isinstance(other, np.ndarray | np.generic):
        other = np.asarray(other, dtype.as_numpy_dtype)
    elif not isinstance(other, int | float):
        other = tf.cast(tensors.to_tensorflow(other), dtype)
    return tf.cast(tensor, dtype), other
