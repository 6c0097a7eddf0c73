"""Warns when a pipeline holds a copy of something that has since changed."""

import hashlib
import warnings
import weakref
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core import context, tensors
from keras_tfdata_patch._core.aliases import Layer
from keras_tfdata_patch._core.context import Topic
from keras_tfdata_patch._native import native
from keras_tfdata_patch._native.base import NativeTensor
from keras_tfdata_patch._weights import mirrors


def _warn_once_changed(
    has_changed: Callable[[], bool], copied: str, message: str
) -> None:
    warned = False
    context.note(Topic.FROZEN, f"{copied}. A later change gives a warning")

    def check() -> None:
        nonlocal warned
        if not warned and has_changed():
            warnings.warn(message, stacklevel=2)
            warned = True

    if innermost := context.current().trace:
        for trace in innermost.and_parents():
            trace.staleness_checks.append(check)


def watch_adapted_state(layer: Layer) -> None:
    """Watches the vocabulary or the bins that the graph takes from `layer`."""
    if not (hasattr(layer, "finalize_state") or hasattr(layer, "set_vocabulary")):
        return
    copied = {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, tf.lookup.StaticHashTable)
        or (isinstance(value, list | np.ndarray) and not name.startswith("_"))
    }
    if not copied or isinstance(layer, keras.layers.Normalization):
        return  # That one is followed.
    reference = weakref.ref(layer)

    def has_changed() -> bool:
        current = reference()
        return current is not None and any(
            vars(current).get(name) is not value for name, value in copied.items()
        )

    _warn_once_changed(
        has_changed,
        f"the vocabulary or the bins of {layer.name}",
        f"Layer '{layer.name}' was adapted or given a new vocabulary after a "
        "`tf.data` function was traced with it. The dataset still uses the old "
        "state. Call `Dataset.map` again after `adapt()` or `set_vocabulary()`.",
    )


def _digest(tensor: NativeTensor) -> bytes:
    """Shows the writes that a `Version` misses."""
    if not native.hides_writes or native.needs_all_ranks(tensor):
        return b""
    return hashlib.blake2b(tensors.to_numpy(tensor).tobytes()).digest()


def watch_folded_weights(layer: Layer) -> None:
    """Watches the weights of a layer whose output has become a constant."""
    seen = [
        (weakref.ref(weight), mirrors.Version(weight._value), _digest(weight._value))
        for weight in layer.weights
        if native.is_tensor(weight._value)
    ]

    def has_changed() -> bool:
        return any(
            not version.matches(now) or digest != _digest(now)
            for weight, version, digest in seen
            if (now := getattr(weight(), "_value", None)) is not None
        )

    if not seen:
        return
    _warn_once_changed(
        has_changed,
        f"the output of {layer.name}, which was called on constants only",
        f"The weights of layer '{layer.name}' have changed, but a `tf.data` "
        "function called it on constants only, so the dataset keeps its old "
        "output. To follow the weights, make that call inside "
        "`keras_tfdata_patch.tensorflow_scope()`.",
    )
