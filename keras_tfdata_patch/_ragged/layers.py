"""Chooses how each of Keras's layers takes a ragged batch.

People's own layers are given it as it is. They may be written for it, and the
ops and layers that they call take it.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Nest, TensorLike
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import errors, hooks, tensors
from keras_tfdata_patch._dispatch.layers import is_built_in
from keras_tfdata_patch._graph_helpers import ragged_rows as rows
from keras_tfdata_patch._patching import Function, around


def _classes(names: str) -> tuple[type, ...]:
    return tuple(filter(None, map(vars(keras.layers).get, names.split())))


#: They only call ops or other layers, or have their own way with ragged tensors.
_AS_IT_IS = (
    keras.Model,
    keras.utils.FeatureSpace,
    keras_internals.ImageLayer,
    *_classes("""
        Activation CategoryEncoding Discretization Dropout GlobalAveragePooling1D
        GlobalMaxPooling1D HashedCrossing Hashing Identity IntegerLookup Lambda Pipeline
        RandomColorJitter Rescaling StringLookup TFSMLayer TextVectorization
    """),
)
#: Each step of the result depends on one step of the input.
_POINTWISE = _classes("""
    ActivityRegularization Add Average ELU Embedding GaussianDropout GaussianNoise
    LeakyReLU Maximum Minimum Multiply ReLU Subtract
""")
#: The same, if their `axis`, which is otherwise the last, is not a ragged one.
_ALONG_AN_AXIS = _classes("""
    BatchNormalization Concatenate Dense LayerNormalization Masking Normalization
    RMSNormalization Softmax UnitNormalization
""")
#: They have an answer of their own for an empty row.
_TAKE_EMPTY_ROWS = _classes("ZeroPadding1D ZeroPadding2D ZeroPadding3D")


@around(*hooks.CALL_LAYER)
def call_layer(
    original: Function, call: Function, layer: Layer, args: Any, kwargs: Any
) -> Any:
    """Most of Keras's layers refuse a ragged batch."""
    run = functools.partial(original, call, layer)
    batches = rows.ragged_in((args, kwargs))
    if not batches or isinstance(layer, _AS_IT_IS) or not is_built_in(layer):
        return run(args, kwargs)
    batch = batches[0]
    axes = [
        axis % batch.shape.rank
        for axis in tensors.leaves(getattr(layer, "axis", -1))
        if axis is not None
    ]
    if 0 in axes:
        return run(args, kwargs)  # It mixes rows, which its ops can do or refuse.
    inputs = _with_masks(tensors.map_leaves(_as_tensor, (args, kwargs)))
    on_dense = functools.partial(_run_with_masks, run)
    try:
        if _works_on_values(layer, axes, batch, inputs):
            outputs = rows.map_values(on_dense, inputs)
        else:
            for_empty = None if isinstance(layer, _TAKE_EMPTY_ROWS) else 0.0
            outputs = rows.joined(rows.map_rows(on_dense, inputs, for_empty))
    except (TypeError, ValueError, NotImplementedError) as error:
        raise errors.for_ragged_batch(
            f"Layer '{layer.name}' cannot take the rows of a ragged batch of shape "
            f"{batch.shape}.",
            error,
        ) from error
    return _masked(*outputs)


def _as_tensor(x: TensorLike) -> TensorLike:
    x = tensors.to_tensorflow(x)
    return tf.convert_to_tensor(x) if getattr(x, "ndim", 0) else x


def _works_on_values(layer: Layer, axes: list[int], batch: Any, inputs: Nest) -> bool:
    for x in filter(tf.is_tensor, tensors.leaves(inputs)):
        if not rows.is_ragged(x) or x.ragged_rank != batch.ragged_rank:
            return False
    if isinstance(layer, _ALONG_AN_AXIS):
        return all(axis > batch.ragged_rank for axis in axes)
    return isinstance(layer, _POINTWISE)


def _with_masks(structure: Nest) -> tuple[Nest, list[Any]]:
    return structure, list(
        map(keras_internals.get_keras_mask, tensors.leaves(structure))
    )


def _masked(structure: Nest, masks: list[Any]) -> Nest:
    for x, mask in zip(tensors.leaves(structure), masks, strict=True):
        if mask is not None:
            keras_internals.set_keras_mask(x, mask)
    return structure


def _run_with_masks(run: Function, inputs: Any) -> Any:
    return _with_masks(run(*_masked(*inputs)))
