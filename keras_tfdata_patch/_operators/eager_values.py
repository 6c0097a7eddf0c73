"""Remembers what a graph tensor would be in the eager call.

Mostly that is the tensor itself, but there are two exceptions. An unknown size
is a Python number in the eager call, and so is what is computed from sizes: it
has 64 bits, and takes its dtype from the tensor that it meets. And TensorFlow's
`int32_ids / 2` stays float64, though it is float32 in the eager call.

Such a tensor carries a note of its eager value. TensorFlow's functions know
nothing of the note, so they give the results that they always gave. Operators
and Keras's ops read it, and so does a layer when it returns. An eager value that
nobody reads is a dead end in the graph, and never runs.
"""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Nest, Tensor, TensorLike
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._native import native


@dataclasses.dataclass(frozen=True)
class EagerValue:
    #: Its value, with at least the precision of the eager call.
    value: Tensor
    #: Its dtype in the eager call, or `None` for a Python number.
    dtype: DType | None


def note(tensor: Tensor, value: Tensor, dtype: DType | None) -> Tensor:
    """Gives `tensor`, which must be new, its eager value."""
    own = None if value is tensor else value  # Or it would be a reference cycle.
    tensor._tfdata_eager_value = own, dtype
    return tensor


def of(value: TensorLike) -> EagerValue | None:
    if not hasattr(value, "_tfdata_eager_value"):
        return None
    own, dtype = value._tfdata_eager_value
    return EagerValue(value if own is None else own, dtype)


def is_number(value: TensorLike) -> bool:
    """Whether `value` is a graph tensor that stands for a Python number."""
    eager_value = of(value)
    return eager_value is not None and eager_value.dtype is None


def most_precise(value: TensorLike) -> TensorLike:
    eager_value = of(value)
    return value if eager_value is None else eager_value.value


def note_sizes(shape: Nest) -> None:
    for size in filter(tf.is_symbolic_tensor, tensors.leaves(shape)):
        note(size, size, None)


def as_in_eager_call(structure: Nest) -> Any:
    """Replaces each tensor by its eager value, for Keras to compute with."""
    if not native.is_foreign:
        return structure  # TensorFlow's dtypes are those of its own eager call.

    def replace(leaf: TensorLike) -> TensorLike:
        eager_value = of(leaf)
        if eager_value is None:
            return leaf
        value, dtype = eager_value.value, eager_value.dtype
        if dtype is not None:
            return tf.cast(value, dtype)
        return as_number(value) if value.dtype.is_floating else value

    return tensors.map_leaves(replace, structure)


def as_number(value: Tensor) -> Tensor:
    """A tensor that stands for a Python number, in the dtype that Keras gives it."""
    if not value.dtype.is_floating:
        return note(value, value, None)
    return note(tf.cast(value, keras.config.floatx()), value, None)
