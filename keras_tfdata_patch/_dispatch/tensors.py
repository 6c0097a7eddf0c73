"""Tells graph tensors from constants, and converts between the two sides."""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Nest, Tensor, TensorLike
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import context, scopes
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function

_COMPOSITES = (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)
TENSOR_TYPES = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)

_LARGE_BYTES = 2**16
#: One tensor for each large constant, for as long as some graph has captured it.
_large_constants: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def leaves(structure: Nest) -> list[Any]:
    return tf.nest.flatten(structure)


def map_leaves(convert: Callable[[Any], Any], structure: Nest) -> Any:
    """Like `tf.nest.map_structure`, but returns `structure` if no leaf changes."""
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


def is_variable(value: Any) -> bool:
    """Whether a graph must read `value` each time that it runs."""
    if native.is_parameter(value):
        return context.routing() and not context.current().eager
    return isinstance(value, keras.Variable)


def to_numpy(value: Any) -> Any:
    with scopes.natively():
        return native.to_numpy(value)


def is_large(array: Any) -> bool:
    return bool(array.nbytes >= _LARGE_BYTES and not array.dtype.hasobject)


def eager_constant(array: Any, shared: bool = True) -> Any:
    """Returns an eager tensor, which converts to `int` and which no graph copies."""
    if shared and is_large(array):
        # By content, since neither side can tell us of every write in place.
        digest = hashlib.sha256(array.ravel().view("uint8")).digest()
        key = array.dtype, array.shape, digest
        if (tensor := _large_constants.get(key)) is None:
            tensor = _large_constants[key] = eager_constant(array, shared=False)
        return tensor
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
    if is_variable(value):
        return tf.convert_to_tensor(value)  # Which is patched, and reads its mirror.
    mask = keras_internals.get_keras_mask(value)
    tensor = eager_constant(to_numpy(value), shared=mask is None)
    if mask is not None:
        keras_internals.set_keras_mask(tensor, to_tensorflow(mask))
    return tensor


def to_dtype(value: TensorLike, dtype: DType) -> Tensor:
    """Converts any operand straight to `dtype`, so that it is rounded only once."""
    if isinstance(value, list | tuple):
        if any(tf.is_tensor(leaf) or is_foreign(leaf) for leaf in leaves(value)):
            return tf.stack([to_dtype(item, dtype) for item in value])
    elif isinstance(value, keras.Variable):
        return tf.cast(to_tensorflow(value.value), dtype)
    elif is_variable(value):
        return tf.cast(to_tensorflow(value), dtype)
    elif isinstance(value, TENSOR_TYPES):
        return tf.cast(value, dtype)
    elif is_foreign(value):
        return eager_constant(to_numpy(value).astype(dtype.as_numpy_dtype, copy=False))
    array = np.asarray(value).astype(dtype.as_numpy_dtype, copy=False)
    return eager_constant(array) if is_large(array) else tf.constant(array)


def to_native(value: Any) -> Any:
    """Converts a TensorFlow constant, shape or dtype, and nothing else."""
    if isinstance(value, tf.DType):
        return value.name
    if isinstance(value, tf.TensorShape):
        return tuple(value)
    return value.numpy() if isinstance(value, tf.Tensor) else value


def map_index(convert: Callable[[Any], Any], index: Any) -> Any:
    """Converts each part of `index`, and the bounds of each slice."""

    def convert_part(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(*map(convert, (part.start, part.stop, part.step)))
        return convert(part)

    if isinstance(index, tuple):
        return tuple(map(convert_part, index))
    return convert_part(index)


def _varies(index: Any) -> bool:
    """Whether any part of `index` is known only when the graph runs."""
    parts: list[Any] = []
    map_index(parts.append, tuple(index) if isinstance(index, list) else index)
    parts = leaves(parts)
    return any(is_graph_value(part) or is_variable(part) for part in parts)


def index_native_tensor(original: Function, tensor: Any, index: Any, /) -> Any:
    """Lets a native tensor take a graph tensor as its index."""
    if context.current().mode is not None and _varies(index) and context.routing():
        return to_tensorflow(tensor)[index]
    return original(tensor, index)


def with_shapes_only(structure: Nest) -> Nest:
    """Replaces each leaf that has no shape by one that Keras can ask for it."""
    return keras.tree.map_structure(
        lambda leaf: leaf if hasattr(leaf, "shape") else keras_internals.SHAPELESS,
        structure,
    )
