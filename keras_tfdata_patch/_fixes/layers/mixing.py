"""Layers that mix several images into one, and so must mix their annotations."""

from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Nest, Tensor, TensorLike
from keras_tfdata_patch._fixes.images import layout
from keras_tfdata_patch._fixes.layers import box_entries, boxes
from keras_tfdata_patch._fixes.layers.methods import method_patch
from keras_tfdata_patch._graph_helpers import after_check, as_tensor, shape_of
from keras_tfdata_patch._patching import Function


def _without_class_ids(layer: Layer, x: Tensor, key: str, axis: int) -> Tensor:
    """Returns `x` as floats. Integers must be one-hot or multi-hot along `axis`."""
    if x.dtype.is_floating:
        return x
    if x.dtype.is_bool:
        return tf.cast(x, tf.float32)
    message = (
        f"Layer '{layer.name}' averages the {key} of two images, and an average of "
        "class ids is no class. Encode them with `keras.ops.one_hot`, or cast them "
        "to floats if they are quantities or binary."
    )
    if not x.dtype.is_integer or x.shape.rank < 2 or x.shape[axis] == 1:
        raise ValueError(f"{message} Received {x.dtype.name} of shape {x.shape}.")
    floats = tf.cast(x, tf.float32)
    is_hot = tf.reduce_all(tf.equal(floats, 0) | tf.equal(floats, 1))
    return after_check(tf.Assert(is_hot & (tf.shape(x)[axis] > 1), [message]), floats)


def _average(x: Tensor, transformation: Any) -> Tensor:
    weight = tf.cast(as_tensor(transformation["mix_weight"]), x.dtype)
    weight = tf.reshape(weight, [-1, *[1] * (x.shape.rank - 1)])
    other = tf.gather(x, as_tensor(transformation["permutation_order"]))
    return tf.ensure_shape(weight * x + (1 - weight) * other, x.shape)


def mix_labels(
    _: Function,
    layer: Layer,
    labels: TensorLike,
    transformation: Any,
    training: Any = True,
) -> Any:
    if not training or transformation is None:
        return labels
    labels = _without_class_ids(layer, as_tensor(labels), "labels", -1)
    return _average(labels, transformation)


def mix_masks(
    _: Function,
    layer: Layer,
    segmentation_masks: TensorLike,
    transformation: Any,
    training: Any = True,
) -> Any:
    if not training:
        return segmentation_masks
    masks, axis = as_tensor(segmentation_masks), layout.channel_axis(layer.data_format)
    masks = _without_class_ids(layer, masks, "segmentation_masks", axis)
    return _average(masks, transformation)


def paste_masks(
    _: Function,
    layer: Layer,
    segmentation_masks: TensorLike,
    transformation: Any,
    training: Any = True,
) -> Any:
    if not training or transformation is None:
        return segmentation_masks
    masks, axis = as_tensor(segmentation_masks), layout.channel_axis(layer.data_format)
    patch = tf.gather(as_tensor(transformation["batch_masks"]), [0], axis=axis)
    other = tf.gather(masks, as_tensor(transformation["permutation_order"]))
    return tf.ensure_shape(tf.where(patch, other, masks), masks.shape)


def _rows(layer: Layer, bounding_boxes: Nest, order: Tensor) -> Nest:
    """The boxes of each image in `order`, with all entries that are one per box."""
    entries, order = box_entries.of(bounding_boxes, layer), tf.reshape(order, [-1])
    return {key: tf.gather(x, order) for key, x in entries.items()}


def _joined(rows: Nest, order: Tensor) -> Nest:
    """Joins the rows that `_rows` took for each row of `order`."""
    count, parts = shape_of(order)
    shapes = {key: shape_of(x) for key, x in rows.items()}
    return {
        key: tf.reshape(rows[key], [count, parts * length, *rest])
        for key, (_, length, *rest) in shapes.items()
    }


def mix_boxes(
    _: Function,
    layer: Layer,
    bounding_boxes: Nest,
    transformation: Any,
    training: Any = True,
) -> Any:
    if not training:
        return bounding_boxes
    others = tf.cast(as_tensor(transformation["permutation_order"]), tf.int32)
    order = tf.stack([tf.range(shape_of(others)[0]), others], axis=1)
    return bounding_boxes | _joined(_rows(layer, bounding_boxes, order), order)


def tile_boxes(
    _: Function,
    layer: Layer,
    bounding_boxes: Nest,
    transformation: Any,
    training: Any = True,
) -> Any:
    if not training:
        return bounding_boxes
    height, width = layout.size_in(transformation["input_shape"], layer.data_format)
    size = tf.cast(tf.stack([width, height]), tf.float32)
    # The four images meet at the centre, each with one of its corners.
    centre = tf.round(as_tensor(transformation["mosaic_centers"]) * size)
    starts = size * tf.constant([[1.0, 1], [0, 1], [1, 0], [0, 0]]) - centre[:, None]
    transform = boxes.along_axes((1, 1), tf.unstack(starts, 2, axis=-1)[::-1])
    order = as_tensor(transformation["permutation_order"])
    tiles = boxes.move(
        layer, _rows(layer, bounding_boxes, order), [transform], (height, width)
    )
    return bounding_boxes | _joined(tiles, order)


def refuse(
    _: Function,
    layer: Layer,
    annotation: Nest,
    /,
    transformation: Any,
    training: Any = True,
) -> Any:
    if not training:
        return annotation
    key = "bounding_boxes" if isinstance(annotation, dict) else "segmentation_masks"
    raise NotImplementedError(
        f"Layer '{layer.name}' cannot move '{key}' with the pixels: "
        f"`{layer.__class__.__name__}` has no one transform that keeps an object in "
        "shape. Leave this layer out, or use `RandAugment`, `RandomPerspective`, "
        "`Mosaic` or `MixUp`."
    )


PATCHES = (
    method_patch(
        "CutMix MixUp",
        "transform_labels",
        mix_labels,
        "It turns labels of shape `(B,)` into `(B, B)`, and averages class ids.",
    ),
    method_patch(
        "MixUp",
        "transform_segmentation_masks",
        mix_masks,
        "It mixes masks with single pixels of the first mask.",
    ),
    method_patch(
        "CutMix",
        "transform_segmentation_masks",
        paste_masks,
        "It gives masks as many channels as their images have.",
    ),
    method_patch(
        "MixUp",
        "transform_bounding_boxes",
        mix_boxes,
        "It joins boxes along one axis, and their labels along another.",
    ),
    method_patch(
        "Mosaic",
        "transform_bounding_boxes",
        tile_boxes,
        "It moves padding, and drops other entries than boxes and labels.",
        needed=hasattr(keras.layers, "Mosaic"),
    ),
    method_patch(
        "AugMix CutMix RandomElasticTransform",
        "transform_bounding_boxes",
        refuse,
        "`AugMix` leaves boxes where they were, and the others raise with no message.",
        like_eager=True,
    ),
    method_patch(
        "AugMix",
        "transform_segmentation_masks",
        refuse,
        "It averages several warps of a mask, which makes up class ids.",
        like_eager=True,
    ),
)
