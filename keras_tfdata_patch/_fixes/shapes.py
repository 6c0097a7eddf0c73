"""NumPy functions that need a size or a count to be a Python integer."""

import itertools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import (
    arguments_of,
    as_tensor,
    between,
    int32_vector,
    is_dense,
    shape_of,
)
from keras_tfdata_patch._operators.dtypes import float_for, promoted
from keras_tfdata_patch._patching import Function


@fixes("numpy", "array_split")
def _array_split(
    original: Function, x: TensorLike, indices_or_sections: int, axis: int
) -> Any:
    """Keras multiplies a list by a tensor, and silently gets one piece."""
    x, count = as_tensor(x), indices_or_sections
    if x.shape[axis] is not None:
        return original(x, count, axis)
    sizes = (tf.shape(x)[axis] + tf.range(count - 1, -1, -1)) // count
    return tf.split(x, sizes, axis=axis, num=count)


@fixes("numpy", "split", "vsplit", "hsplit", "dsplit")
def _split(
    original: Function, x: TensorLike, indices_or_sections: Any, *args: Any
) -> Any:
    """Keras subtracts the last index from the size, even if unknown or smaller."""
    x = as_tensor(x)
    axes = {"vsplit": 0, "hsplit": min(1, x.shape.rank - 1), "dsplit": 2}
    axis = axes.get(original.__name__, args[0] if args else 0)
    cuts = indices_or_sections
    if tf.is_tensor(cuts) and cuts.shape.rank:
        cuts = tf.unstack(cuts)
    if not isinstance(cuts, list | tuple | np.ndarray):
        return original(x, cuts, *args)
    edges = [
        None,
        *(tf.cast(n, tf.int32) if tf.is_tensor(n) else int(n) for n in cuts),
        None,
    ]
    return [between(x, *ends, axis) for ends in itertools.pairwise(edges)]


@fixes("numpy", "vstack", "hstack")
def _stack(original: Function, xs: Any) -> Any:
    """Keras adds no axis, so `vstack` joins vectors end to end."""
    rank = 2 if original.__name__ == "vstack" else 1

    def widened(x: TensorLike) -> TensorLike:
        given = as_tensor(x).shape.rank if is_dense(x) else None
        if given is None or given >= rank:
            return x
        return as_tensor(x)[(None,) * (rank - given)]

    return original(list(map(widened, xs)) if isinstance(xs, list | tuple) else xs)


@fixes("numpy", "roll")
def _roll(original: Function, x: TensorLike, shift: Any, axis: Any) -> Any:
    """Keras takes only Python integers as the shift along an axis."""
    if axis is None or not any(map(tf.is_tensor, tf.nest.flatten(shift))):
        return original(x, shift, axis)
    shifts, axes = (tf.reshape(int32_vector(each), [-1]) for each in (shift, axis))
    return tf.roll(as_tensor(x), shifts + 0 * axes, axes + 0 * shifts)  # Broadcast.


@fixes("numpy", "tri")
def _tri(original: Function, N: Any, M: Any, k: Any, dtype: Any) -> Any:
    """Keras compares the sizes with a Python `if`."""
    if not any(map(tf.is_tensor, (N, M, k))):
        return original(N, M, k, dtype)
    N, M, k = (tf.cast(n, tf.int32) for n in (N, N if M is None else M, k))
    below = tf.range(M) <= tf.range(N)[:, None] + k
    return tf.cast(below, dtype or keras.config.floatx())


@fixes("numpy", "rot90")
def _rot90(original: Function, array: TensorLike, k: Any, axes: Any) -> Any:
    """Keras tests the count with a Python `if`. Older releases scramble oblongs."""
    x = as_tensor(array)
    if x.shape.rank < 2 or len(axes) != 2 or axes[0] == axes[1]:
        return original(x, k, axes)
    first, second = (axis % x.shape.rank for axis in axes)
    swapped = [{first: second, second: first}.get(i, i) for i in range(x.shape.rank)]
    turns: list[Function] = [
        lambda: x,
        lambda: tf.transpose(tf.reverse(x, [second]), swapped),
        lambda: tf.reverse(x, [first, second]),
        lambda: tf.transpose(tf.reverse(x, [first]), swapped),
    ]
    if tf.is_tensor(k):
        return tf.switch_case(tf.cast(k % 4, tf.int32), turns)
    return turns[k % 4]()


