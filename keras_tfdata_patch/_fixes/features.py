"""Lets the layers that shift, scale and bin a feature see all 64 bits of it.

Keras casts their inputs to the compute dtype first. In float32, timestamps that
are a minute apart are the same number.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Tensor, TensorLike
from keras_tfdata_patch._dispatch import context, tensors
from keras_tfdata_patch._fixes.layers.methods import StandIn
from keras_tfdata_patch._fixes.registry import patches
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import dtypes
from keras_tfdata_patch._patching import Function, around, replacing

LAYERS = (
    keras.layers.Discretization,
    keras.layers.Normalization,
    keras.layers.Rescaling,
)
_CASTERS = ("keras:Sequential", *(f"keras.layers:{x.__name__}" for x in LAYERS))


def _reads_64_bits(layer: Layer) -> bool:
    while isinstance(layer, keras.Sequential) and layer.layers:
        layer = layer.layers[0]
    return isinstance(layer, LAYERS)


@replacing(_CASTERS, "autocast", while_tracing=True, adds=True)
def _leave_casting_to_call(_: None) -> property:
    """A float64 feature would be cut to 32 bits before `call` sees it."""

    def get(layer: Layer) -> bool:
        if "autocast" not in vars(layer):  # The layer is being made.
            raise AttributeError("autocast")
        is_off = context.in_non_native_graph() and _reads_64_bits(layer)
        return vars(layer)["autocast"] and not is_off

    def set_(layer: Layer, value: bool) -> None:
        vars(layer)["autocast"] = value

    return property(get, set_)


@patches("keras.layers:Rescaling", "call")
def _rescale(original: Function, layer: Layer, inputs: TensorLike) -> Any:
    """A 64-bit feature must keep its bits until it is scaled."""
    if not dtypes.is_64_bit(inputs):
        return original(layer, inputs)
    outputs = original(StandIn(layer, compute_dtype="float64"), inputs)
    return tf.cast(outputs, layer.compute_dtype)


@patches("keras.layers:Normalization", "call")
def _normalize(original: Function, layer: Layer, inputs: TensorLike) -> Any:
    """A 64-bit feature must keep its bits until its mean is taken off."""
    if not dtypes.is_64_bit(inputs):
        return original(layer, inputs)

    def convert_weight(weight: Any) -> Tensor:
        given = layer.input_mean if weight is layer.mean else layer.input_variance
        if given is None:
            return tf.cast(layer.convert_weight(weight), tf.float64)
        # `build` has rounded it to the compute dtype, and broadcast it to this shape.
        shape = tuple(weight.shape)
        given = tensors.to_numpy(given) if tensors.is_foreign(given) else given
        given = np.asarray(given, "float64")
        if given.size < math.prod(shape):
            kept = sorted(axis % len(shape) for axis in layer.axis)
            given = np.broadcast_to(given, [shape[axis] for axis in kept])
        return tf.constant(given.reshape(shape))

    wide = StandIn(layer, compute_dtype="float64", convert_weight=convert_weight)
    outputs = original(wide, inputs)
    # Inverted, it gives the feature back, which needs its bits again.
    return outputs if layer.invert else tf.cast(outputs, layer.compute_dtype)


def _features_of(batch: Any) -> Any:
    x = batch[0] if isinstance(batch, tuple) else batch
    return tensors.to_numpy(x) if tensors.is_foreign(x) else np.asarray(x)


@around("keras.layers:Normalization", "adapt")
def _adapt(original: Function, layer: Layer, data: Any) -> None:
    """In float32, the variance of timestamps is mostly rounding."""
    if isinstance(data, tf.data.Dataset):
        spec = data.element_spec
        spec = spec[0] if isinstance(spec, tuple) else spec
        if not dtypes.is_64_bit(getattr(spec, "dtype", None)):
            return original(layer, data)
        data = data.batch(128) if spec.shape.rank == 1 else data  # As Keras does.
    elif tf.is_tensor(data) or native.is_tensor(data):
        is_wide = dtypes.is_64_bit(keras.backend.standardize_dtype(data.dtype))
        return original(layer, _features_of(data) if is_wide else data)
    elif not isinstance(data, list | Iterator | keras.utils.PyDataset):
        return original(layer, data)
    batches = iter(data)
    first = list(itertools.islice(batches, 1))
    batches = itertools.chain(first, batches)
    dtype = getattr(next(iter(keras.tree.flatten(first)), None), "dtype", "")
    if not re.search("(float|int)64", str(dtype)):
        return original(layer, batches if isinstance(data, Iterator) else data)
    origin = _features_of(first[0]).astype("float64")
    original(layer, origin)  # It builds the layer, or checks the shape.
    axes, shape = layer._reduce_axis, layer.adapt_mean.shape
    # Sums of distances from a first mean, since sums of squares would cancel.
    origin, count, total, squares = origin.mean(axes, keepdims=True), 0, 0.0, 0.0
    for batch in batches:
        distances = _features_of(batch) - origin
        count += distances.size // origin.size
        total += distances.sum(axes).reshape(shape)
        squares += np.square(distances).sum(axes).reshape(shape)
    layer.adapt_mean.assign(origin.reshape(shape) + total / count)
    layer.adapt_variance.assign(np.maximum(squares / count - (total / count) ** 2, 0))
    layer.finalize_state()


@patches("keras.layers:Discretization", "call")
def _discretize(original: Function, layer: Layer, inputs: TensorLike) -> Any:
    """`adapt` takes its edges in float32, so a value must be rounded alike.

    Otherwise one that was an edge may fall into the bin below.
    """
    if dtypes.is_64_bit(inputs) and inputs.dtype.is_floating and layer.num_bins:
        inputs = tf.cast(inputs, tf.float32)
    return original(layer, inputs)


@patches("keras:Sequential", "call")
def _call_in_turn(
    original: Function, model: Layer, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """The float32 `Input` that a `Sequential` makes would cut a 64-bit feature."""
    if dtypes.is_64_bit(inputs) and _reads_64_bits(model) and model._functional:
        if inputs.shape.rank == len(model.inputs[0].shape):
            model = StandIn(model, _functional=None)
    return original(model, inputs, *args, **kwargs)
