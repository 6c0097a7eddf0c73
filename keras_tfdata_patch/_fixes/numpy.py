"""Faults in the NumPy functions."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core.types import TensorLike
from keras_tfdata_patch._fixes.common import (
    as_tensor,
    between,
    int32_vector,
    is_static,
    promoted,
    shape_of,
)
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function


@fixes("numpy", "array_split")
def _array_split(
    original: Function, x: TensorLike, indices_or_sections: int, axis: int = 0
) -> Any:
    """Keras multiplies a list by a tensor, and silently gets one piece."""
    x, count = as_tensor(x), indices_or_sections
    if x.shape[axis] is not None:
        return original(x, count, axis)
    sizes = (tf.shape(x)[axis] + tf.range(count - 1, -1, -1)) // count
    return tf.split(x, sizes, axis=axis, num=count)


@fixes("numpy", "split", "vsplit", "hsplit", "dsplit")
def _split(
    original: Function,
    x: TensorLike,
    indices_or_sections: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Keras subtracts the last index from an unknown size."""
    x = as_tensor(x)
    axes = {"vsplit": 0, "hsplit": min(1, x.shape.rank - 1), "dsplit": 2}
    axis = axes.get(original.__name__, args[0] if args else kwargs.get("axis", 0))
    if isinstance(indices_or_sections, int) or x.shape[axis] is not None:
        return original(x, indices_or_sections, *args, **kwargs)
    edges = [None, *tf.unstack(int32_vector(indices_or_sections)), None]
    return [between(x, *ends, axis) for ends in itertools.pairwise(edges)]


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
    _: Function,
    x1: TensorLike,
    x2: TensorLike,
    assume_unique: bool = False,
    invert: bool = False,
) -> Any:
    """Keras tests the sizes with a Python `if`, which fails in any graph."""
    x1, x2 = promoted(x1, x2)
    candidates = tf.unique(tf.reshape(x2, [-1])).y
    found = tf.reduce_any(tf.equal(x1[..., None], candidates), axis=-1)
    return ~found if invert else found


@fixes("numpy", "isfinite", "isinf", "isnan")
def _test_for_special_values(original: Function, x: TensorLike) -> Any:
    """For integers, Keras fills a static shape."""
    if isinstance(x, tf.Tensor) and (x.dtype.is_integer or x.dtype.is_bool):
        x = tf.cast(x, tf.float32)
    return original(x)


@fixes("numpy", "select", changes_results=True)
def _select(
    original: Function, condlist: Any, choicelist: Any, default: Any = 0
) -> Any:
    """Keras promotes by NumPy's rules, which make float64 of integers and floats."""
    choices = [as_tensor(choice) for choice in choicelist]
    kind = type(default) if type(default) in (int, float) else as_tensor(default).dtype
    dtype = keras.backend.result_type(*(x.dtype for x in choices), kind)
    choices = [tf.cast(choice, dtype) for choice in choices]
    return original(condlist, choices, as_tensor(default, dtype))


@fixes("numpy", "sum", "prod", "nansum", "nanprod", "trace", changes_results=True)
def _accumulate(original: Function, x: TensorLike, *args: Any, **kwargs: Any) -> Any:
    """Keras accumulates uint8 in uint32, but on PyTorch in int32."""
    is_uint8 = tf.is_tensor(x) and x.dtype == tf.uint8
    if is_uint8 and native.uint8_accumulator != "uint32":
        x = tf.cast(x, native.uint8_accumulator)
    return original(x, *args, **kwargs)


@fixes("numpy", "roll")
def _roll(original: Function, x: TensorLike, shift: Any, axis: Any = None) -> Any:
    """Keras takes only Python integers as the shift along an axis."""
    if axis is None or not any(map(tf.is_tensor, tf.nest.flatten(shift))):
        return original(x, shift, axis)
    shifts, axes = (tf.reshape(int32_vector(each), [-1]) for each in (shift, axis))
    return tf.roll(as_tensor(x), shifts + 0 * axes, axes + 0 * shifts)  # Broadcast.


@fixes("numpy", "digitize")
def _digitize(original: Function, x: TensorLike, bins: TensorLike) -> Any:
    """Keras iterates over the bins, which a graph cannot do with a tensor.

    It also rounds integer bins to float32, unlike other backends.
    """
    if not any(map(tf.is_tensor, tf.nest.flatten(bins))):
        if not native.is_foreign or np.asarray(bins).dtype.kind != "i":
            return original(x, bins)

    def search(values: TensorLike) -> Any:
        edges, values = promoted(bins, values)
        found = tf.searchsorted(edges, tf.reshape(values, [-1]), side="right")
        return tf.reshape(found, shape_of(values))

    if isinstance(x, tf.SparseTensor | tf.RaggedTensor):
        return x.with_values(_digitize(original, x.values, bins))
    return search(x)


@fixes("numpy", "searchsorted", changes_results=True)
def _searchsorted(
    original: Function,
    sorted_sequence: TensorLike,
    values: TensorLike,
    side: str = "left",
) -> Any:
    """Keras does not promote, and answers in int64 if the length is unknown."""
    return tf.cast(original(*promoted(sorted_sequence, values), side), tf.int32)


@fixes("numpy", "bartlett")
def _bartlett(_: Function, x: TensorLike) -> Any:
    """Keras tests the length with a Python `if`, which fails in any graph."""
    length = tf.cast(x, tf.float32)
    middle = (length - 1) / 2
    window = 1 - tf.math.divide_no_nan(tf.abs(tf.range(length) - middle), middle)
    return tf.cast(window, keras.config.floatx())


@fixes("numpy", "tri")
def _tri(
    original: Function, N: Any, M: Any = None, k: Any = 0, dtype: Any = None
) -> Any:
    """Keras compares the sizes with a Python `if`."""
    if not any(map(tf.is_tensor, (N, M, k))):
        return original(N, M, k, dtype)
    N, M, k = (tf.cast(n, tf.int32) for n in (N, N if M is None else M, k))
    below = tf.range(M) <= tf.range(N)[:, None] + k
    return tf.cast(below, dtype or keras.config.floatx())


@fixes("numpy", "vectorize")
def _vectorize(
    _: Function, pyfunc: Function, *, excluded: Any = None, signature: str | None = None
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
