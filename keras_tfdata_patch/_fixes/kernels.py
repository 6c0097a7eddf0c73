"""Dtypes that the other backends take, and for which TensorFlow has no kernel."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Tensor, TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import (
    alike_in_shape,
    arguments_of,
    as_tensor,
    is_dense,
)
from keras_tfdata_patch._operators.dtypes import float_for, promoted
from keras_tfdata_patch._patching import Function

_HALVES = (tf.float16, tf.bfloat16)


def _casting(choose: Callable[[DType], Any], *parameters: str) -> Function:
    """A fix that gives the tensors among `parameters` the dtype that it chooses."""

    def cast(x: TensorLike) -> TensorLike:
        if not (hasattr(x, "dtype") and is_dense(x)):
            return x
        return tf.cast(x, choose(tf.as_dtype(x.dtype)))

    def fix(original: Function, *args: Any) -> Any:
        given = arguments_of(original, *args)
        for name in given.keys() & parameters:
            given[name] = tf.nest.map_structure(cast, given[name])
        return original(**given)

    return fix


def _index(dtype: DType) -> Any:
    if not dtype.is_integer:
        return dtype
    return tf.int32 if dtype.size < 4 or dtype == tf.int32 else tf.int64


@fixes("nn", "sparsemax")
@fixes("numpy", "i0")
def _in_full_precision(original: Function, x: TensorLike, *args: Any) -> Any:
    """TensorFlow has no kernel for half precision, and `sparsemax` needs floats."""
    x = as_tensor(x)
    if original.__name__ == "sparsemax":
        x = tf.cast(x, float_for(x.dtype))
    if x.dtype not in _HALVES:
        return original(x, *args)
    return tf.cast(original(tf.cast(x, tf.float32), *args), x.dtype)


# These refuse integers, or compute with them and so round the result down.
_in_floats = _casting(float_for, "x", "logits")
fixes("math", "rfft")(_in_floats)
fixes("nn", "moments", "tanh_shrink")(_in_floats)
fixes("nn", "celu", "elu", "gelu", "log_sigmoid", "softplus")(_in_floats)

# For integers, `isnan` and its kin need a static shape, and `sobel_edges` raises.
_as_float32 = _casting(
    lambda dtype: tf.float32 if dtype.is_integer or dtype.is_bool else dtype,
    "x",
    "images",
)
fixes("numpy", "isfinite", "isinf", "isnan")(_as_float32)
fixes("image", "sobel_edges")(_as_float32)

# These compare integers exactly, whatever the tolerance.
_as_float64 = _casting(
    lambda dtype: tf.float64 if dtype.is_integer else dtype, "x1", "x2"
)
fixes("numpy", "allclose", "isclose", wrong_by_numpy=True)(_as_float64)

# It refuses narrow indices, or lets a negative one overflow.
fixes("numpy", "take")(_casting(_index, "indices"))


@fixes("math", "in_top_k")
def _in_top_k(original: Function, targets: Any, predictions: Any, k: Any) -> Any:
    """TensorFlow takes only float32 predictions, and no narrow indices."""
    targets = as_tensor(targets)
    targets = tf.cast(targets, _index(targets.dtype))
    return original(targets, as_tensor(predictions, tf.float32), k)


@fixes("numpy", "negative")
def _negative(original: Function, x: TensorLike) -> Any:
    """An unsigned integer wraps around."""
    if isinstance(x, tf.Tensor) and x.dtype.is_unsigned:
        return tf.zeros_like(x) - x
    return original(x)


@fixes("numpy", "clip")
def _clip(original: Function, x: TensorLike, x_min: Any, x_max: Any) -> Any:
    """Keras neither promotes nor broadcasts `x`, and needs both bounds."""
    if not is_dense(x) or as_tensor(x).dtype.is_bool:
        return original(x, x_min, x_max)
    limits = [(tf.maximum, x_min), (tf.minimum, x_max)]
    if not context.in_non_native_graph():
        limits.reverse()  # If the bounds cross, TensorFlow's model takes the lower.
    bounds = {limit: bound for limit, bound in limits if bound is not None}
    x, *values = promoted(x, *bounds.values())
    for limit, value in zip(bounds, values, strict=True):
        x = limit(x, value)
    return x


@fixes("nn", "hard_tanh")
def _hard_tanh(original: Function, x: TensorLike) -> Any:
    """Keras's bounds are floats, which TensorFlow refuses for integers."""
    x = as_tensor(x)
    if not x.dtype.is_integer:
        return original(x)
    return tf.minimum(tf.maximum(x, max(x.dtype.min, -1)), 1)


@fixes("nn", "threshold")
def _threshold(
    original: Function, x: TensorLike, threshold: Any, default_value: Any
) -> Any:
    """Keras does not promote integers, and TensorFlow then refuses a float."""
    if not as_tensor(x).dtype.is_integer:
        return original(x, threshold, default_value)
    return tf.where(tf.greater(*promoted(x, threshold)), *promoted(x, default_value))


@fixes("nn", "psnr")
def _psnr(original: Function, x1: TensorLike, x2: TensorLike, max_val: Any) -> Any:
    """Keras subtracts the pixels as they are, and compares their static shapes."""
    x1, x2 = alike_in_shape(*promoted(x1, x2))
    return original(*(tf.cast(x, float_for(x.dtype)) for x in (x1, x2)), max_val)


@fixes("nn", "categorical_crossentropy")
def _crossentropy(
    original: Function, target: TensorLike, output: Tensor, *args: Any
) -> Any:
    """Keras multiplies the targets as they are."""
    output = as_tensor(output)
    output = tf.cast(output, float_for(output.dtype))
    return original(as_tensor(target, output.dtype), output, *args)


@fixes("linalg", "matrix_power")
def _matrix_power(original: Function, a: TensorLike, n: int) -> Any:
    a = as_tensor(a)
    if not a.dtype.is_integer or n < 0:
        return original(a, n)
    return tf.cast(original(tf.cast(a, tf.int64), n), a.dtype)
