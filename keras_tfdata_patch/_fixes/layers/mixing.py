"""Layers that mix several images into one, and so must mix their annotations."""

from typing import Any, NoReturn

import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Nest, Tensor, TensorLike
from keras_tfdata_patch._fixes.images import layout
from keras_tfdata_patch._fixes.layers import box_entries, boxes
from keras_tfdata_patch._fixes.layers.methods import transforms
from keras_tfdata_patch._graph_helpers import after_check, as_tensor, shape_of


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


@transforms("CutMix MixUp", "labels")
def _mix_labels(layer: Layer, labels: TensorLike, transformation: Any) -> Tensor:
    """Keras turns labels of shape `(B,)` into `(B, B)`, and averages class ids."""
    labels = _without_class_ids(layer, as_tensor(labels), "labels", -1)
    return _average(labels, transformation)


@transforms("MixUp", "segmentation_masks")
def _mix_masks(layer: Layer, masks: TensorLike, transformation: Any) -> Tensor:
    """Keras mixes masks with single pixels of the first mask."""
    masks, axis = as_tensor(masks), layout.channel_axis(layer.data_format)
    masks = _without_class_ids(layer, masks, "segmentation_masks", axis)
    return _average(masks, transformation)


@transforms("CutMix", "segmentation_masks")
def _paste_masks(layer: Layer, masks: TensorLike, transformation: Any) -> Tensor:
    """Keras gives masks as many channels as their images have."""
    masks, axis = as_tensor(masks), layout.channel_axis(layer.data_format)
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


@transforms("MixUp", "bounding_boxes")
def _mix_boxes(layer: Layer, bounding_boxes: Nest, transformation: Any) -> Nest:
    """Keras joins boxes along one axis, and their labels along another."""
    others = tf.cast(as_tensor(transformation["permutation_order"]), tf.int32)
    order = tf.stack([tf.range(shape_of(others)[0]), others], axis=1)
    return bounding_boxes | _joined(_rows(layer, bounding_boxes, order), order)


@transforms("Mosaic", "bounding_boxes")
def _tile_boxes(layer: Layer, bounding_boxes: Nest, transformation: Any) -> Nest:
    """Keras moves padding, and drops other entries than boxes and labels."""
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


@transforms("AugMix CutMix RandomElasticTransform", "bounding_boxes", like_eager=True)
@transforms("AugMix", "segmentation_masks", like_eager=True)
def _refuse(layer: Layer, annotation: Nest, transformation: Any) -> NoReturn:
    """`AugMix` leaves boxes where they were, and makes up class ids by averaging warps
    of a mask. The others raise with no message.
    """
    key = "bounding_boxes" if isinstance(annotation, dict) else "segmentation_masks"
    raise NotImplementedError(
        f"Layer '{layer.name}' cannot move '{key}' with the pixels: "
        f"`{layer.__class__.__name__}` has no one transform that keeps an object in "
        "shape. Leave this layer out, or use `RandAugment`, `RandomPerspective`, "
        "`Mosaic` or `MixUp`."
    )
