"""Image layers that compute with sizes in Python, where a decoder gives none."""

from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._compat import layer_internals
from keras_tfdata_patch._core import context
from keras_tfdata_patch._core.aliases import Layer, Nest, Tensor, TensorLike
from keras_tfdata_patch._fixes.common import as_tensor, int32_vector, shape_of
from keras_tfdata_patch._fixes.images import layout
from keras_tfdata_patch._fixes.layers.stand_in import StandIn
from keras_tfdata_patch._patching import Function, Patch, around


def _images_of(data: Nest) -> TensorLike:
    return data["images"] if isinstance(data, dict) else data


def _size_is_unknown(layer: Layer, images: TensorLike) -> bool:
    return context.in_non_native_graph() and layout.has_unknown_size(
        images, layer.data_format
    )


def _largest_window(layer: Layer, size: Tensor) -> Tensor:
    """The size of the largest window with the proportions of the layer's crop."""
    target = tf.constant([layer.height, layer.width])
    return tf.clip_by_value(size[::-1] * target // target[::-1], 1, size)


def _central_window(layer: Layer, size: Any) -> tuple[Tensor, Tensor]:
    """The start and the size of what `CenterCrop` keeps."""
    size, target = int32_vector(size), tf.constant([layer.height, layer.width])
    fits = tf.reduce_all(size >= target)
    window = tf.where(fits, target, _largest_window(layer, size))
    return (size - window) // 2, window


@around
def center_crop(
    original: Function, layer: Layer, *args: TensorLike, **kwargs: Any
) -> Any:
    images = args[0] if args else None
    if not _size_is_unknown(layer, images):
        return original(layer, *args, **kwargs)
    target, data_format = (layer.height, layer.width), layer.data_format
    start, size = _central_window(layer, layout.size_of(images, data_format))
    window = layout.window_of(images, data_format, tf.unstack(start), tf.unstack(size))
    interpolation = kwargs.get("interpolation", "bilinear")
    if interpolation != "nearest":
        window = tf.cast(window, layer.compute_dtype)
    # At the same size, it copies.
    resized = keras.ops.image.resize(
        window, target, interpolation, data_format=data_format
    )
    return original(layer, resized, *args[1:], **kwargs)


@around
def center_crop_boxes(
    original: Function,
    layer: Layer,
    bounding_boxes: Nest,
    transformation: Any,
    training: Any = True,
) -> Any:
    axes = layout.spatial_axes(layer.data_format)
    shape = list(transformation["input_shape"])
    size, target = [shape[axis] for axis in axes], (layer.height, layer.width)
    if not context.in_non_native_graph() or not any(map(tf.is_tensor, size)):
        return original(layer, bounding_boxes, transformation, training)
    start, window, end = (
        tf.cast(tf.tile(pair[::-1], [2]), tf.float32)
        for pair in (*_central_window(layer, size), tf.constant(target))
    )
    convert, own = keras.utils.bounding_boxes.convert_format, layer.bounding_box_format
    boxes = convert(bounding_boxes["boxes"], own, "xyxy", *size)
    boxes = convert((boxes - start) * (end / window), "xyxy", own, *target)
    # Keras clips them, as for an image that already has the crop's size.
    shape[axes[0]], shape[axes[1]] = target
    moved = bounding_boxes | {"boxes": boxes}
    return original(layer, moved, {"input_shape": shape}, training)


@around
def random_crop_start(
    original: Function, layer: Layer, data: Nest, training: Any = True, seed: Any = None
) -> Any:
    images = _images_of(data)
    if not _size_is_unknown(layer, images):
        return original(layer, data, training, seed)
    size = int32_vector(layout.size_of(images, layer.data_format))
    start = (size - _largest_window(layer, size)) // 2
    if training:
        room = size - (layer.height, layer.width)
        seed = layer.generator if seed is None else seed
        drawn = [
            keras.random.uniform((), 0, tf.cast(limit + 1, tf.float32), "float32", seed)
            for limit in tf.unstack(room)
        ]
        start = tf.where(tf.reduce_all(room > 0), int32_vector(drawn), start)
    return tuple(tf.unstack(start))


@around
def perspective_corners(
    original: Function, layer: Layer, data: Nest, training: Any = True, seed: Any = None
) -> Any:
    images = _images_of(data)
    if not training or not _size_is_unknown(layer, images):
        return original(layer, data, training, seed)
    # An image of 2 by 2 pixels has the corners of the unit square.
    shape = shape_of(images)
    transformation = original(layer, tf.zeros([*shape[:-3], 2, 2, 2]), training, seed)
    last_pixel = int32_vector(layout.size_of(images, layer.data_format))[::-1] - 1
    for name in ("start_points", "end_points"):
        corners = as_tensor(transformation[name])
        transformation[name] = corners * tf.cast(last_pixel, corners.dtype)
    return transformation | {"input_shape": shape}


@around
def elastic_transform(
    original: Function, layer: Layer, images: TensorLike, *args: Any, **kwargs: Any
) -> Any:
    if not _size_is_unknown(layer, images):
        return original(layer, images, *args, **kwargs)

    def parameters(_height: None, _width: None, factor: Tensor) -> Any:
        size = int32_vector(layout.size_of(images, layer.data_format))
        # The strength grows with the longer side, and the blur with the shorter.
        alpha, sigma = layer.get_elastic_transform_params(1, 1, factor)
        size = tf.cast(size, factor.dtype)
        return alpha * tf.reduce_max(size), sigma * tf.reduce_min(size)

    stand_in = StandIn(layer, get_elastic_transform_params=parameters)
    return original(stand_in, images, *args, **kwargs)


@around
def equalize_each_channel(
    original: Function, layer: Layer, images: TensorLike, *args: Any, **kwargs: Any
) -> Any:
    axis = layout.channel_axis(layer.data_format)
    is_graph_image = context.in_non_native_graph() and isinstance(images, tf.Tensor)
    if not is_graph_image or images.shape[axis] is not None:
        return original(layer, images, *args, **kwargs)

    def equalize(channel: Tensor) -> Tensor:
        grey = original(layer, tf.expand_dims(channel, axis), *args, **kwargs)
        return tf.squeeze(grey, axis)

    move = tf.experimental.numpy.moveaxis
    channels = move(tf.cast(images, layer.compute_dtype), axis, 0)
    return tf.ensure_shape(move(tf.map_fn(equalize, channels), 0, axis), images.shape)


PATCHES = tuple(
    Patch(f"keras.layers:{layer}", method, replace, reason, while_tracing=True)
    for layer, method, replace, reason in (
        (
            "CenterCrop",
            layer_internals.CENTER_CROP_METHOD,
            center_crop,
            "It gives too few pixels for a small image of unknown size.",
        ),
        (
            "CenterCrop",
            "transform_bounding_boxes",
            center_crop_boxes,
            "It tests an unknown size with a Python `if`.",
        ),
        (
            "RandomCrop",
            "get_random_transformation",
            random_crop_start,
            "It tests an unknown size with a Python `if`.",
        ),
        (
            "RandomPerspective",
            "get_random_transformation",
            perspective_corners,
            "It takes the corners from the static shape.",
        ),
        (
            "RandomElasticTransform",
            layer_internals.ELASTIC_METHOD,
            elastic_transform,
            "It takes its strength from the static shape.",
        ),
        (
            "Equalization",
            "transform_images",
            equalize_each_channel,
            "It loops over an unknown number of channels in Python.",
        ),
    )
)
