"""Faults that Keras 3.16 has fixed. Delete this file once it is the oldest release."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Tensor, TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.layers.geometry import WARPS, steps_of
from keras_tfdata_patch._fixes.layers.methods import StandIn, fixes_method, transforms
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import (
    arguments_of,
    as_tensor,
    is_dense,
    shape_of,
)
from keras_tfdata_patch._older_keras import (
    BLENDS_MASKS,
    FLATTENS_STATICALLY,
    HISTOGRAM_IS_EAGER,
    IS_BEFORE_3_16,
    LEAVES_OUT_SPARSE,
)
from keras_tfdata_patch._operators import dtypes
from keras_tfdata_patch._operators.dtypes import promoted
from keras_tfdata_patch._patching import Function, around


def _fixes_older(*names: str, family: str = "numpy") -> Callable[[Function], Function]:
    return fixes(family, *(names if IS_BEFORE_3_16 else ()), is_upgrade=True)


def _as_floats(x: TensorLike) -> Tensor:
    return promoted(as_tensor(x), 1.0)[0]


@_fixes_older("floor_divide")
def _floor_divide(original: Function, x1: TensorLike, x2: TensorLike) -> Any:
    """Keras floors a rounded quotient, so that `1.0 // 0.1` is 10 and not 9."""
    x1, x2 = promoted(x1, x2)
    if not (x1.dtype.is_floating and context.in_non_native_graph()):
        return original(x1, x2)
    a, b = (tf.cast(x, tf.float32) if x.dtype.size < 4 else x for x in (x1, x2))
    rest = tf.truncatemod(a, b)
    is_below = tf.cast(tf.sign(rest) * tf.sign(b) < 0, a.dtype)
    quotient = tf.round((a - rest) / b) - is_below
    return tf.cast(tf.where(tf.equal(b, 0), a / b, quotient), x1.dtype)


@_fixes_older(
    *"""arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh exp exp2 expm1 floor
    log log10 log1p log2 mean median sin sinh sqrt std tan tanh var""".split()
)
def _of_int64(original: Function, x: TensorLike, *args: Any, **kwargs: Any) -> Any:
    """Keras cuts it to `floatx`."""
    if tf.is_tensor(x) and x.dtype == tf.int64 and context.in_non_native_graph():
        x = tf.cast(x, tf.float64)
    return original(x, *args, **kwargs)


@_fixes_older("divide", "true_divide")
def _divide(original: Function, x1: TensorLike, x2: TensorLike) -> Any:
    """Keras cuts two integers to `floatx`, even if one is an int64."""
    if any(map(dtypes.widens_floats, (x1, x2))) and context.in_non_native_graph():
        x1, x2, _ = promoted(x1, x2, 1.0)
    return original(x1, x2)


@_fixes_older("kron")
def _kron(_: Function, x1: TensorLike, x2: TensorLike) -> Any:
    """Keras loops over a difference of ranks that is a tensor."""
    x1, x2 = promoted(x1, x2)
    rank = max(x1.shape.rank, x2.shape.rank)
    outer, inner = ((1,) * (rank - x.shape.rank) + shape_of(x) for x in (x1, x2))
    x1 = tf.reshape(x1, [n for size in outer for n in (size, 1)])
    x2 = tf.reshape(x2, [n for size in inner for n in (1, size)])
    return tf.reshape(x1 * x2, [a * b for a, b in zip(outer, inner, strict=True)])


@_fixes_older("corrcoef")
def _corrcoef(original: Function, x: TensorLike) -> Any:
    """Keras tests the rank with a Python `if`."""
    x = _as_floats(x)
    if x.dtype.is_complex or x.shape.rank not in (1, 2):
        return original(x)
    rows = x - tf.reduce_mean(x, axis=-1, keepdims=True)
    rows /= tf.sqrt(tf.reduce_sum(rows * rows, axis=-1, keepdims=True))
    return tf.clip_by_value(tf.tensordot(rows, rows, [[-1], [-1]]), -1, 1)


@_fixes_older("squeeze")
def _squeeze(original: Function, x: TensorLike, axis: Any) -> Any:
    """Keras takes an unknown size for one that is not 1."""
    if axis is None or not is_dense(x):
        return original(x, axis)
    x = as_tensor(x)
    shape = x.shape.as_list()
    for each in tf.nest.flatten(axis):
        shape[each] = 1 if shape[each] is None else shape[each]
    return original(x if x.shape == shape else tf.ensure_shape(x, shape), axis)


@_fixes_older("unravel_index")
def _unravel_index(original: Function, indices: TensorLike, shape: Any) -> Any:
    """Unless the indices are a vector, Keras divides by the sizes in reverse."""
    indices = as_tensor(indices)
    parts = original(tf.reshape(indices, [-1]), shape)
    return tuple(tf.reshape(part, shape_of(indices)) for part in parts)


@_fixes_older("histogram")
def _histogram(original: Function, x: TensorLike, bins: int, range: Any) -> Any:
    """If all values are equal, Keras's bins have no width."""
    x = as_tensor(x)
    if range is None and x.dtype.is_floating and not tf.executing_eagerly():
        low, high = tf.reduce_min(x), tf.reduce_max(x)
        margin = tf.cast(low == high, x.dtype) / 2
        range = low - margin, high + margin
    if tf.executing_eagerly() or not HISTOGRAM_IS_EAGER:
        return original(x, bins, range)
    values = tf.reshape(_as_floats(x), [-1])
    range = (tf.reduce_min(x), tf.reduce_max(x)) if range is None else range
    low, high = (as_tensor(range[end], values.dtype) for end in (0, 1))
    edges = tf.linspace(low, high, bins + 1)
    inside = tf.boolean_mask(values, (low <= values) & (values <= high))
    places = tf.raw_ops.UpperBound(sorted_inputs=edges[None, 1:-1], values=inside[None])
    counts = tf.math.bincount(places[0], minlength=bins, maxlength=bins)
    return tf.cast(tf.ensure_shape(counts, [bins]), values.dtype), edges


