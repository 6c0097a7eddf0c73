"""Faults in the functions that sample an image at other points."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import TensorLike
from keras_tfdata_patch._compat.keras_internals import tensorflow_op
from keras_tfdata_patch._fixes.images.layout import as_batch
from keras_tfdata_patch._fixes.images.pixels import sample_any_dtype
from keras_tfdata_patch._fixes.padding import SOURCES
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import (
    arguments_of,
    as_tensor,
    is_static,
    shape_of,
)
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function

_ORDERS = {"nearest": 0, "bilinear": 1}
#: For each fill mode, the mode of `pad` that copies from the same places.
_PAD_MODES = {
    "constant": "edge",
    "nearest": "edge",
    "wrap": "wrap",
    "mirror": "reflect",
    "reflect": "symmetric",
}


def _round_away(x: Any) -> Any:
    """Rounds ties away from 0. Ties to even would drop every other column."""
    nearest = tf.round(x)
    return tf.where(tf.abs(x - nearest) == 0.5, x + tf.sign(x) / 2, nearest)


def _interpolate(
    inputs: TensorLike,
    coordinates: Sequence[Any],
    order: int,
    fill_mode: str,
    fill_value: Any,
) -> Any:
    """Samples each of a batch of inputs along the axes that follow the batch axis."""
    dtypes = (inputs.dtype, coordinates[0].dtype)
    dtype = tf.float64 if tf.float64 in dtypes else tf.float32
    neighbours = []
    for coordinate in (tf.cast(coordinate, dtype) for coordinate in coordinates):
        if order == 0:
            neighbours.append([(_round_away(coordinate), tf.ones_like(coordinate))])
        else:
            low = tf.floor(coordinate)
            share = coordinate - low
            neighbours.append([(low, 1 - share), (low + 1, share)])
    sizes = shape_of(inputs)[1 : 1 + len(coordinates)]
    per_channel = (..., *[None] * (inputs.shape.rank - 1 - len(coordinates)))
    total: Any = 0
    for corner in itertools.product(*neighbours):
        wanted = [tf.cast(index, tf.int32) for index, _ in corner]
        inside = tf.stack(
            list(map(SOURCES[_PAD_MODES[fill_mode]], wanted, sizes)), axis=-1
        )
        values = tf.gather_nd(inputs, inside, batch_dims=1)
        values = values if order == 0 else tf.cast(values, dtype)
        if fill_mode == "constant":
            valid = tf.reduce_all(inside == tf.stack(wanted, axis=-1), axis=-1)
            fill = tf.cast(fill_value, values.dtype)
            values = tf.where(valid[per_channel], values, fill)
        if order == 0:
            return values
        weight: Any = math.prod(share for _, share in corner)
        total += values * weight[per_channel]
    return tf.cast(tf.round(total) if inputs.dtype.is_integer else total, inputs.dtype)


@fixes("image", "map_coordinates")
def _map_coordinates(
    original: Function,
    inputs: TensorLike,
    coordinates: TensorLike,
    order: int,
    fill_mode: str,
    fill_value: Any,
) -> Any:
    """Keras needs static bounds, and casts the pixels to the coordinates' dtype."""
    inputs, coordinates = as_tensor(inputs), as_tensor(coordinates)
    rank = inputs.shape.rank
    if coordinates.shape[:1].as_list() == [None]:
        coordinates = tf.ensure_shape(coordinates, [rank, *coordinates.shape[1:]])
    valid = order in (0, 1) and fill_mode in _PAD_MODES and coordinates.shape.rank > 1
    if order == 0 and coordinates.dtype.is_floating:
        coordinates = (_round_away if native.rounds_ties_away else tf.round)(
            coordinates
        )
    bits = {tf.float32: 32, tf.float64: 64}.get(coordinates.dtype, 0)
    holds_pixels = inputs.dtype == coordinates.dtype or inputs.dtype.size * 8 < bits
    works = is_static(inputs) and coordinates.dtype.is_floating and holds_pixels
    if works or not valid or coordinates.shape[0] != rank:
        return original(inputs, coordinates, order, fill_mode, fill_value)
    per_axis = tf.unstack(coordinates[:, None])
    return _interpolate(inputs[None], per_axis, order, fill_mode, fill_value)[0]


