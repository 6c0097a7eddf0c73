"""Gives the eager call's answer wherever TensorFlow's operators have no good one.

TensorFlow refuses two tensors of different dtypes, and casts any other operand
to the tensor's dtype, so that `uint8_images - mean` would wrap around. There is
one rule, whoever calls the operator: if TensorFlow's result loses nothing it
stays, and otherwise the operands are promoted as in the eager call.
"""

import dataclasses
import functools
import operator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._compat import operator_internals
from keras_tfdata_patch._core import context, dtypes, scopes, tensors
from keras_tfdata_patch._core.aliases import DType, Tensor, TensorLike
from keras_tfdata_patch._patching import Function
from keras_tfdata_patch._routing import counterparts, narrowing

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_BITWISE = {
    "and": tf.bitwise.bitwise_and,
    "or": tf.bitwise.bitwise_or,
    "xor": tf.bitwise.bitwise_xor,
}
#: The operators that dense and ragged tensors both have.
NAMES = (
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
#: The operators whose result can leave the range of their operands.
_GROWING = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "pow": operator.pow,
    "matmul": operator.mul,
}


@dataclasses.dataclass(frozen=True)
class _Operator:
    name: str
    #: The tensor stands on the right, as in `__radd__`.
    is_reflected: bool
    original: Function

    def in_order(self, operands: Any) -> Any:
        return operands[::-1] if self.is_reflected else operands


def promote(original: Function, attribute: str) -> Function:
    """Replaces the operator `attribute` of a tensor class."""
    name = attribute.strip("_")
    op = _Operator(name.removeprefix("r"), name.startswith("r"), original)

    @functools.wraps(original)
    def method(tensor: Tensor, *others: Any, **kwargs: Any) -> Any:
        if kwargs or len(others) > 1 or not context.in_non_native_graph():
            return original(tensor, *others, **kwargs)
        operands = (tensor, *map(_operand, others))
        leaves = tensors.leaves(operands)
        is_numeric = all(dtypes.kind_of(leaf) is not None for leaf in leaves)
        if not is_numeric or isinstance(operands[-1], dict):
            return original(tensor, *others)
        return _apply(op, operands)

    return method


def _operand(value: Any) -> Any:
    if isinstance(value, tf.Variable):
        return tf.convert_to_tensor(value)
    return value.as_list() if isinstance(value, tf.TensorShape) and value else value


def _apply(op: _Operator, operands: tuple[Any, ...]) -> Any:
    eager_operands = narrowing.restored(operands)
    dtype, is_number = _eager_dtype(op, eager_operands)
    if eager_operands is not operands or not _loses_nothing(op, operands, dtype):
        answer = _eager_answer(op, eager_operands, dtype)
        return counterparts.as_number(answer) if is_number else answer
    tensor, *others = operands
    result = op.original(tensor, *(_constant(x, tensor.dtype) for x in others))
    if op.name in _COMPARISONS or not isinstance(result, tensors.TENSOR_TYPES):
        return result
    if result.dtype == dtype and not is_number:
        return result
    is_precise = result.dtype in (dtype, tf.float64, tf.complex128)
    value = result if is_precise else _eager_answer(op, operands, dtype)
    return counterparts.note(result, value, None if is_number else dtype)


def _constant(value: TensorLike, dtype: DType) -> TensorLike:
    """Converts a native operand, which a ragged tensor would not understand."""
    return tensors.to_dtype(value, dtype) if tensors.is_foreign(value) else value


# What the eager call does.


def _eager_dtype(op: _Operator, operands: tuple[Any, ...]) -> tuple[DType, bool]:
    """The dtype in which it computes, and whether it gives a Python number."""
    leaves = tensors.leaves(operands)
    graph_tensors = [x for x in leaves if isinstance(x, tensors.TENSOR_TYPES)]
    elements = [x for x in graph_tensors if not counterparts.is_number(x)]
    keeps_64_bits = any(dtypes.is_64_bit(_kind(x, False)) for x in elements)
    kinds = {_kind(leaf, keeps_64_bits) for leaf in leaves}
    if not elements and all(map(_is_python_or_numpy_default, leaves)):
        if op.name == "truediv" or kinds & {float, "float32", "float64"}:
            dtype = tf.float64
        else:
            is_wide = "int64" in kinds or any(map(dtypes.is_64_bit, graph_tensors))
            dtype = tf.int64 if is_wide else tf.int32
        is_number = op.name not in _COMPARISONS
    else:
        if op.name == "truediv":
            kinds.add(float)
        strong = [kind for kind in kinds if isinstance(kind, str)] or ["int32"]
        dtype, is_number = dtypes.promoted(tf.as_dtype(min(strong)), *kinds), False
        if op.name in _COMPARISONS and keeps_64_bits and dtype.is_floating:
            dtype = tf.float64  # float32 would take timestamps for equal.
    if dtype.is_integer:  # A constant that is out of range must not wrap around.
        integers = [int(leaf) for leaf in leaves if _is_integer_constant(leaf)]
        if not _holds(dtype, integers):
            is_enough = dtype.size < 4 and _holds(tf.int32, integers)
            dtype = tf.int32 if is_enough else tf.int64
    return dtype, is_number


def _is_integer_constant(leaf: TensorLike) -> bool:
    if isinstance(leaf, keras.Variable) or dtypes.kind_of(leaf) is not int:
        return False
    return not getattr(leaf, "ndim", 0)


