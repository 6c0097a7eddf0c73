"""The dtypes that layers take and return in a graph."""

from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import context, hooks, layers
from keras_tfdata_patch._dispatch.context import LayerKind, Mode
from keras_tfdata_patch._operators import dtypes, eager_values
from keras_tfdata_patch._patching import Function, around


@around(*hooks.CALL_LAYER)
def call_with_eager_dtypes(
    original: Function, call: Function, layer: Layer, args: Any, kwargs: Any
) -> Any:
    """A layer must return the dtypes that it returns eagerly."""
    with dtypes.within(layer):
        outputs = original(call, layer, args, kwargs)
    # A layer that does not convert its inputs takes graph tensors without us too.
    converts = layer._convert_input_args or hasattr(layer, "_tfdata_places_inputs")
    if not converts or layers.kind_of(layer) is not LayerKind.ORDINARY:
        return outputs
    return eager_values.as_in_eager_call(outputs)


@around(*hooks.CONVERT_INPUTS)
def cast_inputs(original: Function, layer: Layer, inputs: Any) -> Any:
    """Image layers need floats, but ids and labels must keep their dtypes."""

    def cast(value: Any) -> Any:
        if tf.is_tensor(value) and value.dtype == tf.string:
            return value
        with context.changed(mode=Mode.TENSORFLOW):
            return keras.ops.convert_to_tensor(value, dtype=layer.compute_dtype)

    inputs = original(layer, inputs)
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
