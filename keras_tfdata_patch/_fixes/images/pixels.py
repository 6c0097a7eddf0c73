"""Dtypes of pixels that Keras's image ops refuse, or compute in and so damage."""

from typing import Any

import tensorflow as tf

from keras_tfdata_patch._core.aliases import DType, Tensor, TensorLike
from keras_tfdata_patch._fixes.common import arguments_of, as_tensor
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._patching import Function

_FULL = (tf.float32, tf.float64)
#: What TensorFlow's kernels for warping and resizing take.
_SAMPLED = (tf.uint8, tf.int32, tf.int64, tf.float16, tf.bfloat16, *_FULL)


def _as_pixels(values: Tensor, dtype: DType) -> Tensor:
    if dtype.is_integer and values.dtype.is_floating:
        return tf.saturate_cast(tf.round(values), dtype)
    return tf.cast(values, dtype)


@fixes("image", "resize")
def _pad_with_pixels(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Older releases pad with floats, which cannot be joined to other pixels."""
    given = arguments_of(original, *args, **kwargs)
    if given["pad_to_aspect_ratio"]:
        given["fill_value"] = tf.cast(given["fill_value"], given["images"].dtype)
    return original(**given)


@fixes("image", "affine_transform", "perspective_transform", "resize")
def _sample_any_dtype(original: Function, *args: Any, **kwargs: Any) -> Any:
    """There are no kernels for 16-bit images or for boolean masks."""
    given = arguments_of(original, *args, **kwargs)
    images = given["images"] = as_tensor(given["images"])
    if tf.is_tensor(given["fill_value"]):
        given["fill_value"] = tf.cast(given["fill_value"], tf.float32)
    blends = given["interpolation"] != "nearest"
    # A blended `resize` gives floats, which its callers round.
    if images.dtype in _SAMPLED or (blends and "size" in given):
        return original(**given)
    wide = tf.cast(images, tf.float32 if blends else tf.int64)
    return _as_pixels(original(**given | {"images": wide}), images.dtype)


@fixes("image", "gaussian_blur")
def _blur(original: Function, images: TensorLike, *args: Any, **kwargs: Any) -> Any:
    """Keras makes the kernel in the dtype of the pixels, and forgets the channels."""
    images = as_tensor(images)
    if images.dtype in _FULL:
        blurred = original(images, *args, **kwargs)
    else:
        blurred = original(tf.cast(images, tf.float32), *args, **kwargs)
        blurred = _as_pixels(blurred, images.dtype)
    blurred.set_shape(images.shape)
    return blurred


@fixes("image", "scale_and_translate")
def _scale(original: Function, images: TensorLike, *args: Any, **kwargs: Any) -> Any:
    """Keras fails in a clip to the pixels' range, which would grey the outside."""
    images = as_tensor(images)
    if not images.dtype.is_integer:
        return original(images, *args, **kwargs)
    scaled = original(tf.cast(images, tf.float32), *args, **kwargs)
    return _as_pixels(scaled, images.dtype)


@fixes("image", "sobel_edges")
def _edges(original: Function, images: TensorLike, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow refuses integers. Their edges are floats, since they have a sign."""
    images = as_tensor(images)
    if not images.dtype.is_floating:
        images = tf.cast(images, tf.float32)
    return original(images, *args, **kwargs)
