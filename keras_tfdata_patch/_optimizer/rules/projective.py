"""Rotations, zooms, shears and perspectives.

TensorFlow's kernel finds the source of a pixel again for each channel, one at a
time. This takes the same steps in the same order, on vectors, once per pixel.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core.aliases import DType, Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import Node
from keras_tfdata_patch._optimizer.rules.late_casts import bytes_of
from keras_tfdata_patch._optimizer.writing import fence

# A frame of the fill value, wide enough for both neighbours of a point outside.
_FRAME = 2
# With these, no coordinate reaches 2**63.
_LONGEST_SIDE = 2**15
_LARGEST_NUMBER = 2.0**20
_BYTES = {number.tobytes() for number in np.arange(256, dtype="float32")}


@rule("ImageProjectiveTransformV3")
def warp_on_vectors(node: Node, editor: Editor) -> Outcome:
    (images, transforms, _, fill), (result,) = node.inputs, node.outputs
    mode = node.attrs["fill_mode"].s.decode()
    interpolation = node.attrs["interpolation"].s.decode()
    if not (result.is_large and images.size and transforms.size):
        return Declined("the images are not large and of static shape")
    sides = *images.shape[1:3], *result.shape[1:3]
    if images.size > tf.int32.max // 32 or max(sides) > _LONGEST_SIDE:
        return Declined("an index could overflow")
    if transforms.shape not in ((1, 8), (images.shape[0], 8)) or fill.shape.rank != 0:
        return Declined("its arguments are an error, which must be raised")
    picks = interpolation == "NEAREST" and images.dtype in (tf.uint8, tf.int32)
    if images.dtype != tf.float32 and not picks:
        return Declined("it neither reads float32 nor picks integers")
    if fill.constant is not None and fill.constant.tobytes() in _BYTES:
        images = bytes_of(images) or images
    return editor.call(
        _warp_if_tame,
        images,
        transforms,
        fill,
        size=tuple(result.shape[1:3]),
        mode=mode,
        interpolation=interpolation,
        dtype=result.dtype,
    )


def _warp_if_tame(
    images: Tensor, transforms: Tensor, fill: Tensor, **settings: Any
) -> Tensor:
    """Beyond the limit, TensorFlow's result hangs on how its integers overflow."""
    numbers = tf.concat([tf.reshape(transforms, [-1]), [fill]], 0)
    return tf.cond(
        tf.reduce_all(tf.abs(numbers) < _LARGEST_NUMBER),
        lambda: _warp(images, transforms, fill, **settings),
        lambda: _kernel(images, transforms, fill, **settings),
    )


def _kernel(
    images: Tensor,
    transforms: Tensor,
    fill: Tensor,
    size: tuple[int, int],
    mode: str,
    interpolation: str,
    dtype: DType,
) -> Tensor:
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=tf.cast(images, dtype),
        transforms=transforms,
        output_shape=size,
        fill_value=fill,
        interpolation=interpolation,
        fill_mode=mode,
    )


def _warp(
    images: Tensor,
    transforms: Tensor,
    fill: Tensor,
    size: tuple[int, int],
    mode: str,
    interpolation: str,
    dtype: DType,
) -> Tensor:
    batch, height, width, channels = images.shape
    x, y, is_at_infinity = _sources(transforms, size)
    x, y = _fold(x, width, mode), _fold(y, height, mode)
    x, y = (tf.where(is_at_infinity, -float(_FRAME), z) for z in (x, y))
    x, y = fence(x), fence(y)
    to_whole = _round_half_away if interpolation == "NEAREST" else tf.floor
    left, top = to_whole(x), to_whole(y)

    stride = width + 2 * _FRAME
    starts = np.arange(batch, dtype="int32") * (height + 2 * _FRAME) * stride
    corners = _framed(top, height) * stride + _framed(left, width)
    corners = fence(corners + starts[:, None, None])
    rows = tf.reshape(images, (batch, height, width * channels))
    frame = (0, 0), (_FRAME, _FRAME), (_FRAME * channels, _FRAME * channels)
    rows = tf.pad(fence(rows), frame, constant_values=tf.cast(fill, images.dtype))
    pixels = tf.reshape(fence(rows), (-1, channels))

    def read(offset: int) -> Tensor:
        return tf.cast(tf.gather(pixels, corners + offset), dtype)

    if interpolation == "NEAREST":
        return read(0)
    x, y = x[..., None], y[..., None]
    left, top = tf.floor(x), tf.floor(y)
    to_right, to_left = left + 1 - x, x - left
    upper = to_right * read(0) + to_left * read(1)
    lower = to_right * read(stride) + to_left * read(stride + 1)
    return (top + 1 - y) * upper + (y - top) * lower


def _sources(
    transforms: Tensor, size: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    t = tf.unstack(transforms[:, :, None, None], axis=1)
    y = np.arange(size[0], dtype="float32")[:, None]
    x = np.arange(size[1], dtype="float32")
    depth = t[6] * x + t[7] * y + 1
    across, down = t[0] * x + t[1] * y + t[2], t[3] * x + t[4] * y + t[5]
    return across / depth, down / depth, depth == 0


def _fold(z: Tensor, length: int, mode: str) -> Tensor:
    """Brings coordinates that are outside back into the image."""
    if mode == "CONSTANT":
        return z
    if length > 1 and mode == "REFLECT":
        period = 2.0 * length
        periods = period * tf.floor(tf.abs(z) / period)
        below, above = periods + z, z - periods
        below = tf.where(below < -length, below + period, -below - 1)
        above = tf.where(above >= length, period - above - 1, above)
        z = tf.where(z < 0, below, tf.where(z > length - 1, above, z))
    elif length > 1 and mode == "WRAP":
        periods = tf.floor(tf.abs(z) / (length - 1))
        below, above = z + length * (periods + 1), z - length * periods
        z = tf.where(z < 0, below, tf.where(z > length - 1, above, z))
    return tf.where(z < 0, 0.0, tf.where(z > length - 1, length - 1.0, z))


def _round_half_away(z: Tensor) -> Tensor:
    whole = tf.floor(tf.abs(z))
    whole = tf.where(tf.abs(z) - whole >= 0.5, whole + 1, whole)
    return tf.where(z < 0, -whole, whole)


def _framed(whole: Tensor, length: int) -> Tensor:
    """The index of a row or column in the framed image."""
    whole = tf.where(whole > -_FRAME, whole, -float(_FRAME))
    whole = tf.where(whole < length, whole, float(length))
    # The last bits of this sum are the integer. XLA's cast is not vectorised.
    return tf.bitcast(whole + (2.0**23 + _FRAME), tf.int32) & 0x7FFFFF
