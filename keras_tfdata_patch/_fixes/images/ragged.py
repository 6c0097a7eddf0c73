"""Runs a function for dense images on each image of a ragged batch."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._core.aliases import DType, Nest, Tensor, TensorLike
from keras_tfdata_patch._fixes.common import arguments_of, as_tensor
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._patching import Function

#: Arguments of image ops that have a row for each image if they have this rank.
_BATCHED_RANKS = {"transform": 2, "start_points": 3, "end_points": 3, "image2": 4}


def is_ragged(value: TensorLike) -> bool:
    return isinstance(value, tf.RaggedTensor)


def dense(value: TensorLike) -> TensorLike:
    return value.to_tensor() if is_ragged(value) else value


def unpadded(batch: TensorLike, message: str) -> Tensor:
    """`batch` as a dense tensor, or an error if that would need padding."""
    padded = batch.to_tensor()
    fits = tf.debugging.assert_equal(tf.size(batch), tf.size(padded), message)
    with tf.control_dependencies([fits]):
        return tf.identity(padded)


def map_images(
    fn: Callable[[dict[str, Nest]], dict[str, Nest]], batch: dict[str, Nest]
) -> dict[str, Nest]:
    """Calls `fn` on dense batches of one, and joins what it returns.

    An entry that was ragged stays so, unless `fn` gave it a fixed size.
    """
    count = next(filter(is_ragged, tf.nest.flatten(batch))).nrows(tf.int32)
    traced = []

    def run(index: Tensor) -> Tensor:
        traced.append(fn(tf.nest.map_structure(lambda x: _row(x, index), batch)))
        # As variants, the outputs need no signature, which would cost a second trace.
        return tf.stack(
            [
                [_packed(output), _packed(tf.shape(output)[1:])]
                for output in tf.nest.flatten(traced[-1])
            ]
        )

    packed = tf.map_fn(run, tf.range(count), fn_output_signature=tf.variant)
    inputs = [
        batch.get(key)
        for key in sorted(traced[-1])
        for _ in tf.nest.flatten(traced[-1][key])
    ]
    outputs = [
        _joined(packed[:, i], output, inputs[i])
        for i, output in enumerate(tf.nest.flatten(traced[-1]))
    ]
    return dict(tf.nest.pack_sequence_as(traced[-1], outputs))


def _row(batch: TensorLike, index: Tensor) -> Tensor:
    return tf.ensure_shape(dense(batch[index]), batch.shape[1:])[None]


def _packed(x: Tensor) -> Tensor:
    return tf.raw_ops.RaggedTensorToVariant(
        rt_nested_splits=[], rt_dense_values=tf.reshape(x, [-1]), batched_input=False
    )


def _unpacked(rows: Tensor, dtype: DType) -> Tensor:
    return tf.raw_ops.RaggedTensorFromVariant(
        encoded_ragged=rows, input_ragged_rank=0, output_ragged_rank=1, Tvalues=dtype
    ).output_dense_values


def _joined(packed: Tensor, row: Tensor, before: Nest) -> TensorLike:
    """The batch of rows like `row`, from each one's values and shape."""
    static = row.shape.as_list()[1:]
    count = tf.shape(packed)[0]
    values = _unpacked(packed[:, 0], row.dtype)
    shapes = tf.reshape(_unpacked(packed[:, 1], tf.int32), [count, len(static)])
    largest = [size or tf.reduce_max(shapes[:, i]) for i, size in enumerate(static)]
    # A resized image has lost two unknown sizes, and may have unknown channels.
    if not is_ragged(before) or static.count(None) <= max(
        before.shape.as_list()[1:].count(None) - 2, 0
    ):
        return tf.reshape(values, [count, *largest])
    values = tf.reshape(values, [-1, *largest[before.ragged_rank :]])
    shapes = tf.cast(shapes, before.row_splits.dtype)
    for axis in reversed(range(before.ragged_rank)):
        if static[axis]:
            length = tf.constant(static[axis], shapes.dtype)
            values = tf.RaggedTensor.from_uniform_row_length(values, length)
        else:
            lengths = tf.repeat(shapes[:, axis], tf.reduce_prod(shapes[:, :axis], 1))
            values = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
    return values


@fixes(
    "image",
    "affine_transform",
    "elastic_transform",
    "gaussian_blur",
    "hsv_to_rgb",
    "perspective_transform",
    "resize",
    "rgb_to_grayscale",
    "rgb_to_hsv",
    "sobel_edges",
)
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
