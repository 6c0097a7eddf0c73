"""The value of a native tensor, as a TensorFlow tensor on the CPU."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._compat import tf_internals

#: TensorFlow takes over memory that starts at a multiple of this, and copies other.
ALIGNMENT = 64


def aligned_copy(array: Any) -> Any:
    memory = np.empty(array.nbytes + ALIGNMENT, "uint8")
    start = -memory.ctypes.data % ALIGNMENT
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


def view_as_tensor(array: Any) -> tf.Tensor:
    """A tensor in the memory of an aligned array. `tf.constant` would copy it."""
    with tf.device("CPU:0"):
        return tf_internals.EagerTensor(array, tf.constant(0).device)


def are_same(one: Any, other: Any) -> bool:
    """Whether two arrays or tensors have the same bits, so that NaN equals NaN."""
    one, other = np.asarray(one), np.asarray(other)
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.ctypes.data == other.ctypes.data and one.strides == other.strides:
        return True
    if not one.dtype.hasobject:
        words = "uint8" if one.nbytes % 8 else "uint64"
        one, other = (x.ravel().view(words) for x in (one, other))
    return bool(np.array_equal(one, other))


class HostCopy:
    """For a backend whose tensors never change. It does not keep the original."""

    def __init__(self, value: Any, to_numpy: Callable[[Any], Any]) -> None:
        self._original, self._to_numpy = weakref.ref(value), to_numpy
        self.tensor = view_as_tensor(aligned_copy(to_numpy(value)))

    def matches(self, value: Any) -> bool:
        """Whether `tensor` still has the content of `value`."""
        if self._original() is not value:
            if not are_same(self.tensor, self._to_numpy(value)):
                return False
            self._original = weakref.ref(value)
        return True
