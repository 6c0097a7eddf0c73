"""What decides the next steps of `fit`, beside its data and the weights."""

import pickle
import random
import zlib
from typing import Any

import keras
import numpy as np

from keras_tfdata_patch._compat import fit_internals, keras_internals
from keras_tfdata_patch._core import tensors
from keras_tfdata_patch._core.aliases import Model
from keras_tfdata_patch._native import native


def get_random_states() -> dict[str, Any]:
    """Those of the process. An unseeded `Dropout` on PyTorch uses the backend's."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        native.name: native.get_random_state(),
    }


def set_random_states(states: dict[str, Any]) -> None:
    version, numbers, gauss = states["python"]
    random.setstate((version, tuple(numbers), gauss))
    np.random.set_state(states["numpy"])
    if native.name in states:  # A backup may be of another backend.
        native.set_random_state(states[native.name])


def _values(variables: list[keras.Variable]) -> list[Any]:
    return [tensors.to_numpy(native.value_of(variable)) for variable in variables]


def _assign(variables: list[keras.Variable], values: list[Any]) -> None:
    if len(variables) != len(values):
        raise ValueError(
            "The model has other metrics or random layers than when its backup was "
            "written. Make it as it was, or delete the backup to start anew."
        )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _generator_states(model: Model) -> list[keras.Variable]:
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]


def _names_of_state(callback: Any) -> list[str]:
    table = fit_internals.CALLBACK_STATE
    return " ".join(table[cls] for cls in table if isinstance(callback, cls)).split()


def has_state(callback: Any) -> bool:
    return bool(_names_of_state(callback))


def may_write(callback: Any) -> bool:
    """Whether it runs code that is not Keras's own."""
    is_theirs = not type(callback).__module__.startswith("keras.")
    return is_theirs or isinstance(callback, keras.callbacks.LambdaCallback)


def checksum(model: Model) -> int:
    """Of all variables and generators, to see whether a callback has changed one."""
    result = zlib.crc32(pickle.dumps(get_state(model, [])))
    for variable in (*model.weights, *getattr(model.optimizer, "variables", ())):
        result = zlib.crc32(_values([variable])[0].tobytes(), result)
    return result


def get_state(model: Model, callbacks: list[Any]) -> dict[str, Any]:
    shared = keras_internals.get_global_attribute("global_seed_generator")
    return {
        "generators": _values(_generator_states(model)),
        "global_generator": _values([shared.state] if shared else []),
        "metrics": _values(model.metrics_variables),
        "random": get_random_states(),
        "callbacks": [
            {name: getattr(callback, name) for name in _names_of_state(callback)}
            for callback in filter(has_state, callbacks)
        ],
    }


def build_metrics(model: Model, steps: Any, state: dict[str, Any]) -> None:
    """On TensorFlow, Keras leaves that to the first step."""
    if not native.is_foreign and len(model.metrics_variables) < len(state["metrics"]):
        spec = steps.data_adapter.get_tf_dataset().element_spec
        model._symbolic_build(data_batch=spec)


def set_state(model: Model, callbacks: list[Any], state: dict[str, Any]) -> None:
    _assign(_generator_states(model), state["generators"])
    for value in state["global_generator"]:
        keras_internals.global_seed_generator().state.assign(value)
    set_random_states(state["random"])
    stateful = list(filter(has_state, callbacks))
    for callback, values in zip(stateful, state["callbacks"], strict=False):
        if set(values) == set(_names_of_state(callback)):
            vars(callback).update(values)


def set_metrics(model: Model, state: dict[str, Any]) -> None:
    _assign(model.metrics_variables, state["metrics"])
