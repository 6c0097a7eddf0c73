"""Lets a 64-bit constant keep its bits until it meets the element.

Keras converts an op's constants before it calls the op. They go to the native
backend, which cuts them to 32 bits without knowing what they will meet.
"""

import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core import dtypes, scopes, tensors
from keras_tfdata_patch._core.aliases import Nest, TensorLike
from keras_tfdata_patch._native import native

#: The array that each narrowed tensor was made of, by `id` of the tensor.
_sources: dict[int, np.ndarray[Any, Any]] = {}


def would_wrap(arguments: Nest) -> bool:
    """Whether the native backend would wrap around integers in `arguments`."""
    leaves = tensors.leaves(arguments)
    if not any(map(_needs_64_bits, leaves)):
        return False
    if any(map(dtypes.is_64_bit, filter(_names_dtype, leaves))):
        return native.truncates_64_bits
    with scopes.natively():
        converted = keras.ops.convert_to_tensor(np.zeros(1, "int64"))
    return not dtypes.is_64_bit(keras.backend.standardize_dtype(converted.dtype))


def _names_dtype(value: object) -> bool:
    return isinstance(value, str | tf.DType)


def _needs_64_bits(value: TensorLike) -> bool:
    if isinstance(value, tf.Tensor) and value.dtype == tf.int64:
        value = value.numpy()
    return (
        isinstance(value, np.ndarray | np.generic)
        and value.dtype == np.int64
        and dtypes.narrow(value).dtype == np.int64
    )


def with_wide_integers(values: TensorLike) -> TensorLike:
    """Makes an array of Python integers, if one of them needs 64 bits."""
    leaves = tensors.leaves(values)
    if leaves and all(type(leaf) is int for leaf in leaves):
        array = np.asarray(values)
        return array if _needs_64_bits(array) else values
    return values


def note_conversion(values: TensorLike, dtype: Any, tensor: TensorLike) -> None:
    """Remembers `values` for as long as `tensor` lives, if it has lost bits."""
    if not (dtype is None or dtypes.is_64_bit(keras.backend.standardize_dtype(dtype))):
        return
    host_types = np.ndarray | np.generic | int | float
    if not all(isinstance(leaf, host_types) for leaf in tensors.leaves(values)):
        return
    source = np.asarray(values)
    narrowed = dtypes.NARROWED.get(source.dtype.name)
    if narrowed == keras.backend.standardize_dtype(tensor.dtype):
        _sources[id(tensor)] = source
        weakref.finalize(tensor, _sources.pop, id(tensor), None)


def restored(arguments: Nest) -> Any:
    """Gives constants their 64 bits back, if a graph tensor has the same dtype."""
    if not _sources:
        return arguments
    leaves = tensors.leaves(arguments)
    wanted = {x.dtype.name for x in leaves if isinstance(x, tensors.TENSOR_TYPES)}

    def restore(leaf: TensorLike) -> TensorLike:
        source = _sources.get(id(leaf))
        if source is None or source.dtype.name not in wanted:
            return leaf
        now = tensors.to_numpy(leaf)  # Either may have been written in place.
        is_intact = np.array_equal(source.astype(now.dtype), now, equal_nan=True)
        return tensors.eager_constant(source) if is_intact else leaf

    return tensors.map_leaves(restore, arguments)
