"""Faults in layers."""

from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.layers import (
    annotations,
    crops,
    factors,
    geometry,
    mixing,
    pixel_values,
    precision,
    samples,
    schedules,
)
from keras_tfdata_patch._graph_helpers import outputs_without_running
from keras_tfdata_patch._patching import Function, Patch, around


@around
def call_for_every_step(
    original: Function,
    layer: Layer,
    inputs: TensorLike,
    training: Any = None,
    mask: Any = None,
) -> Any:
    """`TimeDistributed.call` takes the batch size for an unknown number of steps."""
    if not context.in_non_native_graph() or inputs.shape[1] is not None:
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


@around
def with_sizes_of_weights(
    original: Function, layer: Layer, inputs: TensorLike, *args: Any, **kwargs: Any
) -> Any:
    """Gives the normalised axes the static sizes that the layer was built for."""
    if (
        context.in_non_native_graph()
        and tf.is_symbolic_tensor(inputs)
        and layer.weights
    ):
        shape = [None] * inputs.shape.rank
        axes = tf.nest.flatten(layer.axis)
        for axis, size in zip(axes, layer.weights[0].shape, strict=True):
            shape[axis] = size
        if any(inputs.shape[axis] is None for axis in axes):
            inputs = tf.ensure_shape(inputs, shape)
    return original(layer, inputs, *args, **kwargs)


PATCHES = (
    *samples.PATCHES,
    *precision.PATCHES,
    *factors.PATCHES,
    *schedules.PATCHES,
    *annotations.PATCHES,
    *crops.PATCHES,
    *geometry.PATCHES,
    *mixing.PATCHES,
    *pixel_values.PATCHES,
    Patch(
        ("keras.layers:GroupNormalization", "keras.layers:LayerNormalization"),
        "call",
        with_sizes_of_weights,
        reason="They reshape by the static number of channels, which may be unknown.",
        while_tracing=True,
    ),
    Patch(
        "keras.layers:TimeDistributed",
        "call",
        call_for_every_step,
        reason="For an unknown length it runs as many steps as the batch has rows.",
        while_tracing=True,
    ),
)
