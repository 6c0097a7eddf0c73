"""Moves boxes and keypoints by what a layer has done to the pixels."""

from typing import Any

import keras

from keras_tfdata_patch._aliases import Layer, Nest, Tensor
from keras_tfdata_patch._fixes.images import layout
from keras_tfdata_patch._fixes.layers import boxes, crops, geometry
from keras_tfdata_patch._fixes.layers.methods import is_one_of, method_patch
from keras_tfdata_patch._patching import Function

_WARPS = f"{geometry.WARPS} RandAugment"
_WINDOWS = "CenterCrop RandomCrop Resizing"
#: They have no one transform for each image.
_SCATTER = "AugMix CutMix MixUp Mosaic RandomElasticTransform"


def _window_transform(
    layer: Layer, size: Any, transformation: Any, training: Any
) -> Any:
    start, window = crops.window_of(layer, size, transformation, training)
    return boxes.of_window(start, window, (layer.height, layer.width))


def _move_boxes(
    _: Function,
    layer: Layer,
    bounding_boxes: Nest,
    transformation: Any,
    training: Any = True,
) -> Any:
    if is_one_of(layer, _WARPS):
        if not training:
            return bounding_boxes
        transforms, size = geometry.transforms_of(layer, transformation)
        return (
            boxes.move(layer, bounding_boxes, transforms, size)
            if size
            else bounding_boxes
        )
    if isinstance(layer, keras.layers.RandomCrop):
        size = getattr(layer, "image_size", None) or transformation.input_size
    elif isinstance(layer, keras.layers.CenterCrop):
        size = layout.size_in(transformation["input_shape"], layer.data_format)
    else:
        size = transformation
    transform = _window_transform(layer, size, transformation, training)
    target = layer.height, layer.width
    return boxes.move(layer, bounding_boxes, [transform], size, target)


def moves_pixels(layer: Layer, training: Any) -> bool:
    return is_one_of(layer, f"{_WINDOWS} {_WARPS} {_SCATTER}" if training else _WINDOWS)


def move_keypoints(
    layer: Layer, keypoints: Tensor, images: Tensor, transformation: Any, training: Any
) -> Tensor:
    """Moves the `"keypoints"` of a sample whose `images` have had `transformation`."""
    transforms = []
    if is_one_of(layer, _WINDOWS):
        size = layout.size_of(images, layer.data_format)
        transforms = [_window_transform(layer, size, transformation, training)]
    elif training and is_one_of(layer, _WARPS):
        transforms, _ = geometry.transforms_of(layer, transformation)
    elif training and is_one_of(layer, _SCATTER):
        raise NotImplementedError(
            f"Layer '{layer.name}' cannot move 'keypoints' with the pixels. Leave it "
            "out, or use `RandAugment` or `RandomPerspective`. `MixUp` and `Mosaic` "
            "take keypoints that are inside 'bounding_boxes', with a row for each box."
        )
    return boxes.move_points(keypoints, transforms) if transforms else keypoints


PATCHES = (
    method_patch(
        f"{_WARPS} {_WINDOWS}",
        "transform_bounding_boxes",
        _move_boxes,
        "It moves boxes by other sums than pixels, which miss for some formats, sizes, "
        "steps and slanted edges. It also moves padding, and leaves keypoints behind.",
    ),
)
