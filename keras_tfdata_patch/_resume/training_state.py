"""What decides the next steps of `fit`, beside its data and the weights."""

import random
import zlib
from typing import Any

import keras
import numpy as np

from keras_tfdata_patch._aliases import Model
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._resume import internals


def get_random_states() -> dict[str, Any]:
    """Returns the random states of Python, NumPy and the backend."""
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


def _assign(variables: list[keras.Variable], values: list[Any]) -> bool:
    """Assigns all values, or none if the model has been given other variables."""
    if [tuple(x.shape) for x in variables] != list(map(np.shape, values)):
        return False
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return True


def _generator_states(model: Model) -> list[keras.Variable]:
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]


def _names_of_state(callback: Any) -> list[str]:
    table = internals.CALLBACK_STATE
    return " ".join(table[cls] for cls in table if isinstance(callback, cls)).split()


def has_state(callback: Any) -> bool:
    return bool(_names_of_state(callback))


def may_write(callback: Any) -> bool:
    """Whether it runs code that is not Keras's own."""
    is_theirs = not type(callback).__module__.startswith("keras.")
    return is_theirs or isinstance(callback, keras.callbacks.LambdaCallback)


def checksum(model: Model) -> int:
    """Returns a number that changes with any weight, and with the learning rate."""
    if native.process_count() > 1:  # Reading a weight may wait for all processes.
        return 0
    scalars = [x for x in getattr(model.optimizer, "variables", ()) if not x.shape]
    result = 0
    for variable in (*model.weights, *scalars):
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


def set_state(model: Model, callbacks: list[Any], state: dict[str, Any]) -> bool:
    """Restores all but the metrics. Returns whether the model's generators fitted."""
    for value in state["global_generator"]:
        keras_internals.global_seed_generator().state.assign(value)
    set_random_states(state["random"])
    stateful = list(filter(has_state, callbacks))
    for callback, values in zip(stateful, state["callbacks"], strict=False):
        if set(values) == set(_names_of_state(callback)):
            vars(callback).update(values)
    return _assign(_generator_states(model), state["generators"])


def set_metrics(model: Model, steps: Any, state: dict[str, Any]) -> None:
    # On TensorFlow, Keras leaves it to the first step to build them.
    if not native.is_foreign and len(model.metrics_variables) < len(state["metrics"]):
        with model.distribute_strategy.scope():
            spec = steps.data_adapter.get_tf_dataset().element_spec
            model._symbolic_build(data_batch=spec)
    _assign(model.metrics_variables, state["metrics"])
