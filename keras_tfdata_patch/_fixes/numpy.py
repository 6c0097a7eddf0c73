"""Faults in the NumPy functions."""

import math
import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Tensor, TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import (
    alike_in_shape,
    as_tensor,
    is_dense,
    is_static,
    shape_of,
)
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import dtypes
from keras_tfdata_patch._operators.dtypes import promoted
from keras_tfdata_patch._patching import Function


@fixes("numpy", "gcd", "lcm")
def _gcd_and_lcm(original: Function, x1: TensorLike, x2: TensorLike) -> Any:
    """Keras broadcasts to a static shape."""
    if is_static(as_tensor(x1), as_tensor(x2)):
        return original(x1, x2)
    x1, x2 = promoted(x1, x2)
    if not x1.dtype.is_integer:
        raise TypeError(f"Arguments to `{original.__name__}` must be integers.")
    if not x1.dtype.is_unsigned:
        x1, x2 = tf.abs(x1), tf.abs(x2)
    x1, x2 = x1 + tf.zeros_like(x2), x2 + tf.zeros_like(x1)

    def euclid(a: TensorLike, b: TensorLike) -> Any:
        return tf.where(b == 0, a, b), a % tf.maximum(b, 1)

    divisor, _ = tf.while_loop(lambda a, b: tf.reduce_any(b != 0), euclid, (x1, x2))
    return divisor if original.__name__ == "gcd" else x1 // tf.maximum(divisor, 1) * x2


@fixes("numpy", "isin")
def _isin(
    _: Function, x1: TensorLike, x2: TensorLike, assume_unique: bool, invert: bool
) -> Any:
    """Keras tests the sizes with a Python `if`, which fails in any graph."""
    x1, x2 = promoted(x1, x2)
    candidates = tf.unique(tf.reshape(x2, [-1])).y
    found = tf.reduce_any(tf.equal(x1[..., None], candidates), axis=-1)
    return ~found if invert else found


@fixes("numpy", "angle", wrong_by_numpy=True)
def _angle(original: Function, x: TensorLike) -> Any:
    """TensorFlow gives 0 for a real NaN."""
    x = as_tensor(x)
    angle = original(x)
    if not x.dtype.is_floating:
        return angle
    return tf.where(tf.math.is_nan(x), tf.cast(x, angle.dtype), angle)


@fixes("numpy", "average")
def _average(original: Function, x: TensorLike, axis: Any, weights: Any) -> Any:
    """Keras takes an unknown size for one that differs from the weights'."""
    if weights is None or not is_dense(x):
        return original(x, axis, weights)
    x, weights = as_tensor(x), as_tensor(weights)
    axes = tf.nest.flatten(axis)
    if weights.shape.rank == 1 != x.shape.rank and axis is not None and len(axes) == 1:
        shape = x.shape.as_list()
        shape[axes[0]] = shape[axes[0]] or weights.shape[0]
        x = tf.ensure_shape(x, shape)
        return original(x, axis, tf.ensure_shape(weights, [shape[axes[0]]]))
    x, weights = alike_in_shape(x, weights)
    return original(x, axis, weights)


@fixes("numpy", "select", changes_results=True)
def _select(original: Function, condlist: Any, choicelist: Any, default: Any) -> Any:
    """Keras promotes by NumPy's rules, which make float64 of integers and floats."""
    choices = [as_tensor(choice) for choice in choicelist]
    kind = type(default) if type(default) in (int, float) else as_tensor(default).dtype
    dtype = keras.backend.result_type(*(x.dtype for x in choices), kind)
    choices = [tf.cast(choice, dtype) for choice in choices]
    return original(condlist, choices, as_tensor(default, dtype))


@fixes("numpy", "sum", "prod", "nansum", "nanprod", "trace", changes_results=True)
def _accumulate(original: Function, x: TensorLike, *args: Any) -> Any:
    """Keras accumulates uint8 in uint32, but on PyTorch in int32."""
    is_uint8 = tf.is_tensor(x) and x.dtype == tf.uint8
    if is_uint8 and native.uint8_accumulator != "uint32":
        x = tf.cast(x, native.uint8_accumulator)
    return original(x, *args)


def _are_integers(*kinds: DType) -> bool:
    """Whether they promote to an integer, as a bool beside one does."""
    numbers = [kind for kind in kinds if not kind.is_bool]
    return bool(numbers) and all(kind.is_integer for kind in numbers)


def _matmul(x1: Tensor, x2: Tensor) -> Tensor:
    return _dot(x1, x2) if 1 in (x1.shape.rank, x2.shape.rank) else tf.matmul(x1, x2)


def _dot(x1: Tensor, x2: Tensor) -> Tensor:
    return tf.tensordot(x1, x2, [[-1], [-min(x2.shape.rank, 2)]])


