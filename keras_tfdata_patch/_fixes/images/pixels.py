"""Dtypes of pixels that Keras's image ops refuse, or compute in and so damage."""

from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Tensor, TensorLike
from keras_tfdata_patch._fixes.images import layout
from keras_tfdata_patch._fixes.registry import fixes, note_mend, patches
from keras_tfdata_patch._graph_helpers import arguments_of, as_tensor
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function

_FULL = (tf.float32, tf.float64)
#: What TensorFlow's kernels for warping and resizing take.
_SAMPLED = (tf.uint8, tf.int32, tf.int64, tf.float16, tf.bfloat16, *_FULL)


def _as_pixels(values: Tensor, dtype: DType) -> Tensor:
    if dtype.is_integer and values.dtype.is_floating:
        return tf.saturate_cast(tf.round(values), dtype)
    return tf.cast(values, dtype)


def sample_any_dtype(sample: Function, given: dict[str, Any]) -> Any:
    """Calls a warp or a resize, which have no kernels for 16-bit images or masks."""
    images = given["images"] = as_tensor(given["images"])
    if tf.is_tensor(given["fill_value"]):
        given["fill_value"] = tf.cast(given["fill_value"], tf.float32)
    blends, resizes = given["interpolation"] != "nearest", "size" in given
    # Keras rounds a blend of integers down, where the other backends take the nearest.
    rounds_down = blends and images.dtype.is_integer and native.is_foreign
    # A blended `resize` gives floats, which its callers round.
    if (blends and resizes) or (images.dtype in _SAMPLED and not rounds_down):
        return sample(**given)
    wide = tf.cast(images, tf.float32 if blends else tf.int64)
    return _as_pixels(sample(**given | {"images": wide}), images.dtype)


@fixes("image", "resize")
def _resize(original: Function, *args: Any) -> Any:
    """TensorFlow takes sizes in int32 only."""
    given = arguments_of(original, *args)
    given["size"] = tuple(map(layout.as_size, given["size"]))
    return sample_any_dtype(original, given)


@fixes("image", "gaussian_blur")
def _blur(original: Function, images: TensorLike, *args: Any) -> Any:
    """Keras makes the kernel in the dtype of the pixels, and forgets the channels."""
    images = as_tensor(images)
    if images.dtype in _FULL:
        blurred = original(images, *args)
    else:
        blurred = original(tf.cast(images, tf.float32), *args)
        blurred = _as_pixels(blurred, images.dtype)
    blurred.set_shape(images.shape)
    return blurred


@fixes("image", "scale_and_translate")
def _scale(original: Function, images: TensorLike, *args: Any) -> Any:
    """Keras fails in a clip to the pixels' range, which would grey the outside."""
    images = as_tensor(images)
    if not images.dtype.is_integer:
        return original(images, *args)
    scaled = original(tf.cast(images, tf.float32), *args)
    return _as_pixels(scaled, images.dtype)


@patches("keras.src.applications.imagenet_utils", "_preprocess_tensor_input")
def _preprocess_floats(original: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    """`preprocess_input` casts the mean to uint8, so that the pixels wrap around."""
    if tf.is_tensor(x) and x.dtype.is_integer:
        note_mend("preprocess_input", "It adds the mean as integers.")
        x = tf.cast(x, keras.config.floatx())  # As Keras does for an array.
    return original(x, *args, **kwargs)
