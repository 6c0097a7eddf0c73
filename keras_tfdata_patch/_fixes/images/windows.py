"""Crops, pads, sizes and patches, which Keras works out in Python.

These ops are written above the backends, so their fixes are patches.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_tfdata_patch import _older_keras
from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._fixes.images import layout
from keras_tfdata_patch._fixes.internals import IMAGE_OPS, has_image_op
from keras_tfdata_patch._fixes.registry import on_graph_tensors, patches
from keras_tfdata_patch._graph_helpers import (
    after_check,
    as_tensor,
    shape_of,
)
from keras_tfdata_patch._graph_helpers import ragged_images as ragged
from keras_tfdata_patch._patching import Function

_SIDES = (("top", "bottom", "height"), ("left", "right", "width"))
_SIZE_FROM_GRID = "_infer_output_size_valid"


def _on_dense_images(fix: Function) -> Function:
    """Calls `fix(original, arguments)` for graph tensors, ragged ones included."""

    def call(original: Function, **given: Any) -> Any:
        @functools.wraps(original)
        def on_dense(**given: Any) -> Any:
            first = next(iter(given))
            return fix(original, given | {first: as_tensor(given[first])})

        return ragged.image_by_image(on_dense, **given)

    call.__doc__ = fix.__doc__
    return on_graph_tensors(call)


def _not_negative(value: TensorLike, name: str) -> Any:
    message = f"{name} must be >= 0"
    if not tf.is_tensor(value):
        if value < 0:
            raise ValueError(f"{message}. Received: {name}={value}")
        return int(value)
    return after_check(tf.debugging.assert_non_negative(value, message), value)


def _margins(given: dict[str, Any], kind: str) -> list[list[Any]] | None:
    """For each axis, the margin before, the margin after, and the resulting size.

    `None` leaves the call to Keras, because all are known or the call is invalid.
    """
    images, data_format = given["images"], given["data_format"]
    names = [(f"{a}_{kind}", f"{b}_{kind}", f"target_{c}") for a, b, c in _SIDES]
    varies = any(tf.is_tensor(given[name]) for axis in names for name in axis)
    valid = all(sum(given[name] is None for name in axis) == 1 for axis in names)
    valid = valid and images.shape.rank in (3, 4)
    if not valid or not (varies or layout.has_unknown_size(images, data_format)):
        return None
    sign, margins = 1 if kind == "padding" else -1, []
    for axis, size in zip(names, layout.size_of(images, data_format), strict=True):
        before, after, target = (layout.as_size(given[name]) for name in axis)
        if target is None:
            target = size + sign * (before + after)
        elif before is None:
            before = sign * (target - size) - after
        else:
            after = sign * (target - size) - before
        margins.append(list(map(_not_negative, (before, after, target), axis)))
    return margins


def _with_size(images: Tensor, data_format: str | None, size: Sequence[Any]) -> Tensor:
    known = [None if tf.is_tensor(value) else value for value in size]
    return tf.ensure_shape(images, layout.per_axis(images, data_format, known, None))


@patches(IMAGE_OPS, "_crop_images")
@_on_dense_images
def _crop(original: Function, given: dict[str, Any]) -> Any:
    """Keras tests offsets and sizes with a Python `if`."""
    if (margins := _margins(given, "cropping")) is None:
        return original(**given)
    images, data_format = given["images"], given["data_format"]
    start, _, size = zip(*margins, strict=True)
    return layout.window_of(images, data_format, start, size)


@patches(IMAGE_OPS, "_pad_images")
@_on_dense_images
def _pad(original: Function, given: dict[str, Any]) -> Any:
    """Keras tests paddings with a Python `if`."""
    if (margins := _margins(given, "padding")) is None:
        return original(**given)
    images, data_format = given["images"], given["data_format"]
    widths = layout.per_axis(images, data_format, [m[:2] for m in margins], [0, 0])
    padded = tf.pad(images, widths)
    return _with_size(padded, data_format, [target for *_, target in margins])


@patches(
    IMAGE_OPS, ("_extract_patches", *filter(has_image_op, ["_extract_patches_3d"]))
)
@_on_dense_images
def _gather_patches(original: Function, given: dict[str, Any]) -> Any:
    """Keras convolves, which refuses integers and unknown channels."""
    x, size = next(iter(given.values())), given["size"]
    size = _per_axis(size, 3 if "volumes" in given else 2)
    rank, strides = len(size), size if given["strides"] is None else given["strides"]
    steps = [_per_axis(step, rank) for step in (size, strides, given["dilation_rate"])]
    valid = given["padding"] in ("valid", "same") and x.shape.rank - rank in (1, 2)
    if not valid or any(len(step) != rank for step in steps):
        return original(**given)
    first = layout.is_channels_first(given["data_format"])
    batch_rank = x.shape.rank - rank - 1
    batch_axes = list(range(batch_rank))
    if first:
        x = tf.experimental.numpy.moveaxis(x, batch_rank, -1)
    for i, step in enumerate(zip(*steps, strict=True)):
        x = _windows(x, batch_rank + 2 * i, given["padding"], *step)
    grid_axes = list(range(batch_rank, x.shape.rank - 1, 2))
    patch_axes = [*(axis + 1 for axis in grid_axes), x.shape.rank - 1]
    shape = shape_of(x)
    groups = [[axis] for axis in batch_axes + grid_axes]
    groups.insert(batch_rank if first else len(groups), patch_axes)
    return tf.reshape(
        tf.transpose(x, [axis for group in groups for axis in group]),
        [math.prod(shape[axis] for axis in group) for group in groups],
    )


def _per_axis(steps: Any, rank: int) -> list[Any]:
    """One step for all axes or one for each, as a list."""
    if tf.is_tensor(steps) and steps.shape.rank:
        steps = tf.unstack(steps)
    each = steps if isinstance(steps, list | tuple) else [steps] * rank
    return list(map(layout.as_size, each))


def _windows(
    x: Tensor, axis: int, padding: str, length: Any, stride: Any, rate: Any
) -> Tensor:
    """Replaces one axis by two: the window, and the position in it."""
    size, reach = shape_of(x)[axis], (length - 1) * rate + 1
    if padding == "same":
        count = (size + stride - 1) // stride
        missing = (count - 1) * stride + reach - size
        missing = (tf.maximum if tf.is_tensor(missing) else max)(missing, 0)
        widths = [[0, 0]] * x.shape.rank
        widths[axis] = [missing // 2, missing - missing // 2]
        x = tf.pad(x, widths)
    else:
        room = _not_negative(size - reach, "The size minus the size of a patch")
        count = room // stride + 1
    indices = tf.range(count)[:, None] * stride + tf.range(length) * rate
    return tf.gather(x, indices, axis=axis)


@patches(IMAGE_OPS, _SIZE_FROM_GRID, needed=has_image_op(_SIZE_FROM_GRID))
def _size_from_grid(
    original: Function, patches: Any, size: Any, strides: Any, data_format: str
) -> Any:
    """`reconstruct_patches` refuses a grid of unknown size."""
    if not tf.is_symbolic_tensor(patches):
        return original(patches, size, strides, data_format)
    shape = shape_of(patches)
    grid = shape if layout.is_channels_first(data_format) else shape[:-1]
    steps = zip(grid[-len(size) :], strides, size, strict=True)
    return tuple((count - 1) * stride + length for count, stride, length in steps)


@patches("keras.ops.image", "resize", in_place=True)
def _unstack_size(
    original: Function, images: TensorLike, size: Any, *args: Any, **kwargs: Any
) -> Any:
    """Keras asks a size that is a graph tensor for its length."""
    if tf.is_symbolic_tensor(size):
        size = tuple(tf.unstack(size, 2))
    original = _older_keras.without_size_check(original, size)
    return original(images, size, *args, **kwargs)


@patches(IMAGE_OPS, "_ssim", needed=has_image_op("ssim"))
@_on_dense_images
def _ssim(original: Function, given: dict[str, Any]) -> Any:
    """Keras refuses ragged batches."""
    return original(**given)
