"""Tells graph tensors from constants, and converts between the two sides."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch import _compat, _scope, _tf_internals
from keras_tfdata_patch._patching import Function, around

if _compat.NATIVE == "torch":
    import torch
elif _compat.NATIVE == "jax":
    import jax

_COMPOSITES = (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)


def leaves(structure: Any) -> list[Any]:
    return tf.nest.flatten(structure)


def map_leaves(convert: Callable[[Any], Any], structure: Any) -> Any:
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


def is_graph_value(value: Any) -> bool:
    """Whether only TensorFlow can compute with `value`."""
    if isinstance(value, tf.Tensor):
        return _scope.state.eager or is_symbolic(value) or value.dtype == tf.string
    return isinstance(value, (*_COMPOSITES, tf.Variable))


def is_foreign(value: Any) -> bool:
    """Whether `value` is a JAX or PyTorch tensor or variable."""
    return not _compat.ON_TENSORFLOW and (
        isinstance(value, keras.Variable) or _compat.native_is_tensor(value)
    )


def _is_typed_key(value: Any) -> bool:
    return (
        _compat.NATIVE == "jax"
        and isinstance(value, jax.Array)
        and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    )


def is_jax_key(value: Any) -> bool:
    """Whether `value` could come from `jax.random.key` or `PRNGKey`."""
    if _compat.NATIVE != "jax" or not isinstance(value, jax.Array):
        return False
    return _is_typed_key(value) or value.dtype == np.uint32


def to_numpy(value: Any) -> Any:
    if _is_typed_key(value):
        value = jax.random.key_data(value)
    with _scope.changed(mode=_scope.Mode.NATIVE):
        return _compat.native_to_numpy(value)


def eager_constant(array: Any) -> Any:
    # Unlike a graph constant, it converts to `int`, and a graph can capture
    # a large one without holding a copy.
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.constant(array)


def to_tensorflow(value: Any) -> Any:
    """Converts a native tensor, variable or dtype, and nothing else."""
    if _compat.NATIVE == "torch" and isinstance(value, torch.dtype):
        return keras.backend.standardize_dtype(value)
    if not is_foreign(value):
        return value
    if isinstance(value, keras.Variable):
        return to_tensorflow(value.value)
    tensor = eager_constant(to_numpy(value))
    mask = _compat.get_keras_mask(value)
    if mask is not None:
        _compat.set_keras_mask(tensor, to_tensorflow(mask))
    return tensor


def to_native(value: Any) -> Any:
    """Converts a TensorFlow constant, shape or dtype, and nothing else."""
    if isinstance(value, tf.DType):
        return value.name
    if isinstance(value, tf.TensorShape):
        return tuple(value)
    return value.numpy() if isinstance(value, tf.Tensor) else value


def narrow(value: Any) -> Any:
    """Narrows NumPy's default dtypes, as the native backend would."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype == np.float64:
            return value.astype(np.float32)
        if value.dtype == np.int64 and np.all(value.astype(np.int32) == value):
            return value.astype(np.int32)
    return value


def _fits(array: Any, dtype: Any) -> bool:
    """Whether `dtype` holds the values of `array`, to within rounding."""
    if dtype.is_floating or dtype.is_complex:
        return dtype.is_complex or array.dtype.kind != "c"
    if not (dtype.is_integer or dtype.is_bool):
        return False
    return bool(np.array_equal(array.astype(dtype.as_numpy_dtype), array))


