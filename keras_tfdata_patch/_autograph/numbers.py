"""Python's `min`, `max`, `int` and `float`, for graph tensors in converted code."""

import builtins
import functools
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import TensorLike
from keras_tfdata_patch._autograph import internals
from keras_tfdata_patch._autograph.conversion import converted_layer
from keras_tfdata_patch._autograph.guards import check_for_draw
from keras_tfdata_patch._dispatch import context, tensors
from keras_tfdata_patch._operators import dtypes, eager_values
from keras_tfdata_patch._patching import Function, around


@around(
    f"{internals.AUTOGRAPH}.operators.py_builtins", "overload_of", while_tracing=True
)
def overload_of(original: Function, function: Function) -> Function:
    """AutoGraph has no `min` and `max`, and its numbers have 32 bits.

    This returns what converted code calls in place of a function written in C.
    """
    check_for_draw(function)
    if context.in_non_native_graph():
        if function in (builtins.min, builtins.max):
            return functools.partial(_extreme, function)
        if function in (int, float) and converted_layer.value is not None:
            return functools.partial(_number, function, original(function))
    return original(function)


def _extreme(builtin: Function, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not args:
        return builtin(*args, **kwargs)
    values = list(args[0]) if len(args) == 1 else args
    if not any(tf.is_symbolic_tensor(x) for x in values) or not all(
        map(_is_scalar, values)
    ):
        return builtin(values)
    if not all(isinstance(x, int | float) or eager_values.is_number(x) for x in values):
        op = keras.ops.minimum if builtin is builtins.min else keras.ops.maximum
        return functools.reduce(op, values)
    precise = list(map(eager_values.most_precise, values))
    if any(isinstance(x, float) or _is_float_tensor(x) for x in precise):
        dtype = tf.float64
    else:
        is_wide = any(
            dtypes.is_64_bit(x) if tf.is_tensor(x) else abs(x) > tf.int32.max
            for x in precise
        )
        dtype = tf.int64 if is_wide else tf.int32
    op = tf.minimum if builtin is builtins.min else tf.maximum
    extreme = functools.reduce(op, (tensors.to_dtype(x, dtype) for x in precise))
    return eager_values.as_number(extreme)


def _is_scalar(value: TensorLike) -> bool:
    return len(getattr(value, "shape", ())) == 0


def _is_float_tensor(value: TensorLike) -> bool:
    return bool(tf.is_tensor(value) and value.dtype.is_floating)


def _number(kind: type, autographs: Function, *args: Any, **kwargs: Any) -> Any:
    """AutoGraph's `int` and `float` have 32 bits, where Python's lose nothing."""
    x = args[0] if len(args) == 1 and not kwargs else None
    if not tf.is_symbolic_tensor(x) or args[0].dtype == tf.string:
        return autographs(*args, **kwargs)
    is_wide = dtypes.is_64_bit(x) and not eager_values.is_number(x)
    dtype = tf.float64 if kind is float else tf.int64 if is_wide else tf.int32
    value = tf.cast(eager_values.most_precise(x), dtype)
    return eager_values.as_number(tf.reshape(value, ()))
