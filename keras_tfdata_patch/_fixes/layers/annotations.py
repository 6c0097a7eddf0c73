"""Moves boxes and keypoints by what a layer has done to the pixels."""

from typing import Any

import keras

from keras_tfdata_patch._aliases import Layer, Nest, Tensor
from keras_tfdata_patch._fixes.images import layout
from keras_tfdata_patch._fixes.layers import boxes, crops, geometry
from keras_tfdata_patch._fixes.layers.methods import is_one_of, transforms

_WARPS = f"{geometry.WARPS} RandAugment"
_WINDOWS = "CenterCrop RandomCrop Resizing"
#: They have no one transform for each image.
_SCATTER = "AugMix CutMix MixUp Mosaic RandomElasticTransform"


def _window_transform(
    layer: Layer, size: Any, transformation: Any, training: Any
) -> Any:
    start, window = crops.window_of(layer, size, transformation, training)
    return boxes.of_window(start, window, (layer.height, layer.width))


@transforms(_WARPS, "bounding_boxes")
def _warp_boxes(layer: Layer, bounding_boxes: Nest, transformation: Any) -> Nest:
    """Keras moves boxes by other sums than pixels, which miss for some formats, steps
    and slanted edges. It also moves padding, and leaves keypoints behind.
    """
    steps, size = geometry.transforms_of(layer, transformation)
    return boxes.move(layer, bounding_boxes, steps, size) if size else bounding_boxes


@transforms(_WINDOWS, "bounding_boxes", at_inference=True)
def _crop_boxes(layer: Layer, bounding_boxes: Nest, drawn: Any, training: Any) -> Nest:
    """Keras moves boxes by other sums than pixels, which miss for some formats and
    sizes. It also moves padding, and leaves keypoints behind.
    """
    size = drawn
    if isinstance(layer, keras.layers.RandomCrop):
        size = getattr(layer, "image_size", None) or drawn.input_size
    elif isinstance(layer, keras.layers.CenterCrop):
        size = layout.size_in(drawn["input_shape"], layer.data_format)
    step = _window_transform(layer, size, drawn, training)
    return boxes.move(layer, bounding_boxes, [step], size, (layer.height, layer.width))


def moves_pixels(layer: Layer, training: Any) -> bool:
    return is_one_of(layer, f"{_WINDOWS} {_WARPS} {_SCATTER}" if training else _WINDOWS)


def move_keypoints(
    layer: Layer, keypoints: Tensor, images: Tensor, transformation: Any, training: Any
) -> Tensor:
    """Moves the `"keypoints"` of a sample whose `images` have had `transformation`."""
    steps = []
    if is_one_of(layer, _WINDOWS):
        size = layout.size_of(images, layer.data_format)
        steps = [_window_transform(layer, size, transformation, training)]
    elif training and is_one_of(layer, _WARPS):
        steps, _ = geometry.transforms_of(layer, transformation)
    elif training and is_one_of(layer, _SCATTER):
        raise NotImplementedError(
            f"Layer '{layer.name}' cannot move 'keypoints' with the pixels. Leave it "
            "out, or use `RandAugment` or `RandomPerspective`. `MixUp` and `Mosaic` "
            "take keypoints that are inside 'bounding_boxes', with a row for each box."
        )
    return boxes.move_points(keypoints, steps) if steps else keypoints
