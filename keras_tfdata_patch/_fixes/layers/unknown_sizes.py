"""Layers that take a size from the static shape, where it may be unknown."""

from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, TensorLike
from keras_tfdata_patch._fixes.registry import patches
from keras_tfdata_patch._graph_helpers import outputs_without_running
from keras_tfdata_patch._patching import Function


@patches("keras.layers:TimeDistributed", "call")
def _call_for_every_step(
    original: Function,
    layer: Layer,
    inputs: TensorLike,
    training: Any = None,
    mask: Any = None,
) -> Any:
    """For an unknown length, Keras runs as many steps as the batch has rows."""
    if inputs.shape[1] is not None:
        return original(layer, inputs, training, mask)

    def step(index: Any) -> Any:
        step_mask = None if mask is None else mask[:, index, None]
        return original(layer, inputs[:, index, None], training, step_mask)[:, 0]

    model = outputs_without_running(lambda: step(0))
    outputs = tf.map_fn(
        step,
        tf.range(tf.shape(inputs)[1]),
        fn_output_signature=tf.TensorSpec.from_tensor(model),
    )
    return tf.transpose(outputs, [1, 0, *range(2, outputs.shape.rank)])


@patches(("keras.layers:GroupNormalization", "keras.layers:LayerNormalization"), "call")
def _with_sizes_of_weights(
    original: Function, layer: Layer, inputs: TensorLike, *args: Any, **kwargs: Any
) -> Any:
    """Keras reshapes by the static number of channels, which may be unknown."""
    if tf.is_symbolic_tensor(inputs) and layer.weights:
        shape = [None] * inputs.shape.rank
        axes = tf.nest.flatten(layer.axis)
        for axis, size in zip(axes, layer.weights[0].shape, strict=True):
            shape[axis] = size
        if any(inputs.shape[axis] is None for axis in axes):
            inputs = tf.ensure_shape(inputs, shape)
    return original(layer, inputs, *args, **kwargs)
