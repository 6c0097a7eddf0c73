"""The entries of `"bounding_boxes"` that have a row for each box, and their padding."""

import re
from itertools import filterfalse
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Nest, Tensor, TensorLike
from keras_tfdata_patch._graph_helpers.ragged_rows import is_ragged

#: The names that COCO, Pascal VOC, TensorFlow Datasets and KerasHub give such entries.
_PER_BOX = re.compile(
    "box_.+|(boxe|classe)s|keypoints|(area|confidence|label|score|(track_)?id)s?"
    "|(is_?)?(crowd|difficult|occluded|truncated)"
)


def are_boxes(value: Nest) -> bool:
    """Whether `value` has the form of `"bounding_boxes"`. If not, Keras raises."""
    boxes: Any = value.get("boxes") if isinstance(value, dict) else None
    return bool(tf.is_tensor(boxes) and boxes.shape.rank in (2, 3))


def with_axes(bounding_boxes: dict[str, Nest], least: int) -> dict[str, Tensor]:
    """Returns the entries that are tensors with at least `least` axes."""
    pairs = bounding_boxes.items()
    return {k: x for k, x in pairs if tf.is_tensor(x) and (x.shape.rank or 0) >= least}


def of(bounding_boxes: dict[str, Nest], layer: Layer) -> dict[str, Tensor]:
    """Returns the entries of a batch that have a row for each box, by their names."""
    entries = with_axes(bounding_boxes, 2)
    for key in filterfalse(_PER_BOX.fullmatch, entries):
        raise ValueError(
            f"Layer '{layer.name}' adds or drops boxes, and cannot tell whether "
            f"'{key}' has a row for each box. If it has, name it 'box_{key}'. If not, "
            "move it out of 'bounding_boxes'."
        )
    return entries


def signed(labels: TensorLike) -> TensorLike:
    """Returns `labels` in a dtype that holds -1."""
    lacks_sign = labels.dtype.is_unsigned or labels.dtype.is_bool
    return tf.cast(labels, tf.int64) if lacks_sign else labels


def _with_filler(key: str, x: TensorLike, for_boxes: int, for_labels: int) -> Any:
    if key not in ("boxes", "labels") or x.dtype == tf.string:
        return x, tf.zeros([], x.dtype)
    x, number = (x, for_boxes) if key == "boxes" else (signed(x), for_labels)
    return x, tf.cast(number, x.dtype)


def dense(bounding_boxes: dict[str, Nest]) -> dict[str, Nest]:
    """Pads ragged entries as Keras does: with zeros, and with the label -1.

    Keras's own gives unsigned labels a class, and in older releases four labels
    to each image.
    """
    entries = dict(bounding_boxes)
    for key, x in bounding_boxes.items():
        if is_ragged(x):
            x, filler = _with_filler(key, x, 0, -1)
            columns = 4 if key == "boxes" and x.shape[-1] is None else x.shape[-1]
            entries[key] = x.to_tensor(filler, shape=[*x.shape[:-1], columns])
    # Keras checks the number of columns with a Python `if`.
    shape = entries["boxes"].shape
    if shape[-1] is None:
        entries["boxes"] = tf.ensure_shape(entries["boxes"], [*shape[:-1], 4])
    return entries


def padded(batch: dict[str, Tensor], count: int, fill_value: int) -> dict[str, Tensor]:
    """Gives each image `count` rows in each entry."""
    entries = {}
    for key, x in batch.items():
        x, filler = _with_filler(key, x, fill_value, fill_value)
        widths = [[0, 0]] * x.shape.rank
        widths[1] = [0, count - tf.shape(x)[1]]
        shape = [x.shape[0], count, *x.shape[2:]]
        entries[key] = tf.ensure_shape(tf.pad(x, widths, constant_values=filler), shape)
    return entries
