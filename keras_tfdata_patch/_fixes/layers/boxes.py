"""Moves boxes and points by the transform that moved the pixels.

A transform is a batch of 3 by 3 matrices. Like those of `affine_transform`, each
takes a point `(x, y, 1)` of the output to its source in the input. Unlike those,
it measures from the edge of the image, as boxes do, and not from the centre of
the first pixel.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Nest, Tensor, TensorLike
from keras_tfdata_patch._fixes.layers import box_entries
from keras_tfdata_patch._graph_helpers import (
    as_tensor,
    checked,
    int32_vector,
    shape_of,
    sizes_are_equal,
)

#: What rounding may leave of a distance of 0.
_MARGIN = 1e-6
#: The same in pixels, for a box that was float32 and only touches the picture.
_SLIVER = 5e-4


def _doubles(*values: TensorLike) -> list[Tensor]:
    return [tf.cast(as_tensor(value), tf.float64) for value in values]


def along_axes(scale: Sequence[Any], start: Sequence[Any]) -> Tensor:
    """The transform `start + scale * point`. Each is a pair, with the rows first."""
    unit = np.eye(9).reshape(3, 3, 3, 3)
    places = unit[1, 1], unit[0, 0], unit[1, 2], unit[0, 2]
    transform = tf.constant(unit[2, 2])
    for number, place in zip(_doubles(*scale, *start), places, strict=True):
        transform += tf.reshape(number, [-1, 1, 1]) * place
    return transform


def of_window(start: Sequence[Any], size: Sequence[Any], target: Any) -> Tensor:
    """The transform that cuts out a window and resizes it to `target`."""
    height, width = _doubles(*size)
    return along_axes((height / target[0], width / target[1]), start)


def of_warp(numbers: TensorLike) -> Tensor:
    """The transform for the eight numbers that `affine_transform` takes."""
    rows = tf.reshape(*_doubles(numbers), [-1, 8])
    matrix = tf.reshape(tf.pad(rows, [[0, 0], [0, 1]], constant_values=1), [-1, 3, 3])
    to_edges = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    return tf.matmul(tf.matmul(to_edges, matrix), np.linalg.inv(to_edges))


def move(
    layer: Layer,
    bounding_boxes: Nest,
    transforms: Sequence[Tensor],
    size: Sequence[Any],
    new_size: Sequence[Any] | None = None,
) -> Nest:
    """Gives each box the extent of what is left of it after all `transforms`.

    As in Keras, a box of which nothing is left gets the label -1. So does one that
    had no area. If it had no positive number either, it is padding, and keeps them.
    """
    new_size = new_size or size
    own = layer.bounding_box_format
    given = tf.cast(as_tensor(bounding_boxes["boxes"]), tf.float32)
    corners = tf.cast(convert(given, own, "xyxy"), tf.float64) * _unit(own, size)
    if "keypoints" in bounding_boxes:
        points = move_points(bounding_boxes["keypoints"], transforms)
        bounding_boxes = bounding_boxes | {"keypoints": points}
    transforms = [x[:, None] if given.shape.rank == 3 else x for x in transforms]

    frame = _frame(new_size)
    within = _clip(corners, frame if new_size is size else _frame(size))
    moved, is_left = _extent(within, transforms, frame)
    moved = convert(tf.cast(moved / _unit(own, new_size), tf.float32), "xyxy", own)
    is_box = has_area(corners) | tf.reduce_any(given > 0, axis=-1, keepdims=True)
    moved = tf.ensure_shape(tf.where(is_box, moved, given), given.shape)
    is_left = tf.ensure_shape(is_left, given.shape[:-1])
    labels = _one_for_each(given, as_tensor(bounding_boxes["labels"]), layer)
    return {**bounding_boxes, "boxes": moved, "labels": _marked(labels, is_left)}


def move_points(points: TensorLike, transforms: Sequence[Tensor]) -> Tensor:
    """Moves the first two columns, `x` and `y` in pixels, even out of the image."""
    points = as_tensor(points)
    if not points.shape.rank or points.shape[-1] in (0, 1):
        raise ValueError(
            "'keypoints' must have `x` and `y` in their first two columns, as in the "
            f"shape `(count, 2)`. Received the shape {points.shape}."
        )
    forward = tf.linalg.inv(functools.reduce(tf.matmul, transforms))
    # A row of matrices for each image, or one for all.
    forward = tf.reshape(forward, [-1, *[1] * max(points.shape.rank - 2, 0), 3, 3])
    wide = tf.cast(points, tf.float64)
    moved = tf.reduce_sum(forward[..., :2] * wide[..., None, :2], -1) + forward[..., 2]
    place = tf.reshape(moved[..., :2] / moved[..., 2:], tf.shape(wide[..., :2]))
    moved = tf.ensure_shape(tf.concat([place, wide[..., 2:]], -1), points.shape)
    return tf.cast(moved, tf.float64 if points.dtype == tf.float64 else tf.float32)


def convert(boxes: TensorLike, source: str, target: str) -> Tensor:
    """Keeps the unit. Older releases swap the sides for one relative format."""
    return keras.utils.bounding_boxes.convert_format(boxes, source, target, 1, 1)


def _unit(box_format: str, size: Sequence[Any]) -> Tensor | float:
    """The pixels that 1 stands for, in each coordinate of a box."""
    is_relative = box_format.lower().startswith("rel")
    return tf.gather(_frame(size), [2, 3, 2, 3]) if is_relative else 1.0


def _frame(size: Sequence[Any]) -> Tensor:
    """The box around a whole image."""
    return tf.cast(int32_vector([0, 0, *size[::-1]]), tf.float64)


def _clip(corners: Tensor, frame: Tensor) -> Tensor:
    return tf.minimum(tf.nn.relu(corners), tf.gather(frame, [2, 3, 2, 3]))


def has_area(corners: Tensor, margin: float = _MARGIN) -> Tensor:
    low, high = tf.split(corners, 2, axis=-1)
    return tf.reduce_all(high - low > margin, axis=-1, keepdims=True)


def _edges(corners: Tensor) -> Tensor:
    """For each edge, the `(a, b, c)` of its line `a * x + b * y + c = 0`."""
    return np.eye(3)[[0, 1, 0, 1]] - tf.expand_dims(corners, -1) * np.eye(3)[2]


def _around(low: Tensor, high: Tensor) -> Tensor:
    return tf.concat([tf.reduce_min(low, -2), tf.reduce_max(high, -2)], axis=-1)


def _extent(
    corners: Tensor, transforms: Sequence[Tensor], frame: Tensor
) -> tuple[Tensor, Tensor]:
    """The boxes in the output, and whether anything is left of each.

    To clip the box around four moved corners would leave it too large where the
    frame cuts a slanted edge, and wrong where a perspective's horizon crosses it.
    It would also grow with each turn. But what is left is a polygon, whose corners
    are among the points where the edges of the box and of each step's frame meet.
    """
    edges = _edges(corners)
    of_frame = tf.broadcast_to(_edges(frame), tf.shape(edges))
    for transform in transforms:
        edges = tf.concat([tf.matmul(edges, transform), of_frame], axis=-2)
    lines = np.arange(4 * len(transforms) + 4)
    own = [(0, 1), (1, 2), (2, 3), (0, 3)]
    others = itertools.combinations(range(len(lines)), 2)
    pairs = own + [x for x in others if x not in own]
    points = tf.linalg.cross(*(tf.gather(edges, x, axis=-2) for x in np.array(pairs).T))
    points = tf.math.divide_no_nan(points, tf.gather(points, [2], axis=-1))

    # Between two opposite edges, the signed distances to them differ in sign.
    distances = tf.matmul(points, edges, transpose_b=True)
    near = lines[lines % 4 < 2]
    one, other = (tf.gather(distances, x, axis=-1) for x in (near, near + 2))
    points, edges_meet = tf.split(points, [2, 1], axis=-1)
    is_corner = tf.reduce_all(one * other < _MARGIN, axis=-1, keepdims=True)
    is_corner &= edges_meet > 0
    first, last = tf.split(frame, 2)
    left = _around(
        tf.where(is_corner, points, last), tf.where(is_corner, points, first)
    )
    is_left = has_area(left, _SLIVER) & has_area(corners)

    # A box that has gone lies flat against the frame, as Keras leaves it.
    own_corners = tf.gather(points, lines[:4], axis=-2)
    gone = _clip(_around(own_corners, own_corners), frame)
    gone = tf.where(has_area(gone), tf.zeros_like(gone), gone)
    return tf.where(is_left, _clip(left, frame), gone), tf.squeeze(is_left, -1)


def _one_for_each(boxes: Tensor, labels: Tensor, layer: Layer) -> Tensor:
    """Checks that there is a label for each box, or they would be broadcast."""
    rows = shape_of(boxes)[:-1]
    message = (
        f"Layer '{layer.name}' needs one label for each box. Boxes of shape "
        "`(count, 4)` take labels of shape `(count,)` or `(count, classes)`, and in a "
        "batch both have one more axis in front."
    )
    fits = sizes_are_equal(shape_of(labels)[: len(rows)], rows)
    return checked(labels, fits, message, like=boxes)


def _marked(labels: Tensor, is_left: Tensor) -> Tensor:
    if labels.dtype == tf.string:
        return labels
    labels = box_entries.signed(labels)
    if labels.shape.rank > is_left.shape.rank:
        is_left = tf.expand_dims(is_left, -1)
    return tf.where(is_left, labels, tf.cast(-1, labels.dtype))
