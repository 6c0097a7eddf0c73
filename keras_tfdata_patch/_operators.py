"""Makes the operators of graph tensors promote dtypes inside a layer.

TensorFlow refuses two tensors of different dtypes, and casts any other operand
to the tensor's dtype, so that `uint8_images - mean` would round the mean down.
"""

import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch import _compat, _scope, _tensors
from keras_tfdata_patch._patching import Function, around

_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
DIVISION = ("__truediv__", "__rtruediv__")
OTHERS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC + _BITWISE for side in ("", "r")),
    *(f"__{name}__" for name in _COMPARISONS),
)

# Code that is written for TensorFlow's rules, though a layer may call it.
_TENSORFLOW_CODE = ("tensorflow.", "keras.src.backend.", "keras_tfdata_patch.")


@around
def promote(original: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*_operands(tensor, args), **kwargs)


@around
def promote_to_float(original: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow would divide int32 in float64."""
    return original(*_operands(tensor, args, float), **kwargs)


def _operands(tensor: Any, args: tuple[Any, ...], *at_least: type) -> tuple[Any, ...]:
    applies = _scope.state.in_layer and len(args) == 1 and _scope.routing()
    if not applies or not _is_number(tensor.dtype):
        return tensor, *args
    # Past this function, the patch and the wrapper that `around` makes of it.
    caller = sys._getframe(3).f_globals.get("__name__", "")
    if _scope.state.native_operators and not caller.startswith(_TENSORFLOW_CODE):
        return _as_natively(tensor, args[0], *at_least)
    if _scope.in_pipeline() or not _compat.ON_TENSORFLOW:
        return _where_tensorflow_refuses(tensor, args[0])
    return tensor, *args


def _is_number(dtype: Any) -> bool:
    return bool(dtype.is_numeric or dtype.is_bool)


def _where_tensorflow_refuses(tensor: Any, other: Any) -> tuple[Any, Any]:
    """Promotes only what would raise, and so changes no result."""
    if isinstance(other, float) and (tensor.dtype.is_integer or tensor.dtype.is_bool):
        return tf.cast(tensor, keras.config.floatx()), other
    if isinstance(other, tf.Tensor) and tensor.dtype != other.dtype:
        return _as_natively(tensor, other)
    return tensor, other


def _as_natively(tensor: Any, other: Any, *at_least: type) -> tuple[Any, Any]:
    kind = _dtype_of_operand(other)
    if kind is None:
        return tensor, other
    dtype = tensor.dtype
    # Older releases would narrow a 64-bit dtype that has no need to change.
    if not all(_holds(dtype, each) for each in (kind, *at_least)):
        dtype = tf.as_dtype(keras.backend.result_type(dtype.name, kind, *at_least))
    if isinstance(other, np.ndarray | np.generic):
        other = np.asarray(other, dtype.as_numpy_dtype)
    elif not isinstance(other, int | float):
        other = tf.cast(_tensors.to_tensorflow(other), dtype)
    return tf.cast(tensor, dtype), other


def _holds(dtype: Any, kind: str | type) -> bool:
    if kind is float:
        return bool(dtype.is_floating or dtype.is_complex)
    return not dtype.is_bool if kind is int else bool(dtype.name == kind)


def _dtype_of_operand(value: Any) -> str | type | None:
    """A dtype's name, or `int` or `float` if the other operand sets the width."""
    if type(value) in (int, float):
        return type(value)
    if isinstance(value, tf.Tensor):
        return value.dtype.name if _is_number(value.dtype) else None
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        name: str = _tensors.narrow(value).dtype.name
    elif _tensors.is_foreign(value):
        name = keras.backend.standardize_dtype(value.dtype)
    else:
        return None
    on_torch = _compat.NATIVE == "torch"
    if getattr(value, "weak_type", False) or (on_torch and not value.ndim):
        return float if "float" in name else int if "int" in name else name
    return name
