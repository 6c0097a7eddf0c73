"""Faults in draws."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._compat.keras_internals import tensorflow_op
from keras_tfdata_patch._core.aliases import TensorLike
from keras_tfdata_patch._fixes.common import as_tensor, shape_of
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._patching import Function


def _draw_shape(shape: Any) -> Any:
    """TensorFlow cannot pack int32 and int64 sizes into one shape."""
    if isinstance(shape, list | tuple):
        return [tf.cast(n, tf.int32) if tf.is_tensor(n) else n for n in shape]
    return shape


@fixes("random", "beta", "binomial", "gamma", "normal", "truncated_normal", "uniform")
def _float_draw(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Keras refuses a parameter whose dtype is not the one that it draws in."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    dtype = tf.as_dtype(given.get("dtype") or keras.config.floatx())
    if dtype == tf.bfloat16 and original.__name__ in ("beta", "gamma"):
        dtype = tf.float32
    names = given.keys() - {"shape", "dtype", "seed"}
    tensors = [name for name in names if tf.is_tensor(given[name])]
    if original.__name__ == "binomial":
        # Its parameters need only agree with each other.
        wide = any(given[name].dtype == tf.float64 for name in tensors)
        dtype = tf.float64 if wide else tf.float32
    given.update({name: tf.cast(given[name], dtype) for name in tensors})
    return original(**given | {"shape": _draw_shape(given["shape"])})


@fixes("random", "randint")
def _randint(
    original: Function,
    shape: Any,
    minval: Any,
    maxval: Any,
    dtype: Any = "int32",
    seed: Any = None,
) -> Any:
    """Keras needs scalar bounds, of the very dtype that it draws in."""
    shape = _draw_shape(shape)
    working = tf.int32 if tf.as_dtype(dtype) == tf.int32 else tf.int64
    low, high = (as_tensor(bound, working) for bound in (minval, maxval))
    if not (low.shape.rank or high.shape.rank):
        return original(shape, low, high, dtype, seed)
    low, high = tf.cast(low, tf.int64), tf.cast(high, tf.int64)
    bits = original(shape, 0, tf.int64.max, "int64", seed)
    return tf.cast(low + bits % tf.maximum(high - low, 1), dtype)


@fixes("random", "dropout")
def _dropout(
    original: Function,
    inputs: TensorLike,
    rate: Any,
    noise_shape: Any = None,
    seed: Any = None,
) -> Any:
    """Keras tests the rate with a Python `if`."""
    if not tf.is_tensor(rate):
        return original(inputs, rate, noise_shape, seed)
    inputs, rate = as_tensor(inputs), tf.cast(rate, tf.float32)
    sizes = shape_of(inputs)
    if noise_shape is not None:
        sizes = [sizes[axis] if n is None else n for axis, n in enumerate(noise_shape)]
    noise = tensorflow_op("random", "uniform")(sizes, dtype="float32", seed=seed)
    scaled = inputs * tf.cast(tf.math.reciprocal_no_nan(1 - rate), inputs.dtype)
    return tf.where(noise >= rate, scaled, tf.zeros_like(inputs))
