"""Rotations, zooms, shears and perspectives.

TensorFlow's kernel finds the source of a pixel again for each channel, one at a
time. This takes the same steps in the same order, on vectors, once per pixel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import Node
from keras_tfdata_patch._optimizer.rules.late_casts import bytes_of
from keras_tfdata_patch._optimizer.writing import fence

# A frame of the fill value, wide enough for both neighbours of a point outside.
_FRAME = 2
# With these, no coordinate reaches 2**63, and no index 2**31.
_LONGEST_SIDE = 2**15
_LARGEST_NUMBER = 2.0**20
_MOST_VALUES = 2**26
_BYTES = {number.tobytes() for number in np.arange(256, dtype="float32")}


@rule("ImageProjectiveTransformV3")
def warp_on_vectors(node: Node, editor: Editor) -> Outcome:
    (images, transforms, size, fill), (result,) = node.inputs, node.outputs
    mode = node.attrs["fill_mode"].s.decode()
    interpolation = node.attrs["interpolation"].s.decode()
    if not result.may_be_large or images.shape.rank != 4 or not images.shape[-1]:
        return Declined("the result is small, or its number of channels is unknown")
    if transforms.shape[1:] != [8] or fill.shape.rank != 0 or size.shape != [2]:
        return Declined("its arguments may be an error, which must be raised")
    if mode == "WRAP":
        return Declined("Keras's warps do not use this kernel to wrap")
    picks = interpolation == "NEAREST" and images.dtype in (tf.uint8, tf.int32)
    if images.dtype != tf.float32 and not picks:
        return Declined("it neither reads float32 nor picks integers")
    counts = transforms.shape[0], images.shape[0]
    if counts[0] not in (1, counts[1]):
        return Declined("it may not have one transform, or one for each image")
    if fill.constant is not None and fill.constant.tobytes() in _BYTES:
        images = bytes_of(images) or images
    known = tuple(result.shape[1:3])
    settings = _Settings(known, mode, interpolation, result.dtype)
    return editor.call(_warp_if_tame, images, transforms, size, fill, settings=settings)


class _Settings(NamedTuple):
    #: That of the result, as far as it is static.
    size: tuple[int | None, ...]
    mode: str
    interpolation: str
    dtype: DType


def _sizes(x: Tensor, known: Sequence[int | None]) -> list[Any]:
    return [x[axis] if size is None else size for axis, size in enumerate(known)]


def _warp_if_tame(
    images: Tensor, transforms: Tensor, size: Tensor, fill: Tensor, settings: _Settings
) -> Tensor:
    """Warps on vectors, unless TensorFlow's result would depend on an overflow."""
    numbers = tf.concat([tf.reshape(transforms, [-1]), [fill]], 0)
    sides = tf.concat([tf.shape(images)[1:3], size], 0)
    is_tame = tf.reduce_all((sides > 1) & (sides <= _LONGEST_SIDE))
    is_tame &= (0 < (count := tf.size(images, tf.int64))) & (count <= _MOST_VALUES)
    is_tame &= tf.reduce_all(tf.abs(numbers) < _LARGEST_NUMBER)
    return tf.cond(
        is_tame,
        lambda: _warp(images, transforms, _sizes(size, settings.size), fill, settings),
        lambda: tf.raw_ops.ImageProjectiveTransformV3(
            images=tf.cast(images, settings.dtype),
            transforms=transforms,
            output_shape=tf.stack(_sizes(size, settings.size)),
            fill_value=fill,
            interpolation=settings.interpolation,
            fill_mode=settings.mode,
        ),
    )


