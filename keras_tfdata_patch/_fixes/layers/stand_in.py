"""Runs one of Keras's methods with some of the layer's attributes replaced."""

import inspect
import types
from typing import Any

from keras_tfdata_patch._aliases import Layer


class StandIn:
    """A `self` for one call. The layer itself is shared with other threads."""

    def __init__(self, layer: Layer, **replacements: Any) -> None:
        vars(self).update(replacements, _layer=layer)

    def __getattr__(self, name: str) -> Any:
        layer = vars(self)["_layer"]
        value = getattr(layer, name)
        if inspect.ismethod(value) and value.__self__ is layer:
            return types.MethodType(value.__func__, self)
        return value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return vars(self)["_layer"].__class__  # For `super()`, and Keras's errors.
