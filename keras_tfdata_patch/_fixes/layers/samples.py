"""Lets image layers take samples as people have them: ragged, or with flat masks.

A sample is a dictionary with `"images"`. Its other entries are its annotations.
"""

import functools
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._compat import layer_internals
from keras_tfdata_patch._core import context, eager_faults
from keras_tfdata_patch._core.aliases import Layer, Nest, Tensor, TensorLike
from keras_tfdata_patch._fixes.images import colors, layout, ragged
from keras_tfdata_patch._fixes.layers import precision
from keras_tfdata_patch._fixes.layers.methods import is_one_of
from keras_tfdata_patch._patching import Function, Patch, around

_MASKS = "segmentation_masks"
_PICTURES = ("images", _MASKS)
_MIX_IMAGES = "CutMix MixUp Mosaic"
#: They measure their transforms in the pixels of the image.
_COUNT_PIXELS = """CenterCrop RandAugment RandomCrop RandomElasticTransform
    RandomPerspective RandomRotation RandomTranslation"""


@around
def call(original: Function, layer: Layer, data: Nest, training: Any = True) -> Any:
    if not context.in_non_native_graph():
        return original(layer, data, training)
    caller = precision.with_exact_annotations(layer)
    on_dense = functools.partial(original, caller, training=training)
    token = colors.hues_are_wrapped.set(type(layer).__module__.startswith("keras."))
    try:
        if isinstance(data, dict):
            with_masks = functools.partial(_call_with_masks, on_dense, layer)
            return _call_on_sample(with_masks, layer, data)
        sample = _call_on_sample(
            lambda one: {"images": on_dense(one["images"])}, layer, {"images": data}
        )
        return sample["images"]
    finally:
        colors.hues_are_wrapped.reset(token)


def _call_with_masks(on_dense: Function, layer: Layer, sample: dict[str, Nest]) -> Any:
    images, masks = sample["images"], sample.get(_MASKS)
    if not isinstance(masks, tf.Tensor) or images.shape.rank not in (3, 4):
        return on_dense(sample)
    axis = layout.channel_axis(layer.data_format)
    is_flat = masks.shape.rank == images.shape.rank - 1
    if is_flat:
        fault = "It takes a batch of masks that have no channel axis for one mask."
        eager_faults.note(type(layer).__name__, fault)
        masks = tf.expand_dims(masks, axis)
    if masks.shape.rank == images.shape.rank and is_one_of(layer, _COUNT_PIXELS):
        masks = _with_size_of(images, masks, layer)
    outputs = on_dense(sample | {_MASKS: masks})
    return outputs | {_MASKS: tf.squeeze(outputs[_MASKS], axis)} if is_flat else outputs


def _with_size_of(images: Tensor, masks: Tensor, layer: Layer) -> Tensor:
    message = (
        f"Layer '{layer.name}' moves masks by as many pixels as their images, so both "
        "must have one height and width. Put `Resizing` before it."
    )
    sizes = [layout.size_of(x, layer.data_format) for x in (images, masks)]
    if any(map(tf.is_tensor, tf.nest.flatten(sizes))):
        with tf.control_dependencies([tf.debugging.assert_equal(*sizes, message)]):
            return tf.identity(masks)
    if sizes[0] != sizes[1]:
        raise ValueError(f"{message} Received {images.shape} and {masks.shape}.")
    return masks


def _call_on_sample(on_dense: Function, layer: Layer, sample: dict[str, Nest]) -> Any:
    boxes = sample.get("bounding_boxes")
    if isinstance(boxes, dict) and layer_internals.SWAPS_PADDED_SHAPES:
        _pad(boxes)
    if isinstance(boxes, dict) and isinstance(boxes.get("boxes"), tf.Tensor):
        boxes["boxes"] = _with_four_columns(boxes["boxes"])
    pictures = {key: sample[key] for key in _PICTURES if key in sample}
    if not any(map(ragged.is_ragged, pictures.values())):
        return on_dense(sample)
    if sample["images"].shape.rank != 4:
        return on_dense(sample | tf.nest.map_structure(ragged.dense, pictures))
    if is_one_of(layer, _MIX_IMAGES):
        return _call_on_equal_sizes(on_dense, layer, sample)
    batch = pictures | {key: sample[key] for key in sample.keys() & {"labels"}}
    if boxes is not None:
        boxes = layer_internals.densify_boxes(boxes, is_batched=True)
        batch["bounding_boxes"] = {key: boxes[key] for key in ("boxes", "labels")}
    outputs = ragged.map_images(on_dense, batch)
    if boxes is not None:
        outputs["bounding_boxes"] = boxes | outputs["bounding_boxes"]
    return sample | outputs


def _call_on_equal_sizes(
    on_dense: Function, layer: Layer, sample: dict[str, Nest]
) -> Any:
    message = (
        f"Layer '{layer.name}' mixes the images of a batch, so they must have one "
        "size. Put `Resizing`, `RandomCrop` or `CenterCrop` before it."
    )
    pictures = {x: sample[x] for x in _PICTURES if ragged.is_ragged(sample.get(x))}
    outputs = on_dense(
        sample | {key: ragged.unpadded(x, message) for key, x in pictures.items()}
    )
    for key, x in pictures.items():
        outputs[key] = tf.RaggedTensor.from_tensor(
            outputs[key], ragged_rank=x.ragged_rank, row_splits_dtype=x.row_splits.dtype
        )
    return outputs


def _pad(boxes: dict[str, Nest]) -> None:
    corners: Any = boxes.get("boxes")
    labels: Any = boxes.get("labels")
    if ragged.is_ragged(corners) and ragged.is_ragged(labels):
        boxes["boxes"] = corners.to_tensor(shape=[*corners.shape[:-1], 4])
        boxes["labels"] = labels.to_tensor(-1)


def _with_four_columns(boxes: TensorLike) -> TensorLike:
    """Keras checks the number of columns with a Python `if`."""
    if boxes.shape.rank and boxes.shape[-1] is None:
        return tf.ensure_shape(boxes, [*boxes.shape[:-1], 4])
    return boxes


PATCHES = (
    Patch(
        f"{layer_internals.IMAGE_LAYERS}.base_image_preprocessing_layer"
        ":BaseImagePreprocessingLayer",
        "call",
        call,
        reason="It refuses ragged images, misreads masks with no channel axis, and "
        "computes annotations in half precision.",
        while_tracing=True,
    ),
)
