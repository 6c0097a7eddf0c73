"""Layers that make another range of a single `factor` than they document."""

from typing import Any

from keras_tfdata_patch._aliases import Layer
from keras_tfdata_patch._fixes.layers.methods import StandIn, is_one_of
from keras_tfdata_patch._fixes.registry import note_mend
from keras_tfdata_patch._patching import Function, around

#: They keep `0.2` as a pair from their lowest bound, which loses what was meant.
_FORGET_NUMBER = ("keras.layers:RandomContrast", "keras.layers:RandomPosterization")


@around(_FORGET_NUMBER, "_set_factor")
def _keep_number(original: Function, layer: Layer, factor: Any) -> None:
    """Keras stores `factor` as a pair, and forgets that it was given one number."""
    original(layer, factor)
    vars(layer)["_tfdata_factor"] = factor


def _single_number(layer: Layer) -> float | None:
    """Returns the `factor` that the layer was given, if that was one number."""
    given = getattr(layer, "_tfdata_factor", None)
    if given is None and layer._auto_config:  # It was made before the import.
        given = layer._auto_config.config.get("factor")
    return given if given == layer.factor[1] else None


@around(_FORGET_NUMBER, "get_config")
def _get_config(original: Function, layer: Layer) -> dict[str, Any]:
    """A layer made from the config would get the pair, and so another range."""
    number = _single_number(layer)
    return original(layer) | ({} if number is None else {"factor": number})


def with_documented_range(layer: Layer) -> Any:
    if is_one_of(layer, "RandomColorDegeneration RandomSaturation"):
        factor = tuple(max(end, 0) for end in layer.factor)
    elif is_one_of(layer, "RandomContrast RandomPosterization"):
        number = _single_number(layer)
        factor = tuple(layer.factor) if number is None else (number, number)
    else:
        return layer
    if factor == tuple(layer.factor):
        return layer
    fault = f"It takes its `factor` for {tuple(layer.factor)}, and documents {factor}."
    note_mend(layer.__class__.__name__, fault)
    return StandIn(layer, factor=factor)