@fixes("image", "perspective_transform")
def _perspective_transform(original: Function, *args: Any) -> Any:
    """Keras checks the corner points by their static shapes."""
    given = arguments_of(original, *args)
    points = {name: as_tensor(given[name]) for name in ("start_points", "end_points")}
    start, end = (x.shape for x in points.values())
    if start.rank in (2, 3) and start.is_compatible_with(end):
        shape = start.merge_with(end)
        if shape[-2:].is_compatible_with((4, 2)):
            shape = [*shape[:-2], 4, 2]
            given |= {name: tf.ensure_shape(x, shape) for name, x in points.items()}
    return sample_any_dtype(original, given)


@fixes("image", "affine_transform")
def _affine_transform(original: Function, *args: Any) -> Any:
    """TensorFlow's kernel cannot mirror, and wraps to the wrong pixels."""
    given = arguments_of(original, *args)
    fill_mode = given["fill_mode"]
    if fill_mode not in ("wrap", "mirror") or given["interpolation"] not in _ORDERS:
        return sample_any_dtype(original, given)
    images, transform = as_tensor(given["images"]), as_tensor(given["transform"])
    if images.shape.rank not in (3, 4) or transform.shape.rank not in (1, 2):
        return original(*args)
    batch, restore = as_batch(images, given["data_format"])
    count, height, width, _ = shape_of(batch)
    transform = tf.broadcast_to(tf.cast(transform, tf.float32), (count, 8))
    a0, a1, a2, b0, b1, b2, c0, c1 = tf.unstack(transform[:, None, None], 8, axis=-1)
    x, y = (tf.cast(tf.range(size), tf.float32) for size in (width, height))
    y = y[:, None]
    depth = c0 * x + c1 * y + 1
    points = [(b0 * x + b1 * y + b2) / depth, (a0 * x + a1 * y + a2) / depth]
    return restore(
        _interpolate(batch, points, _ORDERS[given["interpolation"]], fill_mode, 0)
    )


@fixes("image", "elastic_transform")
def _elastic_transform(original: Function, images: TensorLike, *args: Any) -> Any:
    """Keras takes an unknown batch for a batch of one, and drops the other images.

    It also rounds `sigma` down for the size of its blur, unlike other backends.
    """
    images = as_tensor(images)
    given = arguments_of(original, images, *args)
    valid = given["interpolation"] in _ORDERS and given["fill_mode"] in _PAD_MODES
    in_full = images.dtype in (tf.float32, tf.float64)
    works = not native.is_foreign and is_static(images) and in_full
    works = works and not tf.is_tensor(given["seed"])
    if works or not valid or images.shape.rank not in (3, 4):
        return original(images, *args)

    batch, restore = as_batch(images, given["data_format"])
    count, height, width, _ = shape_of(batch)
    alpha, sigma = (tf.cast(given[name], tf.float32) for name in ("alpha", "sigma"))
    reach = 6 * (tf.floor(sigma) if not native.is_foreign else sigma)
    size = tf.cast(reach, tf.int32) | 1
    noise = tensorflow_op("random", "normal")(
        (count, height, width, native.elastic_fields),
        dtype="float32",
        seed=given["seed"],
    )
    shifts = alpha * tensorflow_op("image", "gaussian_blur")(
        noise * sigma, (size, size), (sigma, sigma), "channels_last"
    )
    rows = tf.cast(tf.range(height), tf.float32)[:, None] + shifts[..., -1]
    columns = tf.cast(tf.range(width), tf.float32) + shifts[..., 0]
    order, fill = _ORDERS[given["interpolation"]], given["fill_value"]
    return restore(
        _interpolate(batch, [rows, columns], order, given["fill_mode"], fill)
    )
