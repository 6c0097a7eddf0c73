"""Tries a rewrite against the kernel that it replaces, before it is the default.

Some rewrites take the steps of one of TensorFlow's kernels in the same order. That
gives the same bits only if the kernel was built as expected: a compiler may fuse
its multiply-adds, as on ARM, and a library may sum in another order.
"""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core import scopes
from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._optimizer.ir import Array


def noise(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, "float32")


def agree(
    kernel: Callable[..., Tensor],
    rewrite: Callable[..., Tensor],
    inputs: Sequence[Array],
) -> bool:
    with scopes.outside_graph(), tf.device("CPU:0"):
        tensors = list(map(tf.constant, inputs))
        if not tf.executing_eagerly():
            return False
        return _bits(kernel(*tensors).numpy()) == _bits(rewrite(*tensors).numpy())


def _bits(array: Array) -> bytes:
    return np.where(np.isnan(array), np.nan, array).tobytes()