@around
def accept_native_operands(
    original: Function,
    value: Any,
    dtype: Any = None,
    name: Any = None,
    as_ref: bool = False,
    preferred_dtype: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Lets `tf.*` functions and the operators of `tf.Tensor` take native values."""
    if isinstance(value, list | tuple) and _scope.routing():
        # TensorFlow would read these through NumPy, which freezes a variable.
        value = map_leaves(_convert_list_item, value)
    elif is_foreign(value) and _scope.routing():
        wanted = dtype if dtype is not None else preferred_dtype
        wanted = None if wanted is None else tf.as_dtype(wanted)
        if isinstance(value, keras.Variable):
            value = to_tensorflow(value)
            if wanted is not None and _widens(value.dtype, wanted):
                value = tf.cast(value, wanted)
        else:
            value = to_numpy(value)
            if wanted is not None and not _fits(value, wanted):
                if dtype is not None:
                    raise TypeError(
                        f"A {value.dtype} constant would lose its values as "
                        f"{wanted.name}, the dtype of the graph tensor that it "
                        "meets. Cast the graph tensor with `keras.ops.cast`, or "
                        "use a function such as `keras.ops.multiply`, which "
                        "promotes dtypes."
                    )
                preferred_dtype = None
    return original(value, dtype, name, as_ref, preferred_dtype, *args, **kwargs)


def _convert_list_item(item: Any) -> Any:
    if isinstance(item, keras.Variable):
        return to_tensorflow(item)
    return to_numpy(item) if is_foreign(item) else item


def _widens(dtype: Any, wanted: Any) -> bool:
    if wanted.is_floating:
        return not dtype.is_complex
    return bool(dtype.is_integer and wanted.is_integer and dtype.size < wanted.size)


def _map_index(convert: Callable[[Any], Any], index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(_map_index(convert, part) for part in index)
    if isinstance(index, slice):
        return slice(*map(convert, (index.start, index.stop, index.step)))
    return convert(index)


def _varies(index: Any) -> bool:
    """Whether any part of `index` is known only when the graph runs."""
    parts: list[Any] = []
    _map_index(parts.append, index)
    return any(
        is_graph_value(part) or isinstance(part, keras.Variable) for part in parts
    )


def _is_index_array(part: Any) -> bool:
    return (
        isinstance(part, tf.Tensor | np.ndarray)
        and tf.as_dtype(part.dtype).is_integer
        and bool(part.ndim)
    )


def _as_index(part: Any) -> Any:
    part = to_tensorflow(part)
    if isinstance(part, tf.Tensor) and part.dtype.is_integer and part.dtype.size < 4:
        return tf.cast(part, tf.int32)
    return part


@around
def index_graph_tensor(original: Function, tensor: Any, *args: Any, **kw: Any) -> Any:
    """Lets a graph tensor take native indices, and index arrays as NumPy does."""
    if len(args) != 1 or not _scope.routing():
        return original(tensor, *args, **kw)
    index = _map_index(_as_index, args[0])
    parts = list(index) if isinstance(index, tuple) else [index]
    if not any(map(_is_index_array, parts)):
        return original(tensor, index, **kw)
    # TensorFlow's gather refuses negative indices, which count from the end.
    axis = 0
    for position, part in enumerate(parts):
        if part is Ellipsis:
            axis = -sum(later is not None for later in parts[position + 1 :])
        elif part is not None:
            if not isinstance(part, slice):
                part = tf.cast(part, tf.int32)
                parts[position] = tf.where(
                    part < 0, part + tf.shape(tensor)[axis], part
                )
            axis += 1
    with _scope.changed(mode=_scope.Mode.NATIVE):
        return _tf_internals.numpy_getitem(tensor, tuple(parts))


@around
def index_native_tensor(original: Function, tensor: Any, index: Any, /) -> Any:
    """Lets a native tensor take a graph tensor as its index."""
    if _scope.state.mode is not None and _varies(index) and _scope.routing():
        return to_tensorflow(tensor)[index]
    return original(tensor, index)


def native_indexing() -> contextlib.AbstractContextManager[Any]:
    """Applies `index_native_tensor` to PyTorch, which needs no patch for it."""
    if _compat.NATIVE != "torch":
        return contextlib.nullcontext()
    return _TorchIndexing()


if _compat.NATIVE == "torch":
    _index_torch_tensor = index_native_tensor(lambda tensor, index: tensor[index])

    class _TorchIndexing(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func is torch.Tensor.__getitem__:
                return _index_torch_tensor(*args)
            return func(*args, **(kwargs or {}))
