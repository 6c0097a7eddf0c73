"""The modes of `pad` that TensorFlow lacks, or has only for a narrow margin."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._compat.keras_internals import tensorflow_op
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import as_tensor, between, shape_of
from keras_tfdata_patch._patching import Function

#: The index from which each mode copies, for an index that is out of range.
SOURCES: dict[str, Function] = {
    "edge": lambda index, size: tf.clip_by_value(index, 0, size - 1),
    "wrap": lambda index, size: index % size,
    "circular": lambda index, size: index % size,
    "reflect": lambda index, size: (
        size - 1 - tf.abs(index % tf.maximum(2 * size - 2, 1) - (size - 1))
    ),
    "symmetric": lambda index, size: tf.minimum(
        index % (2 * size), (-1 - index) % (2 * size)
    ),
}
_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}


def _margins(x: Tensor, axis: int, before: Any, after: Any, mode: str) -> list[Tensor]:
    size = shape_of(x)[axis]
    if mode in SOURCES:
        outside = tf.range(-before, 0), size + tf.range(after)
        return [tf.gather(x, SOURCES[mode](i, size), axis=axis) for i in outside]
    if mode in _STATISTICS:
        value = tensorflow_op("numpy", _STATISTICS[mode])(x, axis=axis, keepdims=True)
        value = tf.cast(tf.round(value) if x.dtype.is_integer else value, x.dtype)
        return [tf.repeat(value, width, axis) for width in (before, after)]

    def ramp(edge: Tensor, steps: Tensor) -> Tensor:
        steps = tf.reshape(steps, [-1] + [1] * (x.shape.rank - 1 - axis))
        values = tf.cast(edge, tf.float64) * (steps / tf.size(steps))
        return tf.cast(tf.floor(values) if x.dtype.is_integer else values, x.dtype)

    return [
        ramp(between(x, None, 1, axis), tf.range(before)),
        ramp(between(x, -1, None, axis), tf.range(after)[::-1]),
    ]


def padded(x: Tensor, axis: int, before: Any, after: Any, mode: str) -> Tensor:
    """Pads `x` along one axis, with margins of any width."""
    shape = x.shape.as_list()
    sizes = shape[axis], before, after
    shape[axis] = sum(sizes) if all(isinstance(n, int) for n in sizes) else None
    left, right = _margins(x, axis, before, after, mode)
    return tf.ensure_shape(tf.concat([left, x, right], axis), shape)


def _as_list_if_static(widths: Any) -> Any:
    value = tf.get_static_value(widths)
    return widths if value is None else np.asarray(value).tolist()


def _pairs(pad_width: Any, rank: int) -> list[Any]:
    """The widths before and after each axis, as Python integers where they are."""
    leaves = [
        tf.cast(width, tf.int32) if tf.is_tensor(width) else int(width)
        for width in tf.nest.flatten(pad_width)
    ]
    places = tf.nest.pack_sequence_as(pad_width, list(range(len(leaves))))
    return [[leaves[i] for i in pair] for pair in np.broadcast_to(places, (rank, 2))]


@fixes("numpy", "pad")
def _pad(
    original: Function, x: TensorLike, pad_width: Any, mode: str, constant_values: Any
) -> Any:
    x = as_tensor(x)
    pad_width = tf.nest.map_structure(_as_list_if_static, pad_width)
    tables = [n for n in tf.nest.flatten(pad_width) if tf.is_tensor(n) and n.shape.rank]
    if tables or not x.shape.rank:
        return original(x, pad_width, mode, constant_values)
    widths = _pairs(pad_width, x.shape.rank)
    if mode == "constant" and constant_values is not None:
        return original(x, widths, mode, as_tensor(constant_values, x.dtype))
    known = mode in (*SOURCES, *_STATISTICS, "linear_ramp")
    if not known or constant_values is not None:
        mode = "constant" if mode == "empty" else mode
        return original(x, widths, mode, constant_values)
    if mode in ("reflect", "symmetric") and all(map(_is_narrow, widths, x.shape)):
        return original(x, widths, mode)
    for axis, (before, after) in enumerate(widths):
        if tf.is_tensor(before) or tf.is_tensor(after) or before or after:
            x = padded(x, axis, before, after, mode)
    return x


def _is_narrow(pair: list[Any], size: int | None) -> bool:
    """Whether one mirror image is sure to fill the margins."""
    return size is not None and all(isinstance(n, int) and n < size for n in pair)