@fixes("numpy", "diag", "diagflat")
def _diag(original: Function, x: TensorLike, k: Any) -> Any:
    """Off the main diagonal, TensorFlow infers a size of 0 for an unknown one."""
    x = as_tensor(x)
    if original.__name__ == "diagflat":
        x = tf.reshape(x, [-1])
    if x.shape.rank != 1 or (x.shape[0] is not None and not tf.is_tensor(k)):
        return original(x, k)
    above, below = (tf.maximum(tf.cast(n, tf.int32), 0) for n in (k, -k))
    return tf.pad(tf.linalg.diag(x), [[below, above], [above, below]])


@fixes("numpy", "view")
def _view(original: Function, x: TensorLike, dtype: Any) -> Any:
    """Keras tests the last size with a Python `if`."""
    x = as_tensor(x)
    if not x.shape.rank or x.shape[-1] is not None:
        return original(x, dtype)
    size = tf.as_dtype(keras.backend.standardize_dtype(dtype or x.dtype)).size
    group = max(size // x.dtype.size, 1)
    *leading, last = shape_of(x)
    groups = original(tf.reshape(x, [*leading, last // group, group]), dtype)
    return tf.reshape(groups, [*leading, last * x.dtype.size // size])


def _evenly(given: dict[str, Any], scale: Function = lambda x: x) -> list[Tensor]:
    """The points of `linspace` between the scaled ends, as floats, and their step."""
    start, stop, _ = promoted(given["start"], given["stop"], 1.0)
    dtype = tf.as_dtype(given["dtype"] or start.dtype)
    work = tf.float64 if tf.float64 in (dtype, start.dtype) else tf.float32
    start, stop = (scale(tf.cast(end, work)) for end in (start, stop))
    num = given["num"]
    num = tf.cast(num, tf.int32) if tf.is_tensor(num) else num
    steps = num - 1 if given["endpoint"] else num
    points = tf.linspace(start, stop, steps + 1, axis=given["axis"])
    step = (stop - start) / tf.cast(steps, work)
    step = tf.where(steps > 0, step, tf.cast(math.nan, work))
    return [between(points, None, num, given["axis"]), step, dtype]


def _spaced_by_keras(original: Function, given: dict[str, Any]) -> Any:
    is_geometric = original.__name__ == "geomspace"
    is_ours = context.in_non_native_graph()
    dtype = promoted(given["start"], given["stop"], 1.0)[0].dtype
    for name in (x for x in ("start", "stop") if hasattr(given[x], "dtype")):
        own = tf.as_dtype(given[name].dtype)
        if is_geometric or (is_ours and own == tf.int64):
            given[name] = tf.cast(given[name], float_for(own))
    if not (is_geometric and is_ours) or given["dtype"] is not None:
        return original(**given)
    # Keras's shape inference promises the dtype of the ends.
    work = "float32" if dtype.size < 4 else dtype.name
    return tf.cast(original(**given | {"dtype": work}), dtype)


@fixes("numpy", "linspace", "logspace", "geomspace")
def _spaced(original: Function, *args: Any) -> Any:
    """Keras tests the count with a Python `if`, and cuts 64-bit ends to `floatx`."""
    given = arguments_of(original, *args)
    if not tf.is_tensor(given["num"]):
        return _spaced_by_keras(original, given)
    if original.__name__ == "geomspace":
        points, step, dtype = _evenly(given, lambda end: tf.math.log(tf.abs(end)))
        signs, *_ = _evenly(given, tf.sign)
        points = tf.exp(points) * signs
    else:
        points, step, dtype = _evenly(given)
    if original.__name__ == "logspace":
        points = tf.cast(given["base"], points.dtype) ** points
    points = tf.cast(tf.floor(points) if dtype.is_integer else points, dtype)
    return (points, step) if given.get("retstep") else points
