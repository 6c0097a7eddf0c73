"""Calls Keras's own preprocessing layers in a trace."""

from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._core import context, scopes, tensors
from keras_tfdata_patch._core.aliases import Layer
from keras_tfdata_patch._core.context import Mode
from keras_tfdata_patch._patching import Function, around


@around
def call_data_layer(
    original: Function, layer: Layer, inputs: Any, **kwargs: Any
) -> Any:
    """Keras's `DataLayer.__call__`, without casting labels or switching state."""
    if not context.routing():
        forced_native = (
            context.current().mode is Mode.NATIVE and not tf.executing_eagerly()
        )
        if forced_native and not any(map(tensors.is_symbolic, tensors.leaves(inputs))):
            with scopes.outside_graph():
                return original(layer, inputs, **kwargs)
        return original(layer, inputs, **kwargs)
    if not tensors.has_keras_tensor(inputs):
        with scopes.pipeline_device():
            inputs = _prepare_inputs(layer, inputs)
    return super(keras_internals.KerasDataLayer, layer).__call__(inputs, **kwargs)


def _prepare_inputs(layer: Layer, inputs: Any) -> Any:
    def cast(value: Any) -> Any:
        if tf.is_tensor(value) and value.dtype == tf.string:
            return value
        with context.changed(mode=Mode.TENSORFLOW):
            return keras.ops.convert_to_tensor(value, dtype=layer.compute_dtype)

    # A copy, because image layers write their results into the dictionary.
    inputs = keras.tree.map_structure(tensors.to_tensorflow, inputs)
    if isinstance(layer, keras_internals.ImageLayer):
        if context.current().eager and not context.in_pipeline():
            return inputs
        # Pipelines rely on float images, even from layers that would keep uint8.
        if isinstance(inputs, dict):
            return {**inputs, "images": cast(inputs["images"])}
        return cast(inputs)
    if isinstance(layer, keras.layers.CategoryEncoding):
        return keras.tree.map_structure(_as_countable, inputs)
    if isinstance(layer, keras_internals.FeatureConcatenation):
        # One int64 column must not make float64 of all the others.
        return keras.tree.map_structure(cast, inputs)
    keras_class = next(c for c in type(layer).__mro__ if c.__module__[:6] == "keras.")
    if keras_class is keras_internals.KerasDataLayer:
        # Another project's layer, which was written for inputs that are cast.
        return keras.tree.map_structure(cast, inputs)
    return inputs


def _as_countable(ids: Any) -> Any:
    """TensorFlow's `bincount` takes no integers but int32 and int64."""
    if tf.is_tensor(ids) and ids.dtype not in (tf.int32, tf.int64):
        if ids.dtype.is_integer or ids.dtype.is_bool:
            return tf.cast(ids, tf.int64)
    return ids
