"""Makes TensorFlow's operators give the eager call's answer.

TensorFlow refuses two tensors of different dtypes, and casts any other operand
to the tensor's dtype, so that `uint8_images - mean` would wrap around. Whoever
calls the operator, its operands are promoted as `keras.ops` would promote them.
"""

import dataclasses
import functools
import sys
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Tensor, TensorLike
from keras_tfdata_patch._compat import keras_internals, tf_internals
from keras_tfdata_patch._dispatch import context, ops, scopes, tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import dtypes, eager_values, operands
from keras_tfdata_patch._patching import Function, replacing
from keras_tfdata_patch._tracebacks import hide_own_frames

TENSORS = ("tensorflow:Tensor", "tensorflow:RaggedTensor")
_OUTRANK_NUMPY = ("keras:Variable", "tensorflow:RaggedTensor")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_BITWISE = {
    "and": tf.bitwise.bitwise_and,
    "or": tf.bitwise.bitwise_or,
    "xor": tf.bitwise.bitwise_xor,
}
#: The operators that dense and ragged tensors both have.
_NAMES = (
    *(f"__{side}{name}__" for name in (*_ARITHMETIC, *_BITWISE) for side in ("", "r")),
    *(f"__{name}__" for name in (*_COMPARISONS, "neg", "abs")),
)

_UNSIGNED = (tf.uint8, tf.uint16, tf.uint32, tf.uint64)
#: The dtypes for which TensorFlow has no kernel, though the eager call has.
_NO_KERNEL = {
    **dict.fromkeys((*_ARITHMETIC, "lt", "le", "gt", "ge"), (tf.bool,)),
    **dict.fromkeys(("pow", "neg", "abs"), (tf.bool, *_UNSIGNED)),
    "matmul": (tf.bool, tf.int8, tf.int16, *_UNSIGNED),
}
_floor_divide = keras_internals.tensorflow_op("numpy", "floor_divide")


@dataclasses.dataclass(frozen=True)
class _Operator:
    name: str
    #: The tensor stands on the right, as in `__radd__`.
    is_reflected: bool
    original: Function

    def in_order(self, values: Any) -> Any:
        return values[::-1] if self.is_reflected else values


@replacing(
    TENSORS,
    _NAMES,
    also=(
        ("tensorflow:Tensor", "__matmul__"),
        ("tensorflow:Tensor", "__rmatmul__"),
        ("tensorflow:SparseTensor", "__mul__"),
        ("tensorflow:SparseTensor", "__truediv__"),
    ),
    while_tracing=True,
    by_name=True,
)
def promote(original: Function, attribute: str) -> Function:
    """TensorFlow's operators would refuse mixed dtypes, or truncate a constant."""
    name = attribute.strip("_")
    op = _Operator(name.removeprefix("r"), name.startswith("r"), original)

    @functools.wraps(original)
    def method(tensor: Tensor, *others: Any, **kwargs: Any) -> Any:
        if kwargs or len(others) > 1 or not context.in_non_native_graph():
            return original(tensor, *others, **kwargs)
        values = (tensor, *map(_operand, others))
        is_numeric = all(dtypes.kind_of(x) is not None for x in tensors.leaves(values))
        if not is_numeric or isinstance(values[-1], dict):
            return original(tensor, *others)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        try:
            return _apply(op, values, in_tensorflow=caller.startswith("tensorflow."))
        except Exception as error:
            hide_own_frames(error)
            raise

    return method


def _operand(value: Any) -> Any:
    if (
        isinstance(value, list)
        and len({len(x) for x in value if isinstance(x, list)}) > 1
    ):
        return tf.ragged.constant(value)
    if isinstance(value, tf.Variable):
        return tf.convert_to_tensor(value)
    return value.as_list() if isinstance(value, tf.TensorShape) and value else value


