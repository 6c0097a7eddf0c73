"""Lets image layers take samples as people have them: ragged, or with flat masks.

A sample is a dictionary with `"images"`. Its other entries are its annotations.
"""

import functools
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Nest, Tensor
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes import internals
from keras_tfdata_patch._fixes.images import colors, layout
from keras_tfdata_patch._fixes.layers import box_entries, factors, precision
from keras_tfdata_patch._fixes.layers.methods import is_one_of
from keras_tfdata_patch._fixes.registry import note_mend
from keras_tfdata_patch._graph_helpers import checked, shape_of, sizes_are_equal
from keras_tfdata_patch._graph_helpers import ragged_images as ragged
from keras_tfdata_patch._graph_helpers.ragged_rows import is_ragged, unpadded
from keras_tfdata_patch._patching import Function, Patch, around

_BOXES, _MASKS = "bounding_boxes", "segmentation_masks"
_PICTURES = ("images", _MASKS)
_MIX_IMAGES = "CutMix MixUp Mosaic"
#: They measure their transforms in the pixels of the image.
_COUNT_PIXELS = """CenterCrop RandAugment RandomCrop RandomElasticTransform
    RandomPerspective RandomRotation RandomTranslation"""
_COUNT_FRACTIONS = "Mosaic RandomFlip RandomShear RandomZoom Resizing"


@around
def call(original: Function, layer: Layer, data: Nest, training: Any = True) -> Any:
    if not context.in_non_native_graph():
        return original(layer, data, training)
    caller = precision.with_exact_annotations(factors.with_documented_range(layer))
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
        note_mend(type(layer).__name__, fault)
        masks = tf.expand_dims(masks, axis)
    if masks.shape.rank == images.shape.rank:
        masks = _with_size_checked(images, masks, layer)
    outputs = on_dense(sample | {_MASKS: masks})
    return outputs | {_MASKS: tf.squeeze(outputs[_MASKS], axis)} if is_flat else outputs


def _with_size_checked(images: Tensor, masks: Tensor, layer: Layer) -> Tensor:
    size, own = (layout.size_of(x, layer.data_format) for x in (images, masks))
    if is_one_of(layer, _COUNT_PIXELS):
        fits = sizes_are_equal(own, size)
    elif is_one_of(layer, _COUNT_FRACTIONS):
        # Any size will do, but for a stack of instances: `(count, height, width)`.
        is_stack = sizes_are_equal(shape_of(masks)[-2:], size)
        fits = sizes_are_equal(own, size) | (is_stack ^ True)
    else:
        return masks
    message = (
        f"Layer '{layer.name}' needs masks and images of one height and width. Put "
        "`Resizing` before it. The masks of several instances must be channels: "
        "`keras.ops.moveaxis(masks, -3, -1)`."
    )
    return checked(masks, fits, message, like=images)


def _call_on_sample(on_dense: Function, layer: Layer, sample: dict[str, Nest]) -> Any:
    boxes: Any = sample.get(_BOXES)
    if not box_entries.are_boxes(boxes):
        return _call_on_pictures(on_dense, layer, sample)
    boxes = box_entries.dense(boxes)
    if sample["images"].shape.rank != 3:
        return _call_on_pictures(on_dense, layer, sample | {_BOXES: boxes})
    # Keras gives the boxes and labels of a single image a batch axis, but no others.
    others = box_entries.of(boxes).keys() - {"boxes", "labels"}
    boxes |= {key: boxes[key][None] for key in others}
    outputs = _call_on_pictures(on_dense, layer, sample | {_BOXES: boxes})
    moved = outputs[_BOXES]
    moved |= {key: moved[key][0] for key in others & moved.keys()}
    return outputs


def _call_on_pictures(on_dense: Function, layer: Layer, sample: dict[str, Nest]) -> Any:
    pictures = {key: sample[key] for key in _PICTURES if key in sample}
    if not any(map(is_ragged, pictures.values())):
        return on_dense(sample)
    if sample["images"].shape.rank != 4:
        return on_dense(sample | tf.nest.map_structure(ragged.dense, pictures))
    if is_one_of(layer, _MIX_IMAGES):
        return _call_on_equal_sizes(on_dense, layer, sample)
    batch = pictures | {key: sample[key] for key in sample.keys() & {"labels"}}
    if _BOXES not in sample:
        return sample | ragged.map_images(on_dense, batch)
    boxes = sample[_BOXES]
    batch[_BOXES] = box_entries.of(boxes) if box_entries.are_boxes(boxes) else boxes
    outputs = ragged.map_images(on_dense, batch)
    return sample | outputs | {_BOXES: boxes | outputs[_BOXES]}


def _call_on_equal_sizes(
    on_dense: Function, layer: Layer, sample: dict[str, Nest]
) -> Any:
    message = (
        f"Layer '{layer.name}' mixes the images of a batch, so they must have one "
        "size. Put `Resizing`, `RandomCrop` or `CenterCrop` before it."
    )
    pictures = {x: sample[x] for x in _PICTURES if is_ragged(sample.get(x))}
    outputs = on_dense(
        sample | {key: unpadded(x, message) for key, x in pictures.items()}
    )
    for key, x in pictures.items():
        outputs[key] = tf.RaggedTensor.from_tensor(
            outputs[key], ragged_rank=x.ragged_rank, row_splits_dtype=x.row_splits.dtype
        )
    return outputs


PATCHES = (
    Patch(
        f"{internals.IMAGE_LAYERS}.base_image_preprocessing_layer"
        ":BaseImagePreprocessingLayer",
        "call",
        call,
        reason="It refuses ragged images, misreads masks with no channel axis and "
        "a single `factor`, and computes annotations in half precision.",
        while_tracing=True,
    ),
)
