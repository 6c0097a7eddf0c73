"""Built-in layers that are given a `keras.Variable` as a setting, to schedule it."""

import inspect
from typing import Any

import keras

from keras_tfdata_patch._aliases import Layer, TensorLike
from keras_tfdata_patch._dispatch import hooks
from keras_tfdata_patch._dispatch.layers import is_built_in
from keras_tfdata_patch._fixes.layers.methods import fixes_method
from keras_tfdata_patch._graph_helpers import as_tensor, shape_of
from keras_tfdata_patch._patching import Function, around


@fixes_method("Dropout GaussianNoise", "call", like_eager=True)
def _add_noise(
    original: Function, layer: Layer, inputs: TensorLike, training: Any = False
) -> Any:
    """Keras tests a rate that is a variable with a Python `if`."""
    drops = isinstance(layer, keras.layers.Dropout)
    amount = layer.rate if drops else layer.stddev
    if not (training and isinstance(amount, keras.Variable)):
        return original(layer, inputs, training)
    # Keras makes no generator for a schedule that starts at 0.
    seed = vars(layer).get("seed_generator") or keras.random.SeedGenerator(layer.seed)
    if drops:
        return keras.random.dropout(inputs, as_tensor(amount), layer.noise_shape, seed)
    noise = keras.random.normal(shape_of(inputs), dtype=layer.compute_dtype, seed=seed)
    return inputs + noise * keras.ops.cast(amount, layer.compute_dtype)


@around(*hooks.CALL_LAYER)
def _explain_variable(
    original: Function, call: Function, layer: Layer, args: Any, kwargs: Any
) -> Any:
    """Most layers fail on a setting that is a variable, and name no way out."""
    try:
        return original(call, layer, args, kwargs)
    except Exception as error:
        for name in inspect.signature(type(layer).__init__).parameters:
            values = keras.tree.flatten(vars(layer).get(name))
            if is_built_in(layer) and any(
                isinstance(x, keras.Variable) for x in values
            ):
                raise TypeError(
                    f"Layer '{layer.name}' needs a Python value as its `{name}`, and "
                    "has a `keras.Variable`. To change it during training, make the "
                    "dataset anew and call `fit` again, with `initial_epoch`. Or make "
                    "a layer for each value, and choose one with "
                    "`keras.ops.switch(variable, layers, x)`."
                ) from error
        raise
