"""Small helpers for code that builds TensorFlow graphs."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._compat.keras_internals import tensorflow_op
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._patching import Function

_convert_to_tensor = tensorflow_op("core", "convert_to_tensor")
#: Python integers for the static dimensions, and tensors for the others.
shape_of = tensorflow_op("core", "shape")


def as_tensor(x: TensorLike, dtype: Any = None) -> Any:
    """Keras's own would hand back a variable, whose dtype is only a name."""
    if isinstance(x, keras.Variable):
        x = tf.convert_to_tensor(tensors.to_tensorflow(x.value))
    return _convert_to_tensor(x, dtype)


def is_static(*values: Any) -> bool:
    return all(x.shape.is_fully_defined() for x in values)


def is_dense(x: TensorLike) -> bool:
    return not isinstance(x, tf.RaggedTensor | tf.SparseTensor | tf.IndexedSlices)


def alike_in_shape(x1: Tensor, x2: Tensor) -> list[Tensor]:
    """Tells each of two tensors that must agree the sizes that the other knows."""
    if x1.shape == x2.shape or not x1.shape.is_compatible_with(x2.shape):
        return [x1, x2]
    return [tf.ensure_shape(x, x1.shape.merge_with(x2.shape)) for x in (x1, x2)]


def sizes_are_equal(sizes: Any, others: Any) -> Any:
    """A `bool` if all of them are known, and otherwise a tensor."""
    if len(sizes) != len(others):
        return False
    if any(map(tf.is_tensor, [*sizes, *others])):
        return tf.reduce_all(tf.equal(sizes, others))
    return list(sizes) == list(others)


def after_check(check: Any, x: Tensor) -> Tensor:
    with tf.control_dependencies([check]):
        return tf.identity(x)


def checked(x: Tensor, fits: Any, message: str, like: Tensor) -> Tensor:
    """`x`, if it `fits` the shape of `like`. Raises as soon as that is known."""
    if tf.is_tensor(fits):
        return after_check(tf.Assert(fits, [message]), x)
    if not fits:
        raise ValueError(f"{message} Received {like.shape} and {x.shape}.")
    return x


def int32_vector(values: TensorLike) -> Any:
    if isinstance(values, list | tuple) and values:
        return tf.stack([tf.cast(value, tf.int32) for value in values])
    return tf.cast(values, tf.int32)


def between(x: TensorLike, start: Any, stop: Any, axis: int) -> Any:
    return x[(*[slice(None)] * (axis % x.shape.rank), slice(start, stop))]


def arguments_of(function: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


def outputs_without_running(function: Function) -> Any:
    """What `function` returns, good for its structure, shapes and dtypes only."""
    if tf.executing_eagerly():
        return function()
    outputs = []

    def trace() -> Any:
        outputs.append(function())
        return 0

    tf.cond(tf.constant(False), trace, lambda: 0)
    return outputs[0]
