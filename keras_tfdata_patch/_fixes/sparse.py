"""Sparse tensors: those of `sparse=True`, and the columns that `tf.io` parses."""

from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Tensor
from keras_tfdata_patch._fixes.layers.methods import fixes_method
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._patching import Function

_ENCODERS = "CategoryEncoding Hashing IntegerLookup StringLookup"


@fixes("nn", "one_hot")
def one_hot(
    original: Function, x: Any, num_classes: int, axis: int, dtype: Any, sparse: bool
) -> Any:
    """Keras makes the indices of a sparse result from static sizes."""
    if not (sparse and tf.is_tensor(x)) or x.shape.is_fully_defined():
        return original(x, num_classes, axis=axis, dtype=dtype, sparse=sparse)
    x = tf.cast(x, tf.int64)
    if isinstance(x, tf.RaggedTensor):
        x = x.to_tensor(-1)
    places = tf.where((x >= 0) & (x < num_classes))
    classes = tf.gather_nd(x, places)
    result = tf.SparseTensor(
        tf.concat([places, classes[:, None]], 1),
        tf.ones_like(classes, dtype or "float32"),
        tf.concat([tf.shape(x, tf.int64), [num_classes]], 0),
    )
    sizes = [*x.shape, num_classes]
    order = list(range(x.shape.rank))
    order.insert(range(len(sizes))[axis], x.shape.rank)
    if order != sorted(order):
        result = tf.sparse.transpose(result, order)
    result.set_shape([sizes[i] for i in order])
    return result


@fixes("numpy", "multiply")
def multiply(original: Function, x1: Any, x2: Any) -> Any:
    """Keras does not broadcast the dense operand, such as the weights of TF-IDF."""
    return original(_at_entries_of(x2, x1), _at_entries_of(x1, x2))


def _at_entries_of(sparse: Any, dense: Tensor) -> Any:
    if not (isinstance(sparse, tf.SparseTensor) and isinstance(dense, tf.Tensor)):
        return dense
    if not (rank := dense.shape.rank):
        return dense
    dense = tf.broadcast_to(dense, sparse.dense_shape[-rank:])
    return sparse.with_values(tf.gather_nd(dense, sparse.indices[:, -rank:]))


@fixes_method(_ENCODERS, "call", like_eager=True)
def _encode_column(original: Function, layer: Layer, inputs: Any) -> Any:
    """Keras's encoders refuse the columns of `VarLenFeature` and `RaggedFeature`."""
    if isinstance(inputs, tf.SparseTensor):
        if layer.output_mode == "int":
            return inputs.with_values(original(layer, inputs.values))
        if inputs.shape.rank == 1:
            inputs = inputs.values
        elif inputs.shape.rank == 2:
            rows, count = inputs.indices[:, 0], inputs.dense_shape[0]
            inputs = tf.RaggedTensor.from_value_rowids(inputs.values, rows, count)
    counts = layer.output_mode not in ("int", "one_hot")
    if counts and isinstance(inputs, tf.RaggedTensor):
        inputs = inputs.with_row_splits_dtype(tf.int64)
    return original(layer, inputs)
