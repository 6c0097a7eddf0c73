"""Tells graph tensors from constants, and converts between the two sides."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._core import context, scopes
from keras_tfdata_patch._core.types import Nest
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function

_COMPOSITES = (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)


def leaves(structure: Nest) -> list[Any]:
    return tf.nest.flatten(structure)


def map_leaves(convert: Callable[[Any], Any], structure: Nest) -> Any:
    """`tf.nest.map_structure`, but the same object if no leaf changes."""
    before = leaves(structure)
    after = [convert(leaf) for leaf in before]
    if all(old is new for old, new in zip(before, after, strict=True)):
        return structure
    return tf.nest.pack_sequence_as(structure, after)


def is_symbolic(value: Any) -> bool:
    """Whether `value` belongs to a TensorFlow graph."""
    if isinstance(value, _COMPOSITES):
        value = value.values
        return is_symbolic(value)
    return bool(tf.is_symbolic_tensor(value))


def has_keras_tensor(structure: Nest) -> bool:
    """Whether `structure` is for a call that only builds a Functional model."""
    return any(isinstance(leaf, keras.KerasTensor) for leaf in leaves(structure))


def is_graph_value(value: Any) -> bool:
    """Whether only TensorFlow can compute with `value`."""
    if isinstance(value, tf.Tensor):
        return context.current().eager or is_symbolic(value) or value.dtype == tf.string
    return isinstance(value, (*_COMPOSITES, tf.Variable))


def is_foreign(value: Any) -> bool:
    """Whether `value` is a JAX or PyTorch tensor or variable."""
    return native.is_foreign and (
        isinstance(value, keras.Variable) or native.is_tensor(value)
    )


def to_numpy(value: Any) -> Any:
    with scopes.natively():
        return native.to_numpy(value)


def eager_constant(array: Any) -> Any:
    # Unlike a graph constant, it converts to `int`, and a graph can capture
    # a large one without holding a copy.
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.constant(array)


def to_tensorflow(value: Any) -> Any:
    """Converts a native tensor, variable or dtype, and nothing else."""
    if native.is_dtype(value):
        return keras.backend.standardize_dtype(value)
    if not is_foreign(value):
        return value
    if isinstance(value, keras.Variable):
        return to_tensorflow(value.value)
    tensor = eager_constant(to_numpy(value))
    mask = keras_internals.get_keras_mask(value)
    if mask is not None:
        keras_internals.set_keras_mask(tensor, to_tensorflow(mask))
    return tensor


def to_native(value: Any) -> Any:
    """Converts a TensorFlow constant, shape or dtype, and nothing else."""
    if isinstance(value, tf.DType):
        return value.name
    if isinstance(value, tf.TensorShape):
        return tuple(value)
    return value.numpy() if isinstance(value, tf.Tensor) else value


def map_index(convert: Callable[[Any], Any], index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map_index(convert, part) for part in index)
    if isinstance(index, slice):
        return slice(*map(convert, (index.start, index.stop, index.step)))
    return convert(index)


def _varies(index: Any) -> bool:
    """Whether any part of `index` is known only when the graph runs."""
    parts: list[Any] = []
    map_index(parts.append, index)
    return any(
        is_graph_value(part) or isinstance(part, keras.Variable) for part in parts
    )


def index_native_tensor(original: Function, tensor: Any, index: Any, /) -> Any:
    """Lets a native tensor take a graph tensor as its index."""
    if context.current().mode is not None and _varies(index) and context.routing():
        return to_tensorflow(tensor)[index]
    return original(tensor, index)


def with_shapes_only(structure: Nest) -> Nest:
    """`structure`, fit for the code of Keras that asks each leaf for its shape."""
    return keras.tree.map_structure(
        lambda leaf: leaf if hasattr(leaf, "shape") else keras_internals.SHAPELESS,
        structure,
    )
