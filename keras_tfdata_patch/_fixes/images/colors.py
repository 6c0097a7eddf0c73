"""Faults in the conversions between colour spaces."""

from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import TensorLike
from keras_tfdata_patch._fixes.images.layout import channel_axis
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import as_tensor
from keras_tfdata_patch._patching import Function
from keras_tfdata_patch._thread_values import ThreadValue

#: Set in Keras's own layers, which wrap their hues and need not pay for it twice.
hues_are_wrapped = ThreadValue(False)


@fixes("image", "hsv_to_rgb")
def _hsv_to_rgb(original: Function, images: TensorLike, data_format: Any) -> Any:
    """TensorFlow's kernel gives a hue outside 0 to 1 the wrong colour."""
    images, axis = as_tensor(images), channel_axis(data_format)
    valid = images.shape.rank in (3, 4) and images.shape[axis] in (3, None)
    if valid and images.dtype.is_floating and not hues_are_wrapped.value:
        hue, *others = tf.unstack(images, 3, axis)
        images = tf.stack([hue - tf.floor(hue), *others], axis)
    return original(images, data_format)


@fixes("image", "rgb_to_grayscale")
def _rgb_to_grayscale(original: Function, images: TensorLike, data_format: Any) -> Any:
    """Keras tells grey from colour by the static shape."""
    images, axis = as_tensor(images), channel_axis(data_format)
    if images.shape.rank not in (3, 4) or images.shape[axis] is not None:
        return original(images, data_format)

    def with_channels(count: int) -> Any:
        shape = images.shape.as_list()
        shape[axis] = count
        return tf.ensure_shape(images, shape)

    return tf.cond(
        tf.shape(images)[axis] == 1,
        lambda: with_channels(1),
        lambda: original(with_channels(3), data_format),
    )
