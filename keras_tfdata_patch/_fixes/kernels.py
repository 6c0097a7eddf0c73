"""Dtypes that the other backends take, and for which TensorFlow has no kernel."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._core import context
from keras_tfdata_patch._core.aliases import DType, Tensor, TensorLike
from keras_tfdata_patch._fixes.common import (
    alike_in_shape,
    arguments_of,
    as_tensor,
    is_dense,
    promoted,
)
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._patching import Function

_HALVES = (tf.float16, tf.bfloat16)


def _casting(choose: Callable[[DType], Any], *parameters: str) -> Function:
    """A fix that gives the tensors among `parameters` the dtype that it chooses."""

    def cast(x: TensorLike) -> TensorLike:
        if not (hasattr(x, "dtype") and is_dense(x)):
            return x
        return tf.cast(x, choose(tf.as_dtype(x.dtype)))

    def fix(original: Function, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        for name in call.arguments.keys() & parameters:
            call.arguments[name] = tf.nest.map_structure(cast, call.arguments[name])
        return original(*call.args, **call.kwargs)

    return fix


def _float(dtype: DType) -> Any:
    if dtype in (tf.int64, tf.uint64):
        return tf.float64
    return keras.config.floatx() if dtype.is_integer or dtype.is_bool else dtype


def _index(dtype: DType) -> Any:
    if not dtype.is_integer:
        return dtype
    return tf.int32 if dtype.size < 4 or dtype == tf.int32 else tf.int64


@fixes("nn", "sparsemax")
@fixes("numpy", "i0")
def _in_full_precision(original: Function, x: TensorLike, *args: Any, **kw: Any) -> Any:
    """TensorFlow has no kernel for a half-precision dtype."""
    x = as_tensor(x)
    if x.dtype not in _HALVES:
        return original(x, *args, **kw)
    return tf.cast(original(tf.cast(x, tf.float32), *args, **kw), x.dtype)


# These refuse integers, or compute with them and so round the result down.
_in_floats = _casting(_float, "x", "logits")
fixes("math", "rfft")(_in_floats)
fixes("nn", "moments", "sparsemax", "tanh_shrink")(_in_floats)
fixes("nn", "celu", "elu", "gelu", "log_sigmoid", "softplus")(_in_floats)
fixes("numpy", "geomspace")(_casting(_float, "start", "stop"))

# These cut an int64 to float32.
_int64_as_float = _casting(
    lambda dtype: tf.float64 if dtype == tf.int64 else dtype, "start", "stop"
)
fixes("numpy", "linspace", "logspace", wrong_by_numpy=True)(_int64_as_float)

# These compare integers exactly, whatever the tolerance.
_as_float64 = _casting(
    lambda dtype: tf.float64 if dtype.is_integer else dtype, "x1", "x2"
)
fixes("numpy", "allclose", "isclose", wrong_by_numpy=True)(_as_float64)

# These refuse narrow indices, or let a negative one overflow.
_with_wide_indices = _casting(_index, "indices", "targets")
fixes("math", "in_top_k")(_with_wide_indices)
fixes("numpy", "take")(_with_wide_indices)

fixes("math", "in_top_k")(_casting(lambda _: tf.float32, "predictions"))


@fixes("numpy", "geomspace", wrong_by_numpy=True)
def _geomspace(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Keras answers in `floatx`, where its shape inference promises the ends' dtype."""
    given = arguments_of(original, *args, **kwargs)
    if given["dtype"] is not None:
        return original(**given)
    dtype = promoted(given["start"], given["stop"], 1.0)[0].dtype
    work = "float32" if dtype in _HALVES else dtype.name
    return tf.cast(original(**given | {"dtype": work}), dtype)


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


@fixes("nn", "conv", "conv_transpose", "depthwise_conv", "separable_conv")
def _convolution(original: Function, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow refuses inputs whose dtype is not the kernel's."""
    given = arguments_of(original, *args, **kwargs)
    names = [name for name in given if name == "inputs" or name.endswith("kernel")]
    given |= zip(names, promoted(*map(given.get, names)), strict=True)
    return original(**given)


@fixes("nn", "psnr")
def _psnr(original: Function, x1: TensorLike, x2: TensorLike, max_val: Any) -> Any:
    """Keras subtracts the pixels as they are, and compares their static shapes."""
    x1, x2 = alike_in_shape(*promoted(x1, x2))
    return original(*(tf.cast(x, _float(x.dtype)) for x in (x1, x2)), max_val)


@fixes("nn", "categorical_crossentropy")
def _crossentropy(
    original: Function, target: TensorLike, output: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Keras multiplies the targets as they are."""
    output = as_tensor(output)
    output = tf.cast(output, _float(output.dtype))
    return original(as_tensor(target, output.dtype), output, *args, **kwargs)


@fixes("linalg", "matrix_power")
def _matrix_power(original: Function, a: TensorLike, n: int) -> Any:
    a = as_tensor(a)
    if not a.dtype.is_integer or n < 0:
        return original(a, n)
    return tf.cast(original(tf.cast(a, tf.int64), n), a.dtype)
