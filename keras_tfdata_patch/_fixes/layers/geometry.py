"""Layers that flip or warp an image, and must do the same to its annotations."""

from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch import _older_keras
from keras_tfdata_patch._aliases import Layer, Nest, Tensor, TensorLike
from keras_tfdata_patch._compat.keras_internals import tensorflow_op
from keras_tfdata_patch._fixes.images import layout
from keras_tfdata_patch._fixes.layers import boxes
from keras_tfdata_patch._fixes.layers.methods import (
    DRAW,
    StandIn,
    fixes_method,
    images_of,
    is_one_of,
    transforms,
)
from keras_tfdata_patch._graph_helpers import as_tensor, int32_vector, shape_of
from keras_tfdata_patch._patching import Function

_BOTH_AXES = "horizontal_and_vertical"


@fixes_method("RandomFlip", DRAW, in_data_layers=True)
def _draw_each_axis(
    original: Function, layer: Layer, data: Nest, training: Any = True, seed: Any = None
) -> Any:
    """Keras takes one draw for both axes, and so has two of the four outcomes."""
    transformation = original(layer, data, training, seed)
    # A subclass decides by the one entry that Keras has, so it gets no second draw.
    author = next(c for c in layer.__class__.__mro__ if original.__name__ in vars(c))
    if training and layer.mode == _BOTH_AXES and author is keras.layers.RandomFlip:
        transformation["vertical"] = original(layer, data, training, seed)["flips"]
    return transformation


def _flips(layer: Layer, transformation: Any) -> dict[str, TensorLike]:
    """For each direction of the layer's mode, which images are flipped."""
    return {
        mode: transformation.get(mode, transformation["flips"])
        for mode in ("horizontal", "vertical")
        if layer.mode in (mode, _BOTH_AXES)
    }


@fixes_method("RandomFlip", "_flip_inputs", like_eager=True, in_data_layers=True)
def _flip_each_axis(
    original: Function, layer: Layer, inputs: TensorLike, transformation: Any
) -> Any:
    """Keras flips both axes by one draw."""
    for mode, flips in _flips(layer, transformation).items():
        inputs = original(StandIn(layer, mode=mode), inputs, {"flips": flips})
    return inputs


def _flip(layer: Layer, transformation: Any, size: list[Any]) -> Tensor:
    flips = _flips(layer, transformation)
    chosen = [as_tensor(flips.get(mode, False)) for mode in ("vertical", "horizontal")]
    return boxes.along_axes(
        [tf.where(flip, -1, 1) for flip in chosen],
        [tf.where(flip, side, 0) for flip, side in zip(chosen, size, strict=True)],
    )


def _perspective(layer: Layer, transformation: Any, size: list[Any]) -> Tensor:
    start, end = (
        tf.cast(as_tensor(transformation[f"{name}_points"]), tf.float32)
        for name in ("start", "end")
    )
    numbers = tensorflow_op("image", "compute_homography_matrix")(start, end)
    applies = as_tensor(transformation["apply_perspective"])[:, None]
    return boxes.of_warp(tf.where(applies, numbers, [1.0, 0, 0, 0, 1, 0, 0, 0]))


def _zoom(layer: Layer, transformation: Any, size: list[Any]) -> Tensor:
    zooms = [as_tensor(transformation[f"{x}_zoom"]) for x in ("width", "height")]
    zooms = tf.cast(tf.concat(zooms, axis=1), tf.float32)
    return boxes.of_warp(layer._get_zoom_matrix(zooms, *size))


#: For each layer, the transform of its pixels, from its draws and the image's size.
_TRANSFORMS: dict[str, Function] = {
    "RandomFlip": _flip,
    "RandomPerspective": _perspective,
    "RandomRotation": lambda layer, drawn, size: boxes.of_warp(
        drawn["rotation_matrix"]
    ),
    "RandomShear": lambda layer, drawn, size: boxes.of_warp(
        layer._get_shear_matrix(drawn["shear_factor"])
    ),
    "RandomTranslation": lambda layer, drawn, size: boxes.of_warp(
        layer._get_translation_matrix(drawn["translations"])
    ),
    "RandomZoom": _zoom,
}
WARPS = " ".join(_TRANSFORMS)


def _transform_of(layer: Layer, transformation: Any) -> tuple[Tensor, list[Any]]:
    """The transform of a warp's pixels, and the size of its images."""
    if "input_shape" in transformation:
        size = layout.size_in(transformation["input_shape"], layer.data_format)
    else:
        size = [transformation["image_height"], transformation["image_width"]]
    make = next(make for name, make in _TRANSFORMS.items() if is_one_of(layer, name))
    return make(layer, transformation, size), size


