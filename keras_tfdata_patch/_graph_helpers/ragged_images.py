"""Runs a function for dense images on each image of a ragged batch."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Nest, Tensor, TensorLike
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._graph_helpers import arguments_of, as_tensor
from keras_tfdata_patch._graph_helpers.ragged_rows import Rows, is_ragged, map_rows
from keras_tfdata_patch._patching import Function

OPS = """affine_transform elastic_transform gaussian_blur hsv_to_rgb resize
    perspective_transform rgb_to_grayscale rgb_to_hsv sobel_edges""".split()
#: Arguments of image ops that have a row for each image if they have this rank.
_BATCHED_RANKS = {"transform": 2, "start_points": 3, "end_points": 3, "image2": 4}


def dense(value: TensorLike) -> TensorLike:
    return value.to_tensor() if is_ragged(value) else value


def map_images(
    fn: Callable[[dict[str, Nest]], dict[str, Nest]], batch: dict[str, Nest]
) -> dict[str, Nest]:
    """Calls `fn` on dense batches of one, and joins what it returns.

    An entry that was ragged stays so, unless `fn` gave it a fixed size.
    """
    return {
        key: tensors.map_leaves(functools.partial(_joined, batch.get(key)), outputs)
        for key, outputs in map_rows(fn, batch).items()
    }


def _joined(before: Nest, rows: Rows) -> TensorLike:
    if not is_ragged(before):
        return rows.joined(0)
    # A resized image has lost two unknown sizes, and may have unknown channels.
    left = max(before.shape.as_list()[1:].count(None) - 2, 0)
    return rows.joined(0 if rows.sizes.count(None) <= left else before.ragged_rank)


def image_by_image(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Keras's image ops take dense images only."""
    given = arguments_of(original, *args, **kwargs)
    first, images = next(iter(given.items()))
    if not is_ragged(images):
        return original(*args, **kwargs)
    if images.shape.rank != 4:
        return original(**{name: dense(value) for name, value in given.items()})
    batch = {first: images}
    for name in given.keys() & _BATCHED_RANKS.keys():
        given[name] = value = as_tensor(given[name])
        if value.shape.rank == _BATCHED_RANKS[name]:
            batch[name] = value if is_ragged(value) else _for_each(value, images)
    return map_images(lambda one: {first: original(**given | one)}, batch)[first]


def _for_each(rows: Tensor, images: TensorLike) -> Tensor:
    shape = tf.concat([[images.nrows(tf.int32)], tf.shape(rows)[1:]], 0)
    return tf.ensure_shape(tf.broadcast_to(rows, shape), [None, *rows.shape[1:]])
