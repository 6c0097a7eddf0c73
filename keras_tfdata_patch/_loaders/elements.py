"""Turns what a loader gives into the tensors of a `tf.data` element, and back."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Nest, Tensor
from keras_tfdata_patch._loaders.internals import NoneTensorSpec, nest


def to_tensors(element: Nest) -> list[Tensor]:
    """Returns the leaves of `element` that are not `None`, in TensorFlow's order."""
    return [_to_tensor(leaf) for leaf in nest.flatten(element) if leaf is not None]


def _to_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, tf.Tensor):
        return leaf
    if isinstance(leaf, bytes | str | os.PathLike):
        return tf.constant(os.fspath(leaf))  # NumPy would drop zero bytes at the end.
    try:
        if type(leaf) is np.ndarray:
            return tf.constant(leaf, tf.string if leaf.dtype.hasobject else None)
        if keras.ops.is_tensor(leaf):
            return tf.constant(keras.ops.convert_to_numpy(leaf))
        array = np.asarray(leaf)
        return _to_tensor(
            np.asarray(leaf, object) if array.dtype.kind == "S" else array
        )
    except (TypeError, ValueError, NotImplementedError) as error:
        raise TypeError(
            f"A `Transform` cannot make an array of this `{type(leaf).__name__}`. Pass "
            "things of different shapes or dtypes as a tuple or a dictionary, and pad "
            "rows of different lengths."
        ) from error


def pack(element: Nest, values: Sequence[Any]) -> Nest:
    """Returns `element` with `values` in place of what `to_tensors` has taken."""
    remaining = iter(values)
    leaves = [x if x is None else next(remaining) for x in nest.flatten(element)]
    return nest.pack_sequence_as(element, leaves)


def spec_of(element: Nest, leaves: list[Tensor], shapes: Sequence[Any]) -> Nest:
    specs = [tf.TensorSpec(s, x.dtype) for x, s in zip(leaves, shapes, strict=True)]
    return nest.map_structure(lambda x: x or NoneTensorSpec(), pack(element, specs))


def to_array(output: Any) -> Any:
    """Copies a tensor into an array, so that writing to it cannot change a weight."""
    if not isinstance(output, tf.Tensor):
        return output  # `None`, or a ragged or sparse tensor.
    if output.dtype == tf.string or output.shape.num_elements() < 2**15:
        return output.numpy()
    # TensorFlow pools its memory, where NumPy's would be mapped anew for each element.
    return tf.raw_ops.DeepCopy(x=output)._numpy()
