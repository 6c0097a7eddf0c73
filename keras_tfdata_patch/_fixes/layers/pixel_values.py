"""Layers that change the values of pixels, and leave them in their places."""

from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Nest, Tensor, TensorLike
from keras_tfdata_patch._fixes import internals
from keras_tfdata_patch._fixes.images import layout
from keras_tfdata_patch._fixes.layers.factors import with_documented_range
from keras_tfdata_patch._fixes.layers.methods import (
    DRAW,
    StandIn,
    fixes_method,
    images_of,
    transforms,
)
from keras_tfdata_patch._graph_helpers import as_tensor, shape_of
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function

_CLAHE = "ContrastLimitedAdaptiveHistogramEqualization"


def _rescale(x: Tensor, source: Any, target: Any) -> Tensor:
    if tuple(source) == tuple(target):
        return x
    scale = (target[1] - target[0]) / (source[1] - source[0])
    return x * scale + (target[0] - source[0] * scale)


def _lookup_tables(counts: Tensor) -> Tensor:
    """For each histogram, the level from 0 to 255 that each of its bins gets."""
    below = tf.cumsum(counts, axis=-1)
    total = below[..., -1:]
    first = tf.reduce_min(tf.where(below > 0, below, total), axis=-1, keepdims=True)
    shares = (tf.cast(x, tf.float64) for x in (below - first, total - first))
    levels = tf.math.divide_no_nan(next(shares) * 255, next(shares))
    return tf.cast(tf.round(levels), tf.float32)


def _map_natively(function: Function, images: TensorLike) -> Any:
    """Calls `function` on each image. It must keep the image's shape and dtype."""
    if internals.in_symbolic_scope() or images.shape[0] == 0:
        return images
    if native.is_tracer(images):  # A Python loop would be compiled once per image.
        return keras.ops.map(function, images)
    return keras.ops.stack([function(image) for image in images])


@fixes_method("Equalization", "transform_images", in_data_layers=True)
def _equalize(original: Function, layer: Layer, images: Any, *_: Any, **__: Any) -> Any:
    """Keras takes one histogram for a whole batch, and does nothing at inference."""
    if keras.backend.backend() != "tensorflow":
        return _map_natively(lambda x: original(layer, x[None], None)[0], images)
    batch, restore = layout.as_batch(as_tensor(images), layer.data_format)
    batch = _rescale(tf.cast(batch, tf.float32), layer.value_range, (0, 255))
    count, _, _, channels = shape_of(batch)
    bins, shape = layer.bins, (count, 1, 1, channels)
    # Each channel of each image has its own stretch of one long histogram.
    places = tf.clip_by_value(tf.cast(batch * (bins - 1) / 255, tf.int32), 0, bins - 1)
    places += tf.reshape(tf.range(count * channels) * bins, shape)
    counts = tf.raw_ops.DenseBincount(
        input=tf.reshape(places, [-1]),
        size=count * channels * bins,
        weights=tf.zeros([0], tf.int32),
    )
    tables = _lookup_tables(tf.reshape(counts, [*shape, bins]))
    equalized = tf.gather(tf.reshape(tables, [-1]), places)
    # A channel that fills one bin has nothing to spread.
    equalized = tf.where(tables[..., -1] > 0, equalized, batch)
    equalized = _rescale(equalized, (0, 255), layer.value_range)
    return restore(tf.cast(equalized, layer.compute_dtype))


@fixes_method("AutoContrast", "transform_images", in_data_layers=True)
def _with_channels_last(
    original: Function, layer: Layer, images: TensorLike, *args: Any, **kwargs: Any
) -> Any:
    """With channels first, Keras stretches each column and not each channel."""
    if layer.data_format == "channels_last":
        return original(layer, images, *args, **kwargs)
    outputs = original(layer, keras.ops.moveaxis(images, -3, -1), *args, **kwargs)
    return keras.ops.moveaxis(outputs, -1, -3)


@fixes_method("RandomColorJitter", "transform_images", in_data_layers=True)
def _with_mended_parts(
    original: Function, layer: Layer, *args: Any, **kwargs: Any
) -> Any:
    """The layers inside it ignore its `data_format`, and misread a single factor."""
    parts = {
        name: StandIn(
            with_documented_range(getattr(layer, name)), data_format=layer.data_format
        )
        for name in ("random_contrast", "random_saturation", "random_hue")
    }
    return original(StandIn(layer, **parts), *args, **kwargs)


@fixes_method("RandomSaturation", "transform_images", in_data_layers=True)
def _saturate(
    original: Function, layer: Layer, images: TensorLike, *args: Any, **kwargs: Any
) -> Any:
    """Keras lets the saturation pass 1, so that pixels leave `value_range`."""
    black, fractions = layer.value_range[0], StandIn(layer, value_range=(0, 1))
    if not black:
        return original(fractions, images, *args, **kwargs)
    return original(fractions, images - black, *args, **kwargs) + black


@fixes_method("RandomInvert", "transform_images", in_data_layers=True)
def _invert(original: Function, layer: Layer, *args: Any, **kwargs: Any) -> Any:
    """Pixels leave a `value_range` that does not start at 0."""
    from_zero = StandIn(layer, value_range=(0, sum(layer.value_range)))
    return original(from_zero, *args, **kwargs)


@fixes_method("Solarization", DRAW, in_data_layers=True)
def _draw_levels(original: Function, layer: Layer, *args: Any, **kwargs: Any) -> Any:
    """Keras scales the upper ends of the factors to 255, but not the lower ones."""
    if not (layer.addition_factor[0] or layer.threshold_factor[0]):
        return original(layer, *args, **kwargs)
    whole = StandIn(layer, addition_factor=(0, 1), threshold_factor=(0, 1))
    drawn = original(whole, *args, **kwargs)
    if drawn:
        for name in ("addition", "threshold"):
            low, high = getattr(layer, f"{name}_factor")
            drawn[f"{name}s"] = low * 255 + drawn[f"{name}s"] * (high - low)
    return drawn


@fixes_method("RandomGrayscale", DRAW, like_eager=True, in_data_layers=True)
def _draw_for_images(
    original: Function, layer: Layer, data: Nest, /, *args: Any, **kwargs: Any
) -> Any:
    """Keras takes only images here, and refuses a dictionary that holds them."""
    return original(layer, images_of(data), *args, **kwargs)


@transforms(_CLAHE, "labels", like_eager=True)
@transforms(_CLAHE, "bounding_boxes", like_eager=True)
@transforms(_CLAHE, "segmentation_masks", like_eager=True)
def _keep(layer: Layer, annotation: Nest, transformation: Any) -> Nest:
    """Keras refuses annotations, though it moves no pixel."""
    return annotation
