"""Faults in draws."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes import internals
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import arguments_of, as_tensor, shape_of
from keras_tfdata_patch._operators import dtypes
from keras_tfdata_patch._patching import Function


@fixes("random", "beta")
def _beta(
    original: Function, shape: Any, alpha: Any, beta: Any, dtype: Any, seed: Any
) -> Any:
    """Keras divides gamma draws. For small parameters both underflow, and give 0.5."""
    if not context.in_non_native_graph():
        return _float_draw(original, shape, alpha, beta, dtype, seed)
    seed = internals.draw_seed(seed)
    tiny = np.finfo("float64").tiny

    def log_of_gamma(parameter: Any, offset: int) -> Tensor:
        parameter = tf.broadcast_to(as_tensor(parameter, tf.float64), shape)
        draws = tf.random.stateless_gamma(
            shape, seed + offset, parameter, dtype="float64"
        )
        # Below any bound this small, the density is a power, whatever the bound is.
        below = tf.random.stateless_uniform(shape, seed + (offset + 1), dtype="float64")
        deeper = tf.math.log1p(-below) / parameter
        return tf.math.log(draws) + tf.where(
            draws > tiny, tf.zeros_like(deeper), deeper
        )

    # With these offsets, the gamma draws are Keras's own.
    odds = log_of_gamma(alpha, 0) - log_of_gamma(beta, 12)
    return tf.cast(tf.sigmoid(odds), dtype or keras.config.floatx())


@fixes("random", "binomial", "gamma")
def _float_draw(original: Function, *args: Any) -> Any:
    """Keras refuses a parameter whose dtype is not the one that it draws in."""
    given = arguments_of(original, *args)
    dtype = tf.as_dtype(given["dtype"] or keras.config.floatx())
    if dtype == tf.bfloat16 and original.__name__ in ("beta", "gamma"):
        dtype = tf.float32
    names = given.keys() - {"shape", "dtype", "seed"}
    tensors = [name for name in names if tf.is_tensor(given[name])]
    if original.__name__ == "binomial":
        # Its parameters need only agree with each other.
        wide = any(given[name].dtype == tf.float64 for name in tensors)
        dtype = tf.float64 if wide else tf.float32
    given.update({name: tf.cast(given[name], dtype) for name in tensors})
    return original(**given)


@fixes("random", "normal", "truncated_normal", "uniform")
def _draw_around_64_bits(original: Function, *args: Any) -> Any:
    """Keras cuts the parameters to `floatx`. The draw itself needs no more bits."""
    given = arguments_of(original, *args)
    names = ("minval", "maxval") if "minval" in given else ("mean", "stddev")
    is_wide = any(dtypes.widens_floats(given[name]) for name in names)
    if given["dtype"] or not (is_wide and context.in_non_native_graph()):
        return _float_draw(original, *args)
    offset, scale = (as_tensor(given.pop(name), tf.float64) for name in names)
    scale = scale - offset if "minval" in names else scale
    return offset + scale * tf.cast(original(**given), tf.float64)


@fixes("random", "categorical", wrong_by_numpy=True)
def _categorical(
    original: Function, logits: TensorLike, num_samples: Any, *args: Any
) -> Any:
    """TensorFlow skips infinite logits. If all are, it draws a class past the last."""
    logits = as_tensor(logits)
    logits = tf.minimum(logits, logits.dtype.max)
    drawn = original(logits, tf.cast(num_samples, tf.int32), *args)
    has_choice = tf.reduce_any(tf.math.is_finite(logits), -1, keepdims=True)
    return tf.where(has_choice, drawn, tf.zeros_like(drawn))


@fixes("random", "randint")
def _randint(
    original: Function, shape: Any, minval: Any, maxval: Any, dtype: Any, seed: Any
) -> Any:
    """Keras needs unequal scalar bounds, of the very dtype that it draws in."""
    working = tf.int32 if tf.as_dtype(dtype) == tf.int32 else tf.int64
    for bound in filter(dtypes.widens_floats, (minval, maxval)):
        if working == tf.int32:
            fits = tf.reduce_all(tf.abs(bound) <= tf.int32.max)
            message = "A bound of `randint` is beyond int32. Pass int64 as `dtype`."
            tf.debugging.Assert(fits, [message])
    low, high = (as_tensor(bound, working) for bound in (minval, maxval))
    if not (low.shape.rank or high.shape.rank):
        high += tf.cast(tf.equal(low, high), working)
        return original(shape, low, high, dtype, seed)
    low, high = tf.cast(low, tf.int64), tf.cast(high, tf.int64)
    bits = original(shape, 0, np.int64(tf.int64.max), "int64", seed)
    return tf.cast(low + bits % tf.maximum(high - low, 1), dtype)


@fixes("random", "dropout")
def _dropout(
    original: Function, inputs: TensorLike, rate: Any, noise_shape: Any, seed: Any
) -> Any:
    """Keras tests the rate with a Python `if`."""
    if not tf.is_tensor(rate):
        return original(inputs, rate, noise_shape, seed)
    inputs, rate = as_tensor(inputs), tf.cast(rate, tf.float32)
    sizes = shape_of(inputs)
    if noise_shape is not None:
        sizes = [sizes[axis] if n is None else n for axis, n in enumerate(noise_shape)]
    noise = keras_internals.tensorflow_op("random", "uniform")(
        sizes, dtype="float32", seed=seed
    )
    scaled = inputs * tf.cast(tf.math.reciprocal_no_nan(1 - rate), inputs.dtype)
    return tf.where(noise >= rate, scaled, tf.zeros_like(inputs))
