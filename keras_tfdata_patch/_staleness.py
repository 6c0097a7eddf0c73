"""Warns when a pipeline holds a copy of something that has since changed."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch import _compat, _mirrors, _scope


def _warn_once_changed(has_changed: Callable[[], bool], message: str) -> None:
    warned = False

    def check() -> None:
        nonlocal warned
        if not warned and has_changed():
            warnings.warn(message, stacklevel=2)
            warned = True

    trace = _scope.state.trace
    while trace is not None:
        trace.staleness_checks.append(check)
        trace = trace.parent


def watch_adapted_state(layer: Any) -> None:
    """Watches the vocabulary or the bins that the graph takes from `layer`."""
    if not (hasattr(layer, "finalize_state") or hasattr(layer, "set_vocabulary")):
        return
    copied = {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, tf.lookup.StaticHashTable)
        or (isinstance(value, list | np.ndarray) and not name.startswith("_"))
    }
    reference = weakref.ref(layer)

    def has_changed() -> bool:
        current = reference()
        return current is not None and any(
            vars(current).get(name) is not value for name, value in copied.items()
        )

    _warn_once_changed(
        has_changed,
        f"Layer '{layer.name}' was adapted or given a new vocabulary after a "
        "`tf.data` function was traced with it. The dataset still uses the old "
        "state. Call `Dataset.map` again after `adapt()` or `set_vocabulary()`.",
    )


def watch_folded_weights(layer: Any) -> None:
    """Watches the weights of a layer whose output has become a constant."""
    versions = [
        (weakref.ref(weight), _mirrors.Version(weight._value))
        for weight in layer.weights
        if _compat.native_is_tensor(weight._value)
    ]

    def has_changed() -> bool:
        values = [(getattr(ref(), "_value", None), seen) for ref, seen in versions]
        return any(now is not None and not seen.matches(now) for now, seen in values)

    _warn_once_changed(
        has_changed,
        f"The weights of layer '{layer.name}' have changed, but a `tf.data` "
        "function called it on constants only, so the dataset keeps its old "
        "output. To follow the weights, make that call inside "
        "`keras_tfdata_patch.tensorflow_scope()`.",
    )