def steps_of(layer: Layer, transformation: Any) -> list[list[tuple[Any, Layer, Any]]]:
    """For each step of a layer, the warps that it may take.

    Each is whether the step takes it, its layer, and its transformation.
    """
    if not isinstance(layer, keras.layers.RandAugment):
        return [[(True, layer, transformation)]]
    drawn, chosen = _older_keras.chosen_by_rand_augment(transformation)
    chosen = chosen if isinstance(chosen, list) else tf.unstack(as_tensor(chosen))
    parts = [(getattr(layer, name), draws) for name, draws in drawn.items()]
    warps = [(i, *part) for i, part in enumerate(parts) if is_one_of(part[0], WARPS)]
    return [[(index == i, *part) for i, *part in warps] for index in chosen if warps]


def transforms_of(layer: Layer, transformation: Any) -> tuple[list[Tensor], list[Any]]:
    """Returns the transform of each step that a layer takes, and the images' size."""
    matrices, size = [], list[Any]()
    for warps in steps_of(layer, transformation):
        transform = tf.eye(3, dtype=tf.float64)
        for is_taken, part, drawn in warps:
            own, size = _transform_of(part, drawn)
            transform = tf.where(is_taken, own, transform)
        matrices.append(transform)
    return matrices, size


@fixes_method("RandomPerspective", DRAW, like_eager=True)
def _perspective_corners(
    original: Function, layer: Layer, data: Nest, training: Any = True, seed: Any = None
) -> Any:
    """Keras takes the corners from the static shape."""
    images = images_of(data)
    if not training or not layout.has_unknown_size(images, layer.data_format):
        return original(layer, data, training, seed)
    # An image of 2 by 2 pixels has the corners of the unit square.
    shape = shape_of(images)
    transformation = original(layer, tf.zeros([*shape[:-3], 2, 2, 2]), training, seed)
    last_pixel = int32_vector(layout.size_of(images, layer.data_format))[::-1] - 1
    for name in ("start_points", "end_points"):
        corners = as_tensor(transformation[name])
        transformation[name] = corners * tf.cast(last_pixel, corners.dtype)
    return transformation | {"input_shape": shape}


@fixes_method("RandomElasticTransform", DRAW, like_eager=True)
def _draw_one_field(original: Function, layer: Layer, *args: Any, **kwargs: Any) -> Any:
    """Keras passes a generator on, so masks would draw another distortion."""
    drawn = original(layer, *args, **kwargs)
    if drawn and isinstance(drawn["seed"], keras.random.SeedGenerator):
        drawn["seed"] = drawn["seed"].next()
    return drawn


def _distort(layer: Layer, x: Tensor, transformation: Any, interpolation: str) -> Any:
    # The strength grows with the longer side, and the blur with the shorter.
    factor = tf.cast(as_tensor(transformation["distortion_factor"]), tf.float32)
    alpha, sigma = layer.get_elastic_transform_params(1, 1, factor)
    size = tf.cast(int32_vector(layout.size_of(x, layer.data_format)), tf.float32)
    distorted = keras.ops.image.elastic_transform(
        x,
        alpha * tf.reduce_max(size),
        sigma * tf.reduce_min(size),
        interpolation,
        layer.fill_mode,
        layer.fill_value,
        transformation["seed"],
        layer.data_format,
    )
    applies = as_tensor(transformation["apply_transform"])
    return tf.where(applies[(..., *[None] * (x.shape.rank - 1))], distorted, x)


@transforms("RandomElasticTransform", "images", at_inference=True, like_eager=True)
def _distort_images(layer: Layer, images: TensorLike, drawn: Any, training: Any) -> Any:
    """Keras takes the strength of the distortion from the static shape."""
    images = tf.cast(as_tensor(images), layer.compute_dtype)
    if not training or drawn is None:
        return images
    distorted = _distort(layer, images, drawn, layer.interpolation)
    return tf.clip_by_value(distorted, *layer.value_range)


@transforms("RandomElasticTransform", "segmentation_masks")
def _distort_masks(layer: Layer, masks: TensorLike, transformation: Any) -> Any:
    """Keras distorts masks unlike their images, and clips them to `value_range`."""
    return _distort(layer, as_tensor(masks), transformation, "nearest")
