"""Lets image layers take samples as people have them: ragged, or with flat masks.

A sample is a dictionary with `"images"`. Its other entries are its annotations.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Nest, Tensor
from keras_tfdata_patch._compat.keras_internals import IMAGE_LAYER
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes import internals
from keras_tfdata_patch._fixes.images import colors, layout
from keras_tfdata_patch._fixes.layers import (
    annotations,
    box_entries,
    factors,
    precision,
)
from keras_tfdata_patch._fixes.layers.methods import StandIn, is_one_of
from keras_tfdata_patch._fixes.registry import note_mend, patches
from keras_tfdata_patch._graph_helpers import (
    as_tensor,
    between,
    checked,
    shape_of,
    sizes_are_equal,
)
from keras_tfdata_patch._graph_helpers import ragged_images as ragged
from keras_tfdata_patch._graph_helpers.ragged_rows import is_ragged, unpadded
from keras_tfdata_patch._patching import Function

_BOXES, _MASKS, _POINTS = "bounding_boxes", "segmentation_masks", "keypoints"
_PICTURES = ("images", _MASKS)
_MIX_IMAGES = "CutMix MixUp Mosaic"
#: They measure their transforms in the pixels of the image.
_COUNT_PIXELS = """CenterCrop RandAugment RandomCrop RandomElasticTransform
    RandomPerspective RandomRotation RandomTranslation"""
_COUNT_FRACTIONS = "Mosaic RandomFlip RandomShear RandomZoom Resizing"


def _is_mended() -> bool:
    return context.in_non_native_graph() or context.thread.in_data_layer


@patches(IMAGE_LAYER, "call", when=_is_mended, while_tracing=False)
def _call(original: Function, layer: Layer, data: Nest, training: Any = True) -> Any:
    """Keras refuses ragged images, misreads masks with no channel axis and a single
    `factor`, leaves keypoints behind, and computes annotations in half precision. In an
    eager call it computes in the dtype of integer images.
    """

    def on_images(layer: Layer, sample: Nest, training: Any) -> Nest:
        return {"images": original(layer, sample["images"], training)}

    if not isinstance(data, dict):  # Keras treats it as the images of a sample.
        return _call(on_images, layer, {"images": data}, training)["images"]
    caller = factors.with_documented_range(layer)
    if not context.routing():
        return _call_natively(original, caller, data, training)
    caller = precision.with_exact_annotations(caller)
    on_dense = functools.partial(_call_with_keypoints, original, caller, training)
    on_dense = functools.partial(_call_with_masks, on_dense, layer)
    with colors.hues_are_wrapped.set_to(type(layer).__module__.startswith("keras.")):
        return _call_on_sample(on_dense, layer, data)


def _call_natively(
    original: Function, layer: Layer, sample: Nest, training: Any
) -> Any:
    """Runs one of Keras's image layers on the native backend, inside a `DataLayer`.

    Our code for boxes and keypoints needs TensorFlow. So keypoints are refused, and
    a sample with boxes gets Keras's own flips and crops, which its boxes follow.
    """
    has_points = _POINTS in sample and not internals.in_symbolic_scope()
    if has_points and annotations.moves_pixels(layer, training):
        raise NotImplementedError(
            f"Layer '{layer.name}' moves '{_POINTS}' only in a pipeline. Call it in "
            "`Dataset.map` or in a `keras_tfdata_patch.Transform`."
        )
    if _BOXES in sample and is_one_of(layer, "CenterCrop RandomCrop RandomFlip"):
        layer = StandIn(layer, has_native_boxes=True)
    images = keras.ops.cast(sample["images"], layer.compute_dtype)
    on_dense = functools.partial(original, layer, training=training)
    return _call_with_masks(on_dense, layer, sample | {"images": images})


def _call_with_keypoints(
    original: Function, layer: Layer, training: Any, sample: dict[str, Nest]
) -> Any:
    images, drawn = sample["images"], []

    def draw(*args: Any, **kwargs: Any) -> Any:
        drawn.append(layer.get_random_transformation(*args, **kwargs))
        return drawn[-1]

    # The transformation of `RandomCrop` lacks the size, which its boxes need.
    if _BOXES in sample and isinstance(layer, keras.layers.RandomCrop):
        layer = StandIn(layer, image_size=layout.size_of(images, layer.data_format))
    has_boxes = box_entries.are_boxes(sample.get(_BOXES))
    if has_boxes and is_one_of(layer, "MaxNumBoundingBoxes"):
        box_entries.of(sample[_BOXES], layer)  # Before Keras's checks, which say less.
    if _POINTS not in sample:
        return original(layer, sample, training)
    outputs = original(StandIn(layer, get_random_transformation=draw), sample, training)
    points = annotations.move_keypoints(
        layer, sample[_POINTS], images, drawn[0], training
    )
    return outputs | {_POINTS: points}


def _call_with_masks(on_dense: Function, layer: Layer, sample: dict[str, Nest]) -> Any:
    images, masks = sample["images"], sample.get(_MASKS)
    rank = getattr(masks, "ndim", None)
    if rank is None or images.ndim not in (3, 4):
        return on_dense(sample)
    axis = layout.channel_axis(layer.data_format)
    if rank == images.ndim - 1:
        fault = "It takes a batch of masks that have no channel axis for one mask."
        note_mend(type(layer).__name__, fault)
        masks = keras.ops.expand_dims(masks, axis)
        outputs = _call_with_masks(on_dense, layer, sample | {_MASKS: masks})
        return outputs | {_MASKS: keras.ops.squeeze(outputs[_MASKS], axis)}
    if rank != images.ndim or not context.routing():
        return on_dense(sample)
    masks = _with_size_checked(images, as_tensor(masks), layer)
    if masks.shape[axis]:
        return on_dense(sample | {_MASKS: masks})
    # A photo may have no instances, and some kernels refuse to have no channels.
    count, widths = shape_of(masks)[axis], [[0, 0]] * rank
    widths[axis] = [0, tf.maximum(1 - count, 0)]
    outputs = on_dense(sample | {_MASKS: tf.pad(masks, widths)})
    return outputs | {_MASKS: between(outputs[_MASKS], 0, count, axis)}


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
    points: Any = sample.get(_POINTS)
    if is_ragged(points):
        outputs = _call_on_sample(
            on_dense, layer, sample | {_POINTS: points.to_tensor()}
        )
        moved = tf.RaggedTensor.from_tensor(
            outputs[_POINTS], points.nested_row_lengths()
        )
        return outputs | {_POINTS: points.with_flat_values(moved.flat_values)}
    boxes: Any = sample.get(_BOXES)
    if not box_entries.are_boxes(boxes):
        return _call_on_pictures(on_dense, layer, sample)
    boxes = box_entries.dense(boxes)
    if sample["images"].shape.rank != 3:
        return _call_on_pictures(on_dense, layer, sample | {_BOXES: boxes})
    # Keras gives the boxes and labels of a single image a batch axis, but no others.
    others = box_entries.with_axes(boxes, 1).keys() - {"boxes", "labels"}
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
    batch = pictures | {key: sample[key] for key in sample.keys() & {"labels", _POINTS}}
    if _BOXES not in sample:
        return sample | ragged.map_images(on_dense, batch)
    boxes = sample[_BOXES]
    batch[_BOXES] = (
        box_entries.with_axes(boxes, 2) if isinstance(boxes, dict) else boxes
    )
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
