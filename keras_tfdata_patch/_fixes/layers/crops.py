"""Layers that keep a window of the image, or only some of its boxes."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Nest, Tensor, TensorLike
from keras_tfdata_patch._fixes.images import layout
from keras_tfdata_patch._fixes.layers import box_entries, boxes
from keras_tfdata_patch._fixes.layers.methods import (
    DRAW,
    fixes_method,
    images_of,
    transforms,
)
from keras_tfdata_patch._patching import Function

#: A height and a width, each an `int` or, if unknown, a tensor.
Size = Sequence[Any]
_CROPS = "CenterCrop RandomCrop"


class _Start(tuple[Any, ...]):
    """The transformation of `RandomCrop`, which in Keras lacks what boxes need."""

    input_size: Size


def _pick(condition: Any, yes: Any, no: Any) -> Any:
    """Keeps known sizes static."""
    if tf.is_tensor(condition):
        return tf.where(condition, yes, no)
    return yes if condition else no


def _other_sides(layer: Layer, size: Size) -> list[Any]:
    """What each side would be if the other one set the layer's proportions."""
    height, width = size
    return [width * layer.height // layer.width, height * layer.width // layer.height]


def _largest_window(layer: Layer, size: Size) -> list[Any]:
    sides = zip(size, _other_sides(layer, size), strict=True)
    return [_pick(side > own, own, _pick(side < 1, 1, side)) for own, side in sides]


def _fits(layer: Layer, size: Size) -> Any:
    return _pick(size[0] >= layer.height, size[1] >= layer.width, False)


def _window(layer: Layer, size: Size, training: Any) -> list[Any]:
    """The size of what a crop keeps, which is then resized to the layer's own."""
    if isinstance(layer, keras.layers.RandomCrop) and not training:
        return _largest_window(layer, size)
    fits = _fits(layer, size)
    sides = zip((layer.height, layer.width), _largest_window(layer, size), strict=True)
    return [_pick(fits, target, largest) for target, largest in sides]


def _central(size: Size, window: Size) -> list[Any]:
    return [(whole - part) // 2 for whole, part in zip(size, window, strict=True)]


def _padded(layer: Layer, size: Size) -> list[Any]:
    """Returns the padded size. `resize` pads both ends alike, dropping an odd pixel."""
    sides = zip(size, _other_sides(layer, size), strict=True)
    return [_pick(side > own, side - (side - own) % 2, own) for own, side in sides]


def window_of(
    layer: Layer, size: Size, transformation: Any, training: Any
) -> tuple[Size, Size]:
    """Returns the start and the size of what a crop or `Resizing` shows of an image."""
    if not isinstance(layer, keras.layers.Resizing):
        window = _window(layer, size, training)
    elif layer.crop_to_aspect_ratio:
        window = _largest_window(layer, size)
    else:
        window = _padded(layer, size) if layer.pad_to_aspect_ratio else list(size)
    if isinstance(layer, keras.layers.RandomCrop) and training:
        return [keras.ops.cast(x, "int32") for x in transformation], window
    return _central(size, window), window


@fixes_method("RandomCrop", DRAW, in_data_layers=True)
def _draw_start(
    _: Function, layer: Layer, data: Nest, training: Any = True, seed: Any = None
) -> Any:
    """Keras keeps one place unless both sides have room, cuts the wrong window from a
    small image, and takes no window at inference.
    """
    size = layout.size_of(images_of(data), layer.data_format)
    start, fits = _central(size, _window(layer, size, training)), _fits(layer, size)
    room = size[0] - layer.height, size[1] - layer.width
    if training and (tf.is_tensor(fits) or fits):
        seed = layer.generator if seed is None else seed
        if any(tf.is_tensor(limit) or limit for limit in room):
            for axis, limit in enumerate(room):
                places = keras.ops.cast(limit + 1, "float32")
                drawn = keras.random.uniform((), 0, places, "float32", seed)
                start[axis] = _pick(fits, keras.ops.cast(drawn, "int32"), start[axis])
    transformation = _Start(start)
    transformation.input_size = size
    return transformation


def _crop(
    layer: Layer, x: Tensor, transformation: Any, training: Any, interpolation: str
) -> Tensor:
    data_format, target = layer.data_format, (layer.height, layer.width)
    size = layout.size_of(x, data_format)
    start, window = window_of(layer, size, transformation, training)
    x = layout.window_of(x, data_format, start, window)
    if not any(map(tf.is_tensor, window)) and tuple(window) == target:
        return x
    # At the same size, it copies.
    resized = keras.ops.image.resize(x, target, interpolation, data_format=data_format)
    return keras.ops.cast(resized, x.dtype)


@transforms(_CROPS, "images", at_inference=True, like_eager=True, in_data_layers=True)
def _crop_images(layer: Layer, images: TensorLike, drawn: Any, training: Any) -> Any:
    """Keras tests an unknown size with a Python `if`, or gives too few pixels."""
    images = keras.ops.cast(images, layer.compute_dtype)
    return _crop(layer, images, drawn, training, "bilinear")


@transforms(
    _CROPS,
    "segmentation_masks",
    at_inference=True,
    like_eager=True,
    in_data_layers=True,
)
def _crop_masks(layer: Layer, masks: TensorLike, drawn: Any, training: Any) -> Any:
    """Masks need the window of their images."""
    return _crop(layer, keras.ops.convert_to_tensor(masks), drawn, training, "nearest")


@transforms("MaxNumBoundingBoxes", "bounding_boxes", at_inference=True)
def _keep_max_number(layer: Layer, bounding_boxes: Nest, *_: Any) -> Nest:
    """Keras drops boxes but keeps padding, and pads unsigned labels with a class."""
    entries, limit = box_entries.of(bounding_boxes, layer), layer.max_number
    given, own = entries["boxes"], layer.bounding_box_format
    corners = boxes.convert(given, own, "xyxy")
    is_box = boxes.has_area(corners)[..., 0]
    # Padding goes last, but only in a row that would otherwise lose a box.
    loses = tf.reduce_any(is_box[:, limit:], axis=1, keepdims=True)
    order = tf.argsort(tf.cast(loses & ~is_box, tf.int32), stable=True)[:, :limit]
    kept = {key: tf.gather(x, order, batch_dims=1) for key, x in entries.items()}
    return bounding_boxes | box_entries.padded(kept, limit, layer.fill_value)
