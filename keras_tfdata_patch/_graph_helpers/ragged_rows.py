"""Runs a function for dense tensors on a ragged batch.

There are two ways, and both keep the rank, so that axes keep their numbers.
`map_rows` makes each row a batch of one. `map_values` joins all rows into one,
which is far faster, and right if no step of a sequence depends on another.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Nest, Tensor, TensorLike
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._graph_helpers import after_check

_UNEQUAL = "Ragged tensors that are combined must have rows of the same lengths."
_UNPAIRED = "A tensor beside a ragged batch must have one row, or as many as the batch."
_RESIZED = "An op changed the number of steps. Call it in `keras.ops.map(fn, batch)`."
_NESTED = (
    "Each row of this ragged batch is ragged too, and cannot be made a dense tensor. "
    "Join two axes with `merge_dims`, or pad with `to_tensor`."
)


def is_ragged(value: TensorLike) -> bool:
    return isinstance(value, tf.RaggedTensor)


def ragged_in(structure: Nest) -> list[Any]:
    return list(filter(is_ragged, tensors.leaves(structure)))


def unpadded(batch: TensorLike, message: str) -> Tensor:
    """`batch` as a dense tensor, or an error if that would need padding."""
    padded = batch.to_tensor(shape=batch.shape)
    fits = tf.debugging.assert_equal(tf.size(batch), tf.size(padded), message)
    return after_check(fits, padded)


def map_values(fn: Callable[[Nest], Nest], structure: Nest, check: bool = True) -> Any:
    """Calls `fn` with each ragged tensor as one long row, and splits the results."""
    first = ragged_in(structure)[0]
    ones = (None,) * first.ragged_rank

    def join(x: TensorLike) -> TensorLike:
        if not is_ragged(x):
            return x
        values = x.flat_values
        for one, other in zip(
            first.nested_row_splits, x.nested_row_splits, strict=True
        ):
            if one is not other:
                same = tf.raw_ops.Equal(
                    x=one, y=tf.cast(other, one.dtype), incompatible_shape_error=False
                )
                values = after_check(tf.Assert(tf.reduce_all(same), [_UNEQUAL]), values)
        return values[ones]

    def split(y: TensorLike) -> TensorLike:
        if not tf.is_tensor(y):
            return y
        values = tf.squeeze(y, list(range(len(ones))))
        if not check:
            return first.with_flat_values(values)
        # Nothing else would notice, and the rows would get each other's values.
        steps = tf.shape(first.flat_values)[0]
        is_kept = tf.Assert(tf.equal(tf.shape(values)[0], steps), [_RESIZED])
        return first.with_flat_values(after_check(is_kept, values))

    return tensors.map_leaves(split, fn(tensors.map_leaves(join, structure)))


@dataclasses.dataclass(frozen=True)
class Rows:
    """One output of a function, for every row of a batch."""

    #: What is known of a row's shape.
    sizes: list[int | None]
    #: The shape of each row.
    shapes: Tensor
    #: The values of all rows, in one vector.
    values: Tensor
    splits_dtype: DType

    def joined(self, ragged_rank: int | None = None) -> TensorLike:
        """The batch. By default it is ragged as far as its last unknown size."""
        if ragged_rank is None:
            unknown = [axis for axis, size in enumerate(self.sizes) if size is None]
            ragged_rank = max(unknown, default=-1) + 1
        largest = tf.maximum(tf.reduce_max(self.shapes, 0), 0)
        sizes = [largest[i] if n is None else n for i, n in enumerate(self.sizes)]
        steps = tf.reduce_sum(tf.reduce_prod(self.shapes[:, :ragged_rank], 1))
        batch = tf.reshape(self.values, [steps, *sizes[ragged_rank:]])
        shapes = tf.cast(self.shapes, self.splits_dtype)
        for axis in reversed(range(ragged_rank)):
            if size := self.sizes[axis]:
                batch = tf.RaggedTensor.from_uniform_row_length(
                    batch, tf.constant(size, shapes.dtype), validate=False
                )
            else:
                lengths = tf.repeat(
                    shapes[:, axis], tf.reduce_prod(shapes[:, :axis], 1)
                )
                batch = tf.RaggedTensor.from_row_lengths(batch, lengths, validate=False)
        return batch


def map_rows(
    fn: Callable[[Nest], Nest], batch: Nest, for_empty: float | None = None
) -> Any:
    """Calls `fn` on dense batches of one. Returns `Rows` for each tensor it gives.

    With `for_empty`, `fn` is not called on an empty row. A result of varying size
    is then empty too, and one of floats and of a fixed size has that value.
    """
    first = ragged_in(batch)[0]
    count = first.nrows(tf.int32)
    traced = []

    def pack(outputs: Nest) -> Tensor:
        # As variants, the outputs need no signature, which would cost a second trace.
        parts = filter(tf.is_tensor, tensors.leaves(outputs))
        return tf.stack([_packed(x) for y in parts for x in (y, tf.shape(y)[1:])])

    def run(index: Tensor) -> Tensor:
        row = tensors.map_leaves(lambda x: _row(x, index, count), batch)

        def call() -> Tensor:
            traced.append(fn(row))
            return pack(traced[-1])

        if for_empty is None:
            return call()
        return tf.cond(
            sum(tf.size(x) for x in tensors.leaves(row) if tf.is_tensor(x)) > 0,
            call,
            lambda: pack(
                tensors.map_leaves(lambda y: _blank(y, for_empty), traced[-1])
            ),
        )

    def loop() -> Tensor:
        return tf.map_fn(run, tf.range(count), fn_output_signature=tf.variant)

    # Run eagerly, it could not tell which sizes depend on the row.
    packed = (tf.function(loop, autograph=False) if tf.executing_eagerly() else loop)()
    columns = iter(tf.unstack(packed, axis=1))

    def unpack(y: TensorLike) -> Any:
        if not tf.is_tensor(y):
            return y
        if not y.shape[:1].is_compatible_with([1]) or not y.shape.rank:
            raise ValueError(f"For a batch of one, a result has the shape {y.shape}.")
        sizes = y.shape.as_list()[1:]
        values = _unpacked(next(columns), y.dtype)
        shapes = tf.reshape(_unpacked(next(columns), tf.int32), [count, len(sizes)])
        return Rows(sizes, shapes, values, first.row_splits.dtype)

    return tensors.map_leaves(unpack, traced[-1])


def joined(structure: Nest) -> Any:
    """Makes a batch of each `Rows` in `structure`."""
    return tensors.map_leaves(
        lambda x: x.joined() if isinstance(x, Rows) else x, structure
    )


def _row(batch: TensorLike, index: Tensor, count: Tensor) -> TensorLike:
    if not tf.is_tensor(batch):
        return batch
    own = batch.nrows(tf.int32) if is_ragged(batch) else tf.shape(batch)[0]
    is_paired = tf.logical_or(tf.equal(own, count), tf.equal(own, 1))
    index = after_check(tf.Assert(is_paired, [_UNPAIRED]), tf.minimum(index, own - 1))
    if not is_ragged(batch):
        return tf.gather(batch, index)[None]
    row = batch.values[batch.row_splits[index] : batch.row_splits[index + 1]]
    row = unpadded(row, _NESTED) if is_ragged(row) else row
    return tf.ensure_shape(row, batch.shape[1:])[None]


def _blank(like: TensorLike, value: float) -> TensorLike:
    if not tf.is_tensor(like):
        return like
    zeros = tf.zeros([size or 0 for size in [1, *like.shape[1:]]], like.dtype)
    return zeros + value if like.dtype.is_floating else zeros


def _packed(x: Tensor) -> Tensor:
    return tf.raw_ops.RaggedTensorToVariant(
        rt_nested_splits=[], rt_dense_values=tf.reshape(x, [-1]), batched_input=False
    )


def _unpacked(rows: Tensor, dtype: DType) -> Tensor:
    return tf.raw_ops.RaggedTensorFromVariant(
        encoded_ragged=rows, input_ragged_rank=0, output_ragged_rank=1, Tvalues=dtype
    ).output_dense_values