_PRODUCTS: dict[str, Function] = {
    "dot": _dot,
    "inner": lambda x1, x2: tf.tensordot(x1, x2, [[-1], [-1]]),
    "matmul": _matmul,
    "vdot": lambda x1, x2: _dot(tf.reshape(x1, [-1]), tf.reshape(x2, [-1])),
}


@fixes("numpy", *_PRODUCTS)
def _product(original: Function, x1: TensorLike, x2: TensorLike) -> Any:
    """Keras multiplies integers as float32, which holds only 24 bits.

    Its `inner` also builds a branch for scalars, which refuses other shapes.
    """
    name = original.__name__
    if not (is_dense(x1) and is_dense(x2)):
        return original(x1, x2)
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if None in (x1.shape.rank, x2.shape.rank):
        return original(x1, x2)
    product = _PRODUCTS[name] if x1.shape.rank and x2.shape.rank else tf.multiply
    # TensorFlow has no GPU kernels for these, which a model may need.
    integers = _are_integers(x1.dtype, x2.dtype) and context.in_non_native_graph()
    if integers and not (name == "matmul" and x1.dtype == x2.dtype == tf.int8):
        x1, x2 = promoted(x1, x2)
        return tf.cast(product(tf.cast(x1, tf.int64), tf.cast(x2, tf.int64)), x1.dtype)
    if name != "inner":
        return original(x1, x2)
    dtype = promoted(x1, x2)[0].dtype
    return tf.cast(product(*promoted(x1, x2, 1.0)[:2]), dtype)


@fixes("numpy", "einsum", wrong_by_numpy=True)
def _einsum(original: Function, subscripts: str, *operands: Any, **kwargs: Any) -> Any:
    """Keras multiplies integers as float32, unless all are int8."""
    kinds = {as_tensor(x).dtype for x in operands}
    if kinds == {tf.int8} or not _are_integers(*kinds):
        return original(subscripts, *operands, **kwargs)
    values = promoted(*operands)
    wide = (tf.cast(x, tf.int64) for x in values)
    return tf.cast(tf.einsum(subscripts, *wide, **kwargs), values[0].dtype)


@fixes("numpy", "full", wrong_by_numpy=True)
def _full(original: Function, shape: Any, fill_value: Any, dtype: Any) -> Any:
    """Keras cuts a 64-bit value to `floatx`."""
    is_wide = dtype is None and dtypes.is_64_bit(fill_value)
    return original(shape, fill_value, "float64" if is_wide else dtype)


@fixes("numpy", "round", wrong_by_numpy=True)
def _round(original: Function, x: TensorLike, decimals: int) -> Any:
    """Keras rounds a 64-bit value by way of float32."""
    if not (decimals and dtypes.is_64_bit(x)):
        return original(x, decimals)
    if x.dtype.is_floating:
        unit = 10.0 ** abs(decimals)
        return tf.round(x * unit) / unit if decimals > 0 else tf.round(x / unit) * unit
    if decimals > 0 or not x.dtype.is_integer:
        return original(x, decimals)
    unit = 10**-decimals
    count, rest = x // unit, x % unit
    return (count + tf.cast(2 * rest + count % 2 > unit, x.dtype)) * unit


@fixes("numpy", "vectorize")
def _vectorize(
    _: Function, pyfunc: Function, *, excluded: Any, signature: str | None
) -> Function:
    """Keras's version refuses every argument that has an axis to map over."""

    def vectorized(*args: Any, **kwargs: Any) -> Any:
        mapped = [i for i in range(len(args)) if i not in (excluded or ())]
        tensors = [as_tensor(args[i]) for i in mapped]
        core_ranks = [0] * len(mapped)
        if signature is not None:
            groups = re.findall(r"\((.*?)\)", signature.partition("->")[0])
            core_ranks = [len(re.findall(r"\w+", group)) for group in groups]
        ranks = [x.shape.rank - n for x, n in zip(tensors, core_ranks, strict=True)]
        # Broadcasting a value of each loop shape keeps what is known statically.
        loop_shape = shape_of(
            sum(tf.zeros(shape_of(x)[:n]) for x, n in zip(tensors, ranks, strict=True))
        )

        def as_rows(x: TensorLike, rank: int) -> Any:
            core_shape = shape_of(x)[rank:]
            x = tf.broadcast_to(x, loop_shape + core_shape)
            return tf.reshape(x, (math.prod(loop_shape), *core_shape))

        def call(row: Sequence[Any]) -> Any:
            arguments = dict(enumerate(args)) | dict(zip(mapped, row, strict=True))
            return pyfunc(*arguments.values(), **kwargs)

        return tf.nest.map_structure(
            lambda rows: tf.reshape(rows, loop_shape + shape_of(rows)[1:]),
            tf.vectorized_map(call, list(map(as_rows, tensors, ranks))),
        )

    return vectorized
