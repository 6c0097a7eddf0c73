"""Lets `predict` return outputs that have no batch axis.

Compiled steps return only tensors, and `predict` concatenates them. So a step
replaces each Python value with its index in a list, and `predict` looks it up.
The result is what the TensorFlow backend gives for scalars: one entry per
batch, or a 0-d array if there was one batch.
"""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np

from keras_tfdata_patch._aliases import Model, Nest
from keras_tfdata_patch._native import native
from keras_tfdata_patch._outputs import python_values
from keras_tfdata_patch._patching import Function, around

_CODEBOOK = "_tfdata_codebook"


@dataclasses.dataclass
class _Codebook:
    #: The values seen so far, by their position in the flattened outputs.
    values: dict[int, list[Any]] = dataclasses.field(default_factory=dict)
    #: The positions of scalar tensors, which were given a batch axis.
    scalars: set[int] = dataclasses.field(default_factory=set)

    def encode(self, position: int, output: Any) -> Any:
        if _is_scalar_tensor(output):
            self.scalars.add(position)
            return keras.ops.reshape(output, (1,))
        if not python_values.is_python_value(output):
            return output
        seen = self.values.setdefault(position, [])
        if not seen or not python_values.same(seen[-1], output):
            seen.append(output)
        return keras.ops.full((1,), len(seen) - 1, dtype="int32")

    def decode(self, position: int, output: Any) -> Any:
        if position in self.values:
            codes = keras.ops.convert_to_numpy(output)
            values = [self.values[position][code] for code in codes]
            if all(value is None for value in values):
                return None
            output = np.array(values)
        elif position not in self.scalars:
            return output
        return output.reshape(()) if len(output) == 1 else output


def _is_scalar_tensor(output: Any) -> bool:
    # The TensorFlow backend already stacks these.
    return native.is_foreign and native.is_tensor(output) and output.ndim == 0


def _convert(convert: Function, outputs: Nest) -> Any:
    leaves = enumerate(keras.tree.flatten(outputs))
    return keras.tree.pack_sequence_as(outputs, [convert(*leaf) for leaf in leaves])


def _encode(model: Model, outputs: Nest) -> Any:
    if all(
        python_values.is_tensor(leaf) and not _is_scalar_tensor(leaf)
        for leaf in keras.tree.flatten(outputs)
    ):
        return outputs
    if _CODEBOOK not in model.__dict__:
        model.__dict__[_CODEBOOK] = _Codebook()
    return _convert(model.__dict__[_CODEBOOK].encode, python_values.plain(outputs))


@around
def encode_step(original: Function, model: Model, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    if type(model).predict_step is not keras.Model.predict_step:
        return result  # A subclass's own step decides what `predict` returns.
    return native.map_predictions(functools.partial(_encode, model), result)


@around
def decode_predictions(
    original: Function, model: Model, *args: Any, **kwargs: Any
) -> Any:
    outputs = original(model, *args, **kwargs)
    codebook = vars(model).get(_CODEBOOK)
    return outputs if codebook is None else _convert(codebook.decode, outputs)


@around
def decode_for_callbacks(
    original: Function, callbacks: Any, batch: int, logs: Any = None
) -> None:
    codebook = getattr(callbacks.model, _CODEBOOK, None)
    if codebook is not None and logs and "outputs" in logs:
        logs = {**logs, "outputs": _convert(codebook.decode, logs["outputs"])}
    original(callbacks, batch, logs)