def _apply(op: _Operator, values: tuple[Any, ...], in_tensorflow: bool) -> Any:
    leaves = tensors.leaves(values)
    dtype, is_number = _eager_dtype(op, leaves)
    if _follows_numpy_mode(op, leaves):
        result = op.original(*tensors.map_leaves(tensors.to_tensorflow, values))
    elif _stays_float64(op, leaves):
        result = _answer(op, values, tf.float64)
    else:
        result = _answer(op, values, dtype)
        return eager_values.as_number(result) if is_number else result
    if getattr(result, "dtype", None) != tf.float64:
        return result
    # What one of TensorFlow's own functions returns is taken as it is.
    if is_number or (native.is_foreign and dtype != tf.float64 and not in_tensorflow):
        return eager_values.note(result, result, None if is_number else dtype)
    return result


def _follows_numpy_mode(op: _Operator, leaves: list[TensorLike]) -> bool:
    """Whether the user has given TensorFlow rules of promotion that cover these."""
    if not tf_internals.promotes_by_itself():
        return False
    if op.name in _ARITHMETIC and "bool" in map(dtypes.kind_of, leaves):
        return False
    # Some of its modes take every Python integer for an int32.
    return not any(type(x) is int and abs(x) > tf.int32.max for x in leaves)


def _stays_float64(op: _Operator, leaves: list[TensorLike]) -> bool:
    """Whether TensorFlow gives float64, as it does for `int32 / 2` and from then on."""
    first = leaves[0].dtype
    if any(isinstance(x, tensors.TENSOR_TYPES) and x.dtype != first for x in leaves):
        return False
    dtype = operands.dtype_of(leaves)
    if first == tf.float64:
        return bool(dtype.is_floating)
    return op.name == "truediv" and dtype == first and first in (tf.int32, tf.uint32)


def _eager_dtype(op: _Operator, leaves: list[TensorLike]) -> tuple[DType, bool]:
    """The dtype in which the eager call computes, and whether it gives a number."""
    dtype = operands.dtype_of([*leaves, 1.0] if op.name == "truediv" else leaves)
    if not all(map(_is_python_or_numpy_default, leaves)):
        return dtype, False
    return tf.float64 if dtype.is_floating else dtype, op.name not in _COMPARISONS


def _is_python_or_numpy_default(leaf: TensorLike) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.name in ("int64", "float64")
    return isinstance(leaf, int | float) or eager_values.is_number(leaf)


def _answer(op: _Operator, given: tuple[Any, ...], dtype: DType) -> Tensor:
    values = [operands.to_dtype(value, dtype) for value in given]
    if dtype not in _NO_KERNEL.get(op.name, ()):
        return _compute(op, values)
    if dtype.is_bool and op.name in ("sub", "neg"):
        raise TypeError(
            "The `-` operator is not defined for booleans. Write `^` or `~`, or "
            "cast them with `keras.ops.cast`."
        )
    wide = tf.int64 if dtype.size >= 4 else tf.int32
    result = _compute(op, [tf.cast(value, wide) for value in values])
    if op.name in _COMPARISONS or (op.name == "abs" and not dtype.is_bool):
        return result if op.name in _COMPARISONS else tf.identity(values[0])
    if dtype.is_bool and op.name in ("floordiv", "mod", "pow"):
        return result
    return tf.cast(result, dtype)


def _compute(op: _Operator, values: list[Tensor]) -> Tensor:
    if op.name in _BITWISE and values[0].dtype.is_integer:
        return _BITWISE[op.name](*values)  # The ragged operators take only booleans.
    if op.name == "floordiv" and values[0].dtype.is_floating:
        return ops.call(_floor_divide, op.in_order(values), {})
    if op.name == "matmul" and any(value.shape.rank == 1 for value in values):
        left, right = op.in_order(values)
        axes = [-2] * (left.shape.rank == 1) + [-1] * (right.shape.rank == 1)
        left = left[None] if -2 in axes else left
        return tf.squeeze(left @ (right[:, None] if -1 in axes else right), axes)
    with scopes.natively():  # TensorFlow may hand over to the other operand.
        return op.original(*values)


@replacing(_OUTRANK_NUMPY, "__array_priority__", while_tracing=True, adds=True)
def outrank_numpy(_: None) -> property:
    """In `array * x`, NumPy would freeze a variable, or try to read a ragged tensor."""

    def priority(x: object) -> int:
        if not context.routing():
            raise AttributeError("__array_priority__")
        return 100

    return property(priority)