_BETWEEN: dict[str, Function] = {
    "lower": tf.floor,
    "higher": tf.math.ceil,
    "nearest": tf.round,
    "midpoint": lambda place: (tf.floor(place) + tf.math.ceil(place)) / 2,
    "linear": lambda place: place,
}


@_fixes_older("nanmedian", "nanpercentile", "nanquantile")
def _nanquantile(original: Function, *args: Any) -> Any:
    """Along an axis, Keras takes a tensor for a static shape."""
    given = arguments_of(original, *args)
    x, method = _as_floats(given["x"]), given.get("method", "linear")
    if method not in _BETWEEN or not x.shape.rank:
        return original(*args)
    q = tf.cast(as_tensor(given.get("q", 0.5)), tf.float32)
    q = q / 100 if original.__name__ == "nanpercentile" else q
    axes = np.arange(x.shape.rank)
    axes = axes if given["axis"] is None else axes[tf.nest.flatten(given["axis"])]
    kept, sizes = [i for i in range(x.shape.rank) if i not in axes], shape_of(x)
    counts = [math.prod(sizes[i] for i in part) for part in (kept, axes)]
    rows = tf.reshape(tf.transpose(x, [*kept, *axes]), counts)

    missing = tf.math.is_nan(rows)
    rows = tf.sort(tf.where(missing, tf.cast(math.inf, x.dtype), rows))
    last = tf.reduce_sum(tf.cast(~missing, tf.float32), 1, keepdims=True) - 1
    place = _BETWEEN[method](tf.maximum(last, 0) * tf.reshape(q, [-1]))
    low, high = (
        tf.gather(rows, tf.cast(end(place), tf.int32), batch_dims=1)
        for end in (tf.floor, tf.math.ceil)
    )
    blend = low + (high - low) * tf.cast(place % 1, x.dtype)
    values = tf.where(low == high, low, blend)
    values = tf.where(last < 0, tf.cast(math.nan, x.dtype), values)

    if given["keepdims"]:
        shape = [1 if i in axes else size for i, size in enumerate(sizes)]
    else:
        shape = [sizes[i] for i in kept]
    return tf.reshape(tf.transpose(values), [*shape_of(q), *shape])


@_fixes_older("quantile")
def _several_quantiles(original: Function, *args: Any) -> Any:
    """Keras transposes by a `deque`, which a graph does not take."""
    given = arguments_of(original, *args)
    try:
        return _of_int64(original, **given)
    except ValueError as error:
        if "deque" not in str(error):
            raise

    def one(q: Tensor) -> Any:
        return _of_int64(original, **given | {"q": q})

    levels = as_tensor(given["q"])
    return tf.map_fn(one, levels, fn_output_signature=one(levels[0]).dtype)


@_fixes_older("searchsorted")
def _searchsorted(original: Function, edges: Any, values: Any, side: str) -> Any:
    """Keras takes the `len` of a graph tensor."""
    try:
        return original(edges, values, side)
    except TypeError:
        return tf.searchsorted(edges, values, side)


@_fixes_older("resize", family="image")
def _pad_with_pixels(original: Function, *args: Any) -> Any:
    """Keras pads with floats, which cannot be joined to other pixels."""
    given = arguments_of(original, *args)
    if given["pad_to_aspect_ratio"]:
        given["fill_value"] = tf.cast(given["fill_value"], given["images"].dtype)
    return original(**given)


@transforms(
    f"{WARPS} RandAugment Resizing",
    "segmentation_masks",
    at_inference=True,
    needed=BLENDS_MASKS,
)
def _warp_masks(layer: Layer, masks: Any, transformation: Any, training: Any) -> Any:
    """Keras treats masks as it does images, which makes up class ids."""
    masks = as_tensor(masks)
    if not isinstance(layer, keras.layers.RandAugment):
        dtype = masks.dtype.name
        nearest = StandIn(layer, interpolation="nearest", compute_dtype=dtype)
        return nearest.transform_images(masks, transformation, training)
    if training:
        for warps in steps_of(layer, transformation):
            for is_taken, part, drawn in warps:
                moved = part.transform_segmentation_masks(masks, drawn)
                masks = tf.where(is_taken, moved, masks)
    return masks


@fixes_method("Flatten", "call", like_eager=True, needed=FLATTENS_STATICALLY)
def _flatten(original: Function, layer: Layer, inputs: TensorLike) -> Any:
    """Keras fails if the batch size and another size are both unknown."""
    if not tf.is_symbolic_tensor(inputs) or None not in inputs.shape[1:].as_list():
        return original(layer, inputs)
    if layer.data_format == "channels_first":
        inputs = keras.ops.moveaxis(inputs, 1, -1)
    return tf.reshape(inputs, [shape_of(inputs)[0], -1])


@around("keras.layers:CategoryEncoding", "get_config", needed=LEAVES_OUT_SPARSE)
def _save_sparse(original: Function, layer: Layer) -> dict[str, Any]:
    """Keras leaves `sparse` out."""
    return {**original(layer), "sparse": layer.sparse}
