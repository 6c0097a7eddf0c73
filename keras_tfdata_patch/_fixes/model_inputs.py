"""Refuses an integer that a model's `Input` would turn into another number.

An `Input` is float32 by default, as is the one that a `Sequential` makes for
itself. In float32, the ids 16,777,216 and 16,777,217 are the same.
"""

from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Tensor
from keras_tfdata_patch._fixes import features
from keras_tfdata_patch._fixes.registry import patches
from keras_tfdata_patch._patching import Function


def _takes_quantities(layer: Any) -> bool:
    """Whether `layer` is known not to take its input for ids, so rounding is fine."""
    if isinstance(layer, keras.Model) or type(layer).__module__[:6] != "keras.":
        return False
    has_weights = isinstance(layer, keras.Layer) and layer.weights and layer.autocast
    return isinstance(layer, features.LAYERS) or bool(has_weights)


def _may_change(model: Layer, x: Any, declared: keras.KerasTensor) -> bool:
    if not isinstance(x, tf.Tensor | tf.RaggedTensor) or not x.dtype.is_integer:
        return False
    dtype = tf.as_dtype(declared.dtype)
    if dtype.is_integer:
        return bool(dtype.min > x.dtype.min or dtype.max < x.dtype.max)
    if not dtype.is_floating or dtype.size > x.dtype.size:
        return False
    return not all(
        _takes_quantities(node.operation)
        for nodes in model._nodes_by_depth.values()
        for node in nodes
        if any(tensor is declared for tensor in node.input_tensors)
    )


def _assert_unchanged(model: Layer, x: Tensor, dtype: str) -> Any:
    values = x.flat_values if isinstance(x, tf.RaggedTensor) else x
    is_same = tf.equal(tf.cast(tf.cast(values, dtype), x.dtype), values)
    message = (
        f"The model '{model.name}' casts its {x.dtype.name} input to {dtype}, which "
        "changes a number in this element. Start the model with "
        f"`keras.Input(shape, dtype='{x.dtype.name}')`. If that change does no harm, "
        f"write `keras.ops.cast(x, '{dtype}')` before the model."
    )
    return tf.raw_ops.Assert(condition=tf.reduce_all(is_same), data=[message])


@patches("keras.src.models.functional:Functional", "_convert_inputs_to_tensors")
def _convert_inputs(original: Function, model: Layer, flat_inputs: list[Any]) -> Any:
    """A model would round or wrap a large id as it casts it for its `Input`."""
    checks = [
        _assert_unchanged(model, x, declared.dtype)
        for x, declared in zip(flat_inputs, model._inputs, strict=False)
        if _may_change(model, x, declared)
    ]
    with tf.control_dependencies(checks):
        return original(model, flat_inputs)
