"""Runs one of Keras's methods with some of the layer's other methods replaced."""

from typing import Any

from keras_tfdata_patch._core.aliases import Layer


class StandIn:
    """A `self` for one call. The layer itself is shared with other threads."""

    def __init__(self, layer: Layer, **replacements: Any) -> None:
        vars(self).update(replacements, _layer=layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(vars(self)["_layer"])  # Keras's errors name it.
