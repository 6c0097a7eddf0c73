"""Chooses the dtype in which operands meet, for operators, ops and branches.

It is the one that `keras.ops` would choose, but for a 64-bit element. Keras would
cut an int64 to float32 as soon as it meets a float, and round a Python float to
float32 before it looks at the other operand.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, TensorLike
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._operators import dtypes, eager_values, narrowing
from keras_tfdata_patch._patching import Function

# Only its parameter's name tells the operand `[0, 1]` from the axes `[0, 1]`.
_PROMOTED = frozenset(
    """a array b bins choicelist default default_value operands sorted_sequence start
    step stop threshold values weights x x1 x2 x_max x_min xs y""".split()
)
_VALUES = _PROMOTED | frozenset(
    """bias coordinates counts data depthwise_kernel end_points fill_value images input
    inputs kernel key logits maxval mean minval offset output pointwise_kernel
    predictions probabilities query scale start_points stddev transform translation
    updates value variance""".split()
)
_INDICES = frozenset(
    """condition condlist indices mask output_length segment_ids sequence_lengths
    target target_length targets""".split()
)
_SIZES = frozenset(
    "newshape noise_shape num_classes pad_width repeats shape start_indices".split()
)
#: The parameters that hold several operands, and the ops whose `x` does.
_SEVERAL = frozenset(
    """choicelist condlist operands xs
    fft fft2 ifft2 irfft istft meshgrid stack""".split()
)
#: The ops that do not compute with their operands, and take any structure.
_PASS_THROUGH = frozenset({"is_tensor", "map", "scan", "switch"})
#: The ops of which one operand must stay an integer.
_UNPROMOTED = frozenset({"bincount", "ldexp"})

_signature = functools.cache(inspect.signature)


def is_64_bit_element(leaf: TensorLike) -> bool:
    return dtypes.widens_floats(leaf) and eager_values.of(leaf) is None


def dtype_of(leaves: Sequence[TensorLike]) -> DType:
    """The dtype in which numbers, arrays and tensors meet."""
    has_64_bits = any(map(is_64_bit_element, leaves))
    kinds = {_kind(leaf, has_64_bits) for leaf in leaves}
    strong = [kind for kind in kinds if isinstance(kind, str)] or ["int32"]
    dtype = dtypes.promoted_dtype(tf.as_dtype(min(strong)), *kinds)
    if dtype.is_floating and has_64_bits:
        return tf.float64
    if dtype.is_integer:  # A constant that is out of range must not wrap around.
        integers = [int(leaf) for leaf in leaves if _is_integer_constant(leaf)]
        if not _holds(dtype, integers):
            return (
                tf.int32 if dtype.size < 4 and _holds(tf.int32, integers) else tf.int64
            )
    return dtype


def _kind(leaf: TensorLike, has_64_bits: bool) -> dtypes.Kind:
    if eager_value := eager_values.of(leaf):
        if eager_value.dtype is not None:
            return str(eager_value.dtype.name)
        if eager_value.value.dtype == tf.int64:
            return "int64"
        return float if eager_value.value.dtype.is_floating else int
    if has_64_bits and isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.name
    kind = dtypes.kind_of(leaf)
    assert kind is not None  # Callers pass on what is no number.
    return kind


def _is_integer_constant(leaf: TensorLike) -> bool:
    if isinstance(leaf, keras.Variable) or dtypes.kind_of(leaf) is not int:
        return False
    return not getattr(leaf, "ndim", 0)


def _holds(dtype: DType, integers: list[int]) -> bool:
    return all(dtype.min <= x <= dtype.max for x in integers)


def to_dtype(operand: TensorLike, dtype: DType) -> Any:
    """Converts `operand` from the most precise form that is known of it."""
    if dtypes.is_64_bit(dtype):
        operand = tensors.map_leaves(narrowing.restored, operand)
    operand = tensors.map_leaves(eager_values.most_precise, operand)
    return tensors.to_dtype(operand, dtype)


def prepared(
    op: Function, args: Any, kwargs: dict[str, Any], as_64_bit: bool = False
) -> Any:
    """The arguments of a backend op, with no list as an operand and no bits to lose."""
    leaves = tensors.leaves((args, kwargs))
    has_lists = any(isinstance(x, list | tuple) for x in (*args, *kwargs.values()))
    if (
        op.__name__ in _PASS_THROUGH
        or op.__name__[0] == "_"
        or not (as_64_bit or has_lists or any(map(dtypes.is_64_bit, leaves)))
    ):
        return args, kwargs
    call = _signature(op).bind(*args, **kwargs)
    given = call.arguments
    asked = given.get("dtype") and keras.backend.standardize_dtype(given["dtype"])
    has_64_bits = (
        as_64_bit
        or dtypes.is_64_bit(asked)
        or any(
            is_64_bit_element(leaf)
            for name in given.keys() & _VALUES
            for leaf in tensors.leaves(given[name])
        )
    )
    for name, value in given.items():
        if name in _SIZES:
            given[name] = tensors.map_leaves(_as_size, value)
        elif name in _VALUES or name in _INDICES:
            join = functools.partial(_joined, has_64_bits)
            is_several = (op.__name__ if name == "x" else name) in _SEVERAL
            if is_several and isinstance(value, list | tuple):
                given[name] = tuple(map(join, value))
            else:
                given[name] = join(value)
    if has_64_bits:
        _widen(given, () if op.__name__ in _UNPROMOTED else given.keys() & _PROMOTED)
    return call.args, call.kwargs


def _as_size(size: Any) -> Any:
    """TensorFlow cannot pack int32 and int64 sizes into one shape."""
    is_int64 = isinstance(size, tf.Tensor) and size.dtype == tf.int64
    return tf.cast(size, tf.int32) if is_int64 and size.shape.rank == 0 else size


def _joined(has_64_bits: bool, operand: TensorLike) -> TensorLike:
    """Makes one array or tensor of an operand that is written as a list."""
    if not isinstance(operand, list | tuple):
        return operand
    leaves = tensors.leaves(operand)
    if any(dtypes.kind_of(leaf) is None for leaf in leaves):
        return tf.convert_to_tensor(operand)
    if any(tf.is_tensor(leaf) or tensors.is_foreign(leaf) for leaf in leaves):
        dtype = dtype_of(leaves)
        is_widened = has_64_bits and dtype.is_floating
        return to_dtype(operand, tf.float64 if is_widened else dtype)
    array = np.asarray(operand)
    return array if has_64_bits else dtypes.narrow(array)


def _widen(given: dict[str, Any], promoted: Any) -> None:
    """Gives 64 bits to whatever meets a 64-bit element."""

    def precise(leaf: TensorLike) -> TensorLike:
        if type(leaf) is float:
            return np.float64(leaf)
        if eager_values.of(leaf) and leaf.dtype.is_floating:
            return tf.identity(eager_values.most_precise(leaf))
        return narrowing.restored(leaf)

    def as_float64(leaf: TensorLike) -> TensorLike:
        is_array = hasattr(leaf, "dtype") and not isinstance(leaf, float)
        return tensors.to_dtype(leaf, tf.float64) if is_array else leaf

    given.update(tensors.map_leaves(precise, given))
    leaves = [x for name in promoted for x in tensors.leaves(given[name])]
    leaves = [leaf for leaf in leaves if dtypes.kind_of(leaf) is not None]
    if len(leaves) > 1 and dtype_of(leaves).is_floating:
        given.update({x: tensors.map_leaves(as_float64, given[x]) for x in promoted})