def _holds(dtype: DType, integers: list[int]) -> bool:
    return all(dtype.min <= x <= dtype.max for x in integers)


def _kind(leaf: TensorLike, keeps_64_bits: bool) -> dtypes.Kind:
    if counterpart := counterparts.of(leaf):
        if counterpart.dtype is not None:
            return str(counterpart.dtype.name)
        return float if counterpart.value.dtype.is_floating else int
    if keeps_64_bits and isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.name
    kind = dtypes.kind_of(leaf)
    assert kind is not None  # `promote` has passed on what is no number.
    return kind


def _is_python_or_numpy_default(leaf: TensorLike) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.name in ("int64", "float64")
    return isinstance(leaf, int | float) or counterparts.is_number(leaf)


def _eager_answer(op: _Operator, operands: tuple[Any, ...], dtype: DType) -> Tensor:
    precise = tensors.map_leaves(counterparts.most_precise, operands)
    values = [tensors.to_dtype(operand, dtype) for operand in precise]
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
    if op.name == "matmul" and any(value.shape.rank == 1 for value in values):
        left, right = op.in_order(values)
        axes = [-2] * (left.shape.rank == 1) + [-1] * (right.shape.rank == 1)
        left = left[None] if -2 in axes else left
        return tf.squeeze(left @ (right[:, None] if -1 in axes else right), axes)
    with scopes.natively():  # TensorFlow may hand over to the other operand.
        return op.original(*values)


# What TensorFlow does.


def _loses_nothing(op: _Operator, operands: tuple[Any, ...], eager: DType) -> bool:
    """Whether TensorFlow takes these operands, and damages none of their values."""
    tensor, *others = operands
    dtype, leaves = tensor.dtype, tensors.leaves(others)
    if operator_internals.promotes_by_itself():
        return all(dtypes.kind_of(x) != "bool" for x in (tensor, *leaves)) or (
            op.name not in _ARITHMETIC
        )
    if dtype in _NO_KERNEL.get(op.name, ()):
        return False
    if op.name in _BITWISE and dtype.is_integer:
        if any(isinstance(operand, tf.RaggedTensor) for operand in operands):
            return False
    if op.name == "matmul" and any(map(_is_vector, operands)):
        return False
    if any(map(_is_rounded_number, (tensor, *leaves))):
        return False
    return all(_survives(op, leaf, dtype, eager) for leaf in leaves)


def _is_vector(operand: TensorLike) -> bool:
    shape = np.shape(operand) if isinstance(operand, list | tuple) else None
    return bool(tf.TensorShape(getattr(operand, "shape", shape)).rank == 1)


def _is_rounded_number(value: TensorLike) -> bool:
    precise = counterparts.most_precise(value)
    return counterparts.is_number(value) and (
        value.dtype.is_floating and value.dtype != precise.dtype
    )


def _survives(op: _Operator, leaf: TensorLike, dtype: DType, eager: DType) -> bool:
    """Whether TensorFlow may convert `leaf` to `dtype`, and compute in that."""
    if isinstance(leaf, tensors.TENSOR_TYPES):
        return bool(leaf.dtype == dtype)
    if isinstance(leaf, keras.Variable):  # Its value will change.
        is_rounded = tensors.is_foreign(leaf) and dtype.is_floating
        return bool(leaf.dtype == dtype.name or is_rounded)
    if type(leaf) in (bool, int, float, complex):
        if dtype.is_bool or isinstance(leaf, bool):
            return bool(dtype.is_bool and isinstance(leaf, bool))
        if dtype.is_integer:
            return isinstance(leaf, int) and bool(dtype.min <= leaf <= dtype.max)
        return bool(dtype.is_complex or not isinstance(leaf, complex))
    if dtypes.kind_of(leaf) == dtype.name:
        return True
    array = np.asarray(tensors.to_numpy(leaf) if tensors.is_foreign(leaf) else leaf)
    if dtype.is_bool or not dtypes.fits(array, dtype):
        return False
    return eager == dtype or not (dtype.is_integer and _may_wrap(op, dtype, array))


def _may_wrap(op: _Operator, dtype: DType, constant: np.ndarray[Any, Any]) -> bool:
    """Whether usual values of `dtype` and `constant` give a result beyond `dtype`.

    Pixels and samples use the whole range of 8 or 16 bits. Ids, counts and
    sizes are taken to use half of their 32 or 64.
    """
    if op.name not in _GROWING or not constant.size:
        return False
    if op.name == "matmul" and dtype.size < 4:
        return True
    limit = 2 ** (4 * dtype.size - 1) - 1 if dtype.size >= 4 else np.inf
    usual = np.array([[max(dtype.min, -limit)], [min(dtype.max, limit)]], float)
    extremes = np.array([constant.min(), constant.max()], float)
    with np.errstate(all="ignore"):
        results = _GROWING[op.name](*op.in_order((usual, extremes)))
    return not dtypes.fits(results, dtype)


def outrank_numpy(_: None) -> property:
    """Makes `array * ragged` call `RaggedTensor.__rmul__`, as for a dense tensor."""

    def priority(tensor: Tensor) -> int:
        if not context.in_non_native_graph():
            raise AttributeError("__array_priority__")
        return 100

    return property(priority)
