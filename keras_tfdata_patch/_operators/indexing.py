"""Makes indices mean on a graph tensor what they mean on a native one.

TensorFlow takes integers, slices, `None`, `...` and a lone mask. For anything
else we let it slice first, and then gather along the axes that have arrays.
"""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._dispatch import context, scopes, tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import eager_values
from keras_tfdata_patch._operators.operators import TENSORS
from keras_tfdata_patch._patching import Function, around

_ALL = slice(None)


@around(
    (*TENSORS, "tensorflow:Variable", *native.indexed_classes),
    "__getitem__",
    while_tracing=True,
)
def index(original: Function, tensor: TensorLike, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow refuses index arrays, and each backend the tensors of the other."""
    if not isinstance(tensor, tf.Tensor | tf.Variable | tf.RaggedTensor):
        return tensors.index_native_tensor(original, tensor, *args)
    if len(args) != 1 or kwargs or not context.routing():
        return original(tensor, *args, **kwargs)
    parts = _parts(args[0])
    pick = _index_ragged if isinstance(tensor, tf.RaggedTensor) else _index_dense
    eager_value = eager_values.of(tensor)
    # TensorFlow indexes the rows of a ragged tensor with lists that mean tuples.
    with scopes.natively():
        result = pick(original, tensor, parts)
        if eager_value is None or result is tensor:
            return result
        is_itself = eager_value.value is tensor
        value = result if is_itself else pick(original, eager_value.value, parts)
    return eager_values.note(result, value, eager_value.dtype)


# Reading an index.


def _parts(key: Any) -> list[Any]:
    """The parts of `key`, in which every list and array has become a tensor."""
    is_tuple = isinstance(key, tuple) or (isinstance(key, list) and _means_tuple(key))
    parts = tensors.map_index(_convert, tuple(key) if is_tuple else (key,))
    found: list[Any] = []
    tensors.map_index(found.append, parts)
    if any(isinstance(x, tf.Tensor) and x.dtype == tf.int64 for x in found):
        parts = tensors.map_index(_as_int64, parts)  # TensorFlow wants one dtype.
    return list(parts)


def _means_tuple(items: list[Any]) -> bool:
    """Whether `x[[a, b]]` is the old way to write `x[a, b]`."""
    in_numpy_mode = tf_internals.slices_like_numpy()
    for item in items:
        if item is None or item is Ellipsis or isinstance(item, slice | list | tuple):
            return True
        is_tensor = tf.is_tensor(item) or tensors.is_foreign(item)
        if is_tensor and not (in_numpy_mode or eager_values.is_number(item)):
            return True
        if getattr(item, "ndim", 0):
            return True
    return not (native.is_foreign or in_numpy_mode)


def _convert(part: Any) -> Any:
    if isinstance(part, list | tuple | range):
        items = tensors.map_leaves(_convert, list(part))
        if any(map(tf.is_tensor, tensors.leaves(items))):
            return tf.stack(tensors.map_leaves(_as_int64, items))
        part = np.asarray(items, None if tensors.leaves(items) else "int32")
    if isinstance(part, np.ndarray | np.generic) and not part.ndim:
        return part.item()
    if isinstance(part, np.ndarray | tf.Variable):
        part = tf.convert_to_tensor(part)
    elif isinstance(part, keras.Variable):
        part = tf.convert_to_tensor(part.value)
    part = tensors.to_tensorflow(part)
    if isinstance(part, tf.Tensor) and part.dtype.is_integer:
        if part.dtype not in (tf.int32, tf.int64):
            return tf.cast(part, tf.int32 if part.dtype.size < 4 else tf.int64)
    return part


def _as_int64(part: Any) -> Any:
    is_int32 = isinstance(part, tf.Tensor) and part.dtype == tf.int32
    return tf.cast(part, tf.int64) if is_int32 else part


def _is_mask(part: Any) -> bool:
    is_tensor = isinstance(part, tf.Tensor)
    return isinstance(part, bool) or (is_tensor and part.dtype == tf.bool)


def _is_array(part: Any) -> bool:
    return _is_mask(part) or (isinstance(part, tf.Tensor) and bool(part.shape.rank))


def _is_integer(part: Any) -> bool:
    return isinstance(part, int | tf.Tensor) and not _is_array(part)


def _axes_taken(part: Any) -> int:
    if not _is_mask(part):
        return int(part is not None)
    rank: int | None = 0 if isinstance(part, bool) else part.shape.rank
    if rank is None:
        raise ValueError(
            "A mask that stands beside other indices must have a known rank. Give "
            "it one with `tf.ensure_shape`."
        )
    return rank


def _axes(parts: list[Any], width: Function) -> list[int]:
    """The axis at which each part begins. After `...` it counts from the end."""
    axes, axis = [], 0
    for position, part in enumerate(parts):
        axes.append(axis)
        if part is Ellipsis:
            axis = -sum(map(width, parts[position + 1 :]))
        else:
            axis += width(part)
    return axes


# Applying it.


@dataclasses.dataclass(frozen=True, eq=False)
class _Gather:
    """Stands in an index for the integers to gather along one axis."""

    indices: Tensor
    #: It is for a new axis, as a scalar mask is.
    adds_axis: bool = False


def _index_dense(original: Function, tensor: Tensor, parts: list[Any]) -> Tensor:
    if not any(map(_is_array, parts)):
        return original(tensor, tuple(parts))
    if len(parts) == 1 and isinstance(parts[0], tf.Tensor) and _is_mask(parts[0]):
        if parts[0].shape.rank:
            return original(tensor, parts[0])
    if sum(part is Ellipsis for part in parts) > 1:
        raise IndexError("An index can have only one `...`.")
    parts = _with_gathers(tensor, parts)
    basic = [
        (None if part.adds_axis else _ALL) if isinstance(part, _Gather) else part
        for part in parts
    ]
    if not all(part is Ellipsis or part is _ALL for part in basic):
        tensor = original(tensor, tuple(basic))
    kept = [part for part in parts if not _is_integer(part)]
    gathers = {
        position: (axis, part.indices)
        for position, (axis, part) in enumerate(
            zip(_axes(kept, lambda _: 1), kept, strict=True)
        )
        if isinstance(part, _Gather)
    }
    axes, indices = map(list, zip(*gathers.values(), strict=True))
    is_unbroken = max(gathers) - min(gathers) < len(gathers)
    return _gather(tf.convert_to_tensor(tensor), axes, indices, is_unbroken)


def _with_gathers(tensor: Tensor, parts: list[Any]) -> list[Any]:
    """Replaces each array by a `_Gather`, and each mask by one for each axis."""
    rank = tensor.shape.rank
    taken = sum(_axes_taken(part) for part in parts if part is not Ellipsis)
    if rank is not None and taken > rank:
        raise IndexError(f"Too many indices: {taken} for a tensor of rank {rank}.")
    gathers_integers = (
        native.indexes_like_numpy and not tf_internals.slices_like_numpy()
    )
    result: list[Any] = []
    for axis, part in zip(_axes(parts, _axes_taken), parts, strict=True):
        if _is_mask(part):
            result += _where(tensor, axis, tf.convert_to_tensor(part))
        elif _is_array(part) or (gathers_integers and _is_integer(part)):
            indices = tf.convert_to_tensor(part)
            if not indices.dtype.is_integer:
                raise IndexError(
                    "An index array must hold integers or booleans, but this one "
                    f"is {indices.dtype.name}. Cast it with `keras.ops.cast`."
                )
            size = tf.shape(tensor, indices.dtype)[axis]
            result.append(_Gather(tf.where(indices < 0, indices + size, indices)))
        elif part is not Ellipsis or taken != rank or native.indexes_like_numpy:
            result.append(part)
    return result


def _where(tensor: Tensor, axis: int, mask: Tensor) -> list[_Gather]:
    rank = mask.shape.rank
    if not rank:
        return [_Gather(tf.where(mask[None])[:, 0], adds_axis=True)]
    covered = slice(axis, axis + rank or None)
    if not mask.shape.is_compatible_with(tensor.shape[covered]):
        raise IndexError(
            f"A mask of shape {mask.shape} does not match axis {axis} and those "
            f"after it, in a tensor of shape {tensor.shape}."
        )
    if not (mask.shape.is_fully_defined() and mask.shape == tensor.shape[covered]):
        # Not `tf.Assert`, which would make the function stateful.
        fitting = tf.where(tf.shape(mask) == tf.shape(tensor)[covered])
        check = tf.ensure_shape(fitting, [rank, 1], "mask_must_match_indexed_axes")
        mask &= tf.reduce_all(check >= 0)  # True, but it keeps the check in the graph.
    return list(map(_Gather, tf.unstack(tf.where(mask), rank, axis=1)))


def _gather(
    tensor: Tensor, axes: list[int], indices: list[Tensor], in_place: bool
) -> Tensor:
    """The axes of the indices take the place of `axes`, or else come first."""
    if len(axes) == 1:
        return tf.gather(tensor, indices[0], axis=axes[0])
    move = tf.experimental.numpy.moveaxis
    result = _gather_leading(move(tensor, axes, list(range(len(axes)))), indices)
    if not in_place or axes[0] == 0:
        return result
    count = max(x.shape.rank for x in indices)
    start = axes[0] if axes[0] > 0 else axes[-1] + 1 - count
    return move(result, list(range(count)), list(range(start, start + count)))


def _gather_leading(tensor: Tensor, indices: list[Tensor]) -> Tensor:
    """`tf.gather_nd`, but it broadcasts the indices, and takes an empty tensor."""
    shape, count = tf.shape(tensor, tf.int64), len(indices)
    rows, is_inside = tf.zeros((), tf.int64), tf.constant(True)
    for axis, positions in enumerate(tf.cast(x, tf.int64) for x in indices):
        rows = rows * shape[axis] + positions
        is_inside &= (positions >= 0) & (positions < shape[axis])
    length = tf.reduce_prod(shape[:count], keepdims=True)
    merged = tf.reshape(tensor, tf.concat([length, shape[count:]], 0))
    merged.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[count:]))
    return tf.gather(merged, tf.where(is_inside, rows, length[0]))  # That one fails.


def _index_ragged(original: Function, tensor: Any, parts: list[Any]) -> Any:
    arrays = [position for position, part in enumerate(parts) if _is_array(part)]
    if not arrays:
        return original(tensor, tuple(parts))
    part, axis = parts[arrays[0]], _axes(parts, _axes_taken)[arrays[0]]
    axis %= tensor.shape.rank
    others = parts[: arrays[0]] + parts[arrays[0] + 1 :]
    is_uniform = axis == 0 or axis > tensor.ragged_rank
    if not is_uniform or not all(x is Ellipsis or isinstance(x, slice) for x in others):
        raise IndexError(
            "A ragged tensor takes one index array or mask, beside slices, and not "
            "on a ragged axis. Index it in steps, or use `tf.gather`."
        )
    if not all(x is Ellipsis or x == _ALL for x in others):
        tensor = original(tensor, (*parts[: arrays[0]], _ALL, *parts[arrays[0] + 1 :]))
    if axis == 0:
        rows = _index_dense(_getitem, tf.range(tensor.nrows()), [part])
        return tf.gather(tensor, rows)
    inner = [*[_ALL] * (axis - tensor.ragged_rank), part]
    return tensor.with_flat_values(_index_dense(_getitem, tensor.flat_values, inner))


def _getitem(tensor: Tensor, key: Any) -> Tensor:
    return tensor[key]
