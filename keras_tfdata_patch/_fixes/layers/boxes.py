"""Moves boxes by the transform that moved the pixels.

A transform is a batch of 3 by 3 matrices. Like those of `affine_transform`, each
takes a point `(x, y, 1)` of the output to its source in the input. Unlike those,
it measures from the edge of the image, as boxes do, and not from the centre of
the first pixel.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core.aliases import Layer, Nest, Tensor, TensorLike
from keras_tfdata_patch._fixes.common import as_tensor

#: In pixels. Points that are nearer to each other count as one.
_MARGIN = 1e-6


def _doubles(*values: TensorLike) -> list[Tensor]:
    return [tf.cast(as_tensor(value), tf.float64) for value in values]


def along_axes(scale: Sequence[Any], start: Sequence[Any]) -> Tensor:
    """The transform `start + scale * point`. Each is a pair, with the rows first."""
    down, across, top, left = (
        tf.reshape(x, [-1, 1, 1]) for x in _doubles(*scale, *start)
    )
    unit = np.eye(9).reshape(3, 3, 3, 3)
    parts = across * unit[0, 0], left * unit[0, 2], down * unit[1, 1], top * unit[1, 2]
    return sum(parts, tf.constant(unit[2, 2]))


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

    As in Keras, a box of which nothing is left gets the label -1. One that had no
    area is padding, and also keeps its numbers.
    """
    new_size = new_size or size
    convert, own = keras.utils.bounding_boxes.convert_format, layer.bounding_box_format
    given = tf.cast(as_tensor(bounding_boxes["boxes"]), tf.float32)
    (corners,) = _doubles(convert(given, own, "xyxy", *size))
    transforms = [x[:, None] if given.shape.rank == 3 else x for x in transforms]

    moved, is_left = _extent(_clip(corners, size), transforms, new_size)
    moved = convert(tf.cast(moved, tf.float32), "xyxy", own, *new_size)
    moved = tf.ensure_shape(tf.where(_has_area(corners), moved, given), given.shape)
    labels = _marked(as_tensor(bounding_boxes["labels"]), is_left[..., 0])
    return {**bounding_boxes, "boxes": moved, "labels": labels}


def _frame(size: Sequence[Any]) -> Tensor:
    height, width = size
    return tf.stack(_doubles(0, 0, width, height))


def _clip(corners: Tensor, size: Sequence[Any]) -> Tensor:
    return tf.minimum(tf.maximum(corners, 0), tf.tile(_frame(size)[2:], [2]))


def _has_area(corners: Tensor) -> Tensor:
    sides = corners[..., 2:] - corners[..., :2]
    return tf.reduce_all(sides > _MARGIN, axis=-1, keepdims=True)


def _edges(corners: Tensor) -> Tensor:
    """For each edge, the `(a, b, c)` of its line `a * x + b * y + c = 0`."""
    return np.eye(3)[[0, 1, 0, 1]] - corners[..., None] * np.eye(3)[2]


def _on_plane(points: Tensor) -> Tensor:
    return tf.math.divide_no_nan(points[..., :2], points[..., 2:])


def _is_within(points: Tensor, corners: Tensor) -> Tensor:
    low, high = corners[..., None, :2] - _MARGIN, corners[..., None, 2:] + _MARGIN
    return tf.reduce_all((points >= low) & (points <= high), axis=-1, keepdims=True)


def _around(low: Tensor, high: Tensor) -> Tensor:
    return tf.concat([tf.reduce_min(low, -2), tf.reduce_max(high, -2)], axis=-1)


def _extent(
    corners: Tensor, transforms: Sequence[Tensor], size: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    """The boxes in an output of this size, and whether anything is left of each.

    To clip the box around four moved corners would leave it too large where the
    frame cuts a slanted edge, and wrong where a perspective's horizon crosses it.
    It would also grow with each turn. But what is left is a polygon, whose corners
    are among the points where the edges of the box and of each step's frame meet.
    """
    frame, edges = _frame(size), _edges(corners)
    for transform in transforms:
        edges = tf.matmul(edges, transform)
        of_frame = _edges(frame) + tf.zeros_like(edges[..., :4, :])
        edges = tf.concat([edges, of_frame], axis=-2)
    own = [(0, 1), (1, 2), (2, 3), (0, 3)]
    others = itertools.combinations(range(edges.shape[-2]), 2)
    pairs = np.array([*own, *(pair for pair in others if pair not in own)])
    crossings = tf.linalg.cross(*(tf.gather(edges, x, axis=-2) for x in pairs.T))

    points = _on_plane(crossings)
    sources = tf.concat([points, tf.ones_like(points[..., :1])], axis=-1)
    is_corner = _is_within(points, frame)
    for step, transform in reversed(list(enumerate(transforms))):
        sources = tf.matmul(sources, transform, transpose_b=True)
        is_corner &= _is_within(_on_plane(sources), frame if step else corners)
    left = _around(
        tf.where(is_corner, points, frame[2:]), tf.where(is_corner, points, frame[:2])
    )
    is_left = _has_area(left)
    # A box that has gone lies flat against the frame, as Keras leaves it.
    gone = _clip(_around(points[..., :4, :], points[..., :4, :]), size)
    gone = tf.where(_has_area(gone), tf.zeros_like(gone), gone)
    return tf.where(is_left, _clip(left, size), gone), is_left


def _marked(labels: Tensor, is_left: Tensor) -> Tensor:
    if labels.dtype == tf.string:
        return labels
    if labels.dtype.is_unsigned or labels.dtype.is_bool:
        labels = tf.cast(labels, tf.int64)
    is_left = is_left[(..., *[None] * (labels.shape.rank - is_left.shape.rank))]
    marked = tf.where(is_left, labels, tf.cast(-1, labels.dtype))
    return tf.ensure_shape(marked, labels.shape)
