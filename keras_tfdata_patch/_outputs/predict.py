"""Lets `predict` return outputs that have no batch axis.

Compiled steps return only tensors, and `predict` concatenates them. So a step
replaces each Python value with its index in a list, and `predict` looks it up.
The result is what the TensorFlow backend gives for scalars: one entry per
batch, or a 0-d array if there was one batch.
"""

import functools
from typing import Any

import keras
import numpy as np

from keras_tfdata_patch._aliases import Model, Nest
from keras_tfdata_patch._native import native
from keras_tfdata_patch._outputs import python_values
from keras_tfdata_patch._patching import Function, around

#: An attribute of a model: the Python values that each of its outputs has had.
_CODEBOOK = "_tfdata_codebook"
#: The keys under which a step puts a scalar tensor, and the index of a Python value.
_SCALAR, _VALUE = "_tfdata_scalar", "_tfdata_value_"


def _encode_leaf(model: Model, position: int, output: Any) -> Any:
    if _is_scalar_tensor(output):
        return {_SCALAR: keras.ops.reshape(output, (1,))}
    if not python_values.is_python_value(output):
        return output
    seen = vars(model)[_CODEBOOK].setdefault(key := f"{_VALUE}{position}", [])
    if not seen or not python_values.same(seen[-1], output):
        seen.append(output)
    return {key: keras.ops.full((1,), len(seen) - 1, dtype="int32")}


def _decode(model: Model, outputs: Nest) -> Any:
    def decode(part: Any) -> Any:
        key = next(iter(part), None) if type(part) is dict else None
        if key in vars(model)[_CODEBOOK]:
            codes = keras.ops.convert_to_numpy(part[key])
            values = [vars(model)[_CODEBOOK][key][code] for code in codes]
            if all(value is None for value in values):
                return keras.tree.MAP_TO_NONE
            part = {_SCALAR: np.array(values)}
        elif key != _SCALAR:
            return None  # Look inside it.
        return part[_SCALAR].reshape(()) if len(part[_SCALAR]) == 1 else part[_SCALAR]

    return keras.tree.traverse(decode, outputs)


def _is_scalar_tensor(output: Any) -> bool:
    # The TensorFlow backend already stacks these.
    return native.is_foreign and native.is_tensor(output) and output.ndim == 0


def _encode(model: Model, outputs: Nest) -> Any:
    if all(
        python_values.is_tensor(leaf) and not _is_scalar_tensor(leaf)
        for leaf in keras.tree.flatten(outputs)
    ):
        return outputs
    model.__dict__.setdefault(_CODEBOOK, {})
    outputs = python_values.plain(outputs)
    leaves = [_encode_leaf(model, *x) for x in enumerate(keras.tree.flatten(outputs))]
    return keras.tree.pack_sequence_as(outputs, leaves)


@around("keras:Model", "predict_step")
def encode_step(original: Function, model: Model, *args: Any, **kwargs: Any) -> Any:
    """A compiled step can return only tensors."""
    result = original(model, *args, **kwargs)
    if type(model).predict_step is not keras.Model.predict_step:
        return result  # A subclass's own step decides what `predict` returns.
    return native.map_predictions(functools.partial(_encode, model), result)


@around("keras:Model", ("predict", "predict_on_batch"))
def decode_predictions(
    original: Function, model: Model, *args: Any, **kwargs: Any
) -> Any:
    """The codes that the step has made must become Python values again."""
    outputs = original(model, *args, **kwargs)
    return _decode(model, outputs) if _CODEBOOK in vars(model) else outputs


@around("keras.callbacks:CallbackList", "on_predict_batch_end")
def decode_for_callbacks(
    original: Function, callbacks: Any, batch: int, logs: Any = None
) -> None:
    """Callbacks would get the codes that a step returns in place of Python values."""
    if hasattr(callbacks.model, _CODEBOOK) and logs and "outputs" in logs:
        logs = {**logs, "outputs": _decode(callbacks.model, logs["outputs"])}
    original(callbacks, batch, logs)
