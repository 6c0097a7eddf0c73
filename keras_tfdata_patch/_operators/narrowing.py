"""Lets a 64-bit constant keep its bits until it meets the element.

Ops on constants run on the native backend, which cuts them to 32 bits without
knowing what the result will meet. So the result's 64 bits are kept beside it,
for a 64-bit element to find.
"""

import hashlib
import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Nest, TensorLike
from keras_tfdata_patch._dispatch import scopes, tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import dtypes

#: What each tensor would be with 64 bits, and the digest of what it is, by its `id`.
_precise: dict[int, tuple[np.ndarray[Any, Any], bytes]] = {}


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


def is_noted(leaf: TensorLike) -> bool:
    return id(leaf) in _precise


def _is_array(leaf: TensorLike) -> bool:
    return type(leaf) not in (bool, int, float, complex) and bool(dtypes.kind_of(leaf))


def may_lose_bits(leaves: list[TensorLike]) -> bool:
    """Whether a native op on these arguments starts by rounding or narrowing them."""
    arrays = [leaf for leaf in leaves if _is_array(leaf)]
    if not arrays:
        return any(type(leaf) is float for leaf in leaves)
    return any(
        is_noted(x) or dtypes.is_64_bit(keras.backend.standardize_dtype(x.dtype))
        for x in arrays
    )


def note(tensor: TensorLike, precise: TensorLike) -> None:
    """Remembers `precise` for as long as the native `tensor` lives."""
    if not (native.is_tensor(tensor) and isinstance(precise, tf.Tensor)):
        return
    dtype = keras.backend.standardize_dtype(tensor.dtype)
    is_same = dtype in (precise.dtype.name, dtypes.NARROWED.get(precise.dtype.name))
    if is_same and tuple(precise.shape) == tuple(tensor.shape):
        _precise[id(tensor)] = precise.numpy(), _digest(tensor)
        weakref.finalize(tensor, _precise.pop, id(tensor), None)


def restored(leaf: TensorLike) -> TensorLike:
    """`leaf` with its 64 bits, unless it has been written in place since."""
    precise, digest = _precise.get(id(leaf), (None, None))
    if precise is None or digest != _digest(leaf):
        return leaf
    return tensors.eager_constant(precise)


def _digest(tensor: TensorLike) -> bytes:
    if not tensors.is_foreign(tensor):
        return b""  # A graph tensor cannot be written.
    return hashlib.blake2b(tensors.to_numpy(tensor).tobytes()).digest()