def _warp(
    images: Tensor,
    transforms: Tensor,
    size: list[Any],
    fill: Tensor,
    settings: _Settings,
) -> Tensor:
    batch, height, width, _ = _sizes(tf.shape(images), images.shape)
    pixels, framed_height, stride = _table(images, fill)
    height, width = (tf.cast(n, tf.float32) for n in (height, width))
    x, y, each = _grid(batch, *size)
    t = [each(number) for number in tf.unstack(transforms, axis=1)]
    depth = t[6] * x + t[7] * y + 1
    x, y = (t[0] * x + t[1] * y + t[2]) / depth, (t[3] * x + t[4] * y + t[5]) / depth
    x, y = _fold(x, width, settings.mode), _fold(y, height, settings.mode)
    x, y = (fence(tf.where(depth == 0, -float(_FRAME), z)) for z in (x, y))

    is_nearest = settings.interpolation == "NEAREST"
    left, top = map(_round_half_away if is_nearest else tf.floor, (x, y))
    corners = _framed(top, height) * stride + _framed(left, width)
    corners = fence(corners + each(tf.range(batch) * framed_height * stride))

    def read(offset: Tensor | int) -> Tensor:
        return tf.cast(tf.gather(pixels, corners + offset), settings.dtype)

    if is_nearest:
        return read(0)
    x, y = x[..., None], y[..., None]
    left, top = tf.floor(x), tf.floor(y)
    to_right, to_left = left + 1 - x, x - left
    upper = to_right * read(0) + to_left * read(1)
    lower = to_right * read(stride) + to_left * read(stride + 1)
    return (top + 1 - y) * upper + (y - top) * lower


def _table(images: Tensor, fill: Tensor) -> tuple[Tensor, Any, Any]:
    """All pixels in their frames, and the height and width of a framed image."""
    batch, height, width, channels = _sizes(tf.shape(images), images.shape)
    tall, wide, count = height + 2 * _FRAME, width + 2 * _FRAME, None
    if not images.shape.is_fully_defined():
        # XLA compiles again for each length, so it gets powers of two only.
        powers = 2 ** np.arange(31, dtype="int32")
        count = tf.reduce_min(
            tf.where(powers >= batch * tall * wide, powers, powers[-1])
        )
        tall = -(-count // (batch * wide))
    rows = tf.reshape(images, (batch, height, width * channels))
    frame = (0, 0), (_FRAME, tall - height - _FRAME), (_FRAME * channels,) * 2
    rows = tf.pad(fence(rows), frame, constant_values=tf.cast(fill, images.dtype))
    values = tf.reshape(fence(rows), [-1])
    values = values if count is None else values[: count * channels]
    return tf.reshape(values, (-1, channels)), tall, wide


def _grid(
    batch: Any, height: Any, width: Any
) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """The columns, the rows, and what spreads a number for each image over them."""
    x, y = (tf.cast(tf.range(size), tf.float32) for size in (width, height))
    if not any(map(tf.is_tensor, (batch, height, width))):
        return x, y[:, None], lambda numbers: numbers[:, None, None]
    # All have the shape of one, which proves that they can be cut into pieces.
    x = tf.broadcast_to(x, (batch, height, width))
    shape = tf.shape(x)

    def each(numbers: Tensor) -> Tensor:
        return tf.broadcast_to(
            numbers[:, None, None], (*_sizes(shape, x.shape[:1]), 1, 1)
        )

    return x, tf.broadcast_to(y[:, None], shape), each


def _fold(z: Tensor, length: Tensor, mode: str) -> Tensor:
    """Brings coordinates that are outside back into the image."""
    if mode == "CONSTANT":
        return z
    if mode == "REFLECT":
        period = 2.0 * length
        periods = period * tf.floor(tf.abs(z) / period)
        below, above = periods + z, z - periods
        below = tf.where(below < -length, below + period, -below - 1)
        above = tf.where(above >= length, period - above - 1, above)
        z = tf.where(z < 0, below, tf.where(z > length - 1, above, z))
    return tf.where(z < 0, 0.0, tf.where(z > length - 1, length - 1.0, z))


def _round_half_away(z: Tensor) -> Tensor:
    whole = tf.floor(tf.abs(z))
    whole = tf.where(tf.abs(z) - whole >= 0.5, whole + 1, whole)
    return tf.where(z < 0, -whole, whole)


def _framed(whole: Tensor, length: Tensor) -> Tensor:
    """The index of a row or column in the framed image."""
    whole = tf.where(whole > -_FRAME, whole, -float(_FRAME))
    whole = tf.where(whole < length, whole, length)
    # The last bits of this sum are the integer. XLA's cast is not vectorised.
    return tf.bitcast(whole + (2.0**23 + _FRAME), tf.int32) & 0x7FFFFF
