"""Where an image keeps its height, its width and its channels."""

from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._graph_helpers import shape_of
from keras_tfdata_patch._patching import Function


def is_channels_first(data_format: str | None) -> bool:
    return bool((data_format or keras.config.image_data_format()) == "channels_first")


def channel_axis(data_format: str | None) -> int:
    return -3 if is_channels_first(data_format) else -1


def spatial_axes(data_format: str | None) -> tuple[int, int]:
    return (-2, -1) if is_channels_first(data_format) else (-3, -2)


def size_in(shape: Any, data_format: str | None) -> list[Any]:
    return [shape[axis] for axis in spatial_axes(data_format)]


def _shape_of(images: TensorLike) -> list[Any]:
    return list(shape_of(images) if tf.is_tensor(images) else images.shape)


def size_of(images: Tensor, data_format: str | None) -> list[Any]:
    """The height and the width, each an `int` or, if unknown, a tensor."""
    return size_in(_shape_of(images), data_format)


def has_unknown_size(images: Tensor, data_format: str | None) -> bool:
    """Whether `images` is an image or a batch with an unknown height or width."""
    return (
        isinstance(images, tf.Tensor)
        and images.shape.rank in (3, 4)
        and any(images.shape[axis] is None for axis in spatial_axes(data_format))
    )


def per_axis(images: Tensor, data_format: str | None, pair: Any, other: Any) -> Any:
    """A list with `pair` at the spatial axes of `images`, and `other` elsewhere."""
    values = [other] * len(images.shape)
    for axis, value in zip(spatial_axes(data_format), pair, strict=True):
        values[axis] = value
    return values


def window_of(images: Tensor, data_format: str | None, start: Any, size: Any) -> Tensor:
    shape = _shape_of(images)
    for axis, length in zip(spatial_axes(data_format), size, strict=True):
        shape[axis] = length
    cut = tf.slice if tf.is_tensor(images) else keras.ops.slice
    return cut(images, per_axis(images, data_format, start, 0), shape)


def as_batch(images: Tensor, data_format: str | None) -> tuple[Tensor, Function]:
    """`images` as a channels-last batch, and the function that undoes this."""
    flip = is_channels_first(data_format)
    single = images.shape.rank == 3

    def restore(batch: Tensor) -> Tensor:
        batch = tf.transpose(batch, [0, 3, 1, 2]) if flip else batch
        return tf.ensure_shape(batch[0] if single else batch, images.shape)

    batch = images[None] if single else images
    return tf.transpose(batch, [0, 2, 3, 1]) if flip else batch, restore


def as_size(value: Any) -> Any:
    is_integer = tf.is_tensor(value) and value.dtype.is_integer
    return tf.cast(value, tf.int32) if is_integer else value
