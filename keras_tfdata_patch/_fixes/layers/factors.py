"""Layers that make another range of a single `factor` than they document."""

from typing import Any

from keras_tfdata_patch._aliases import Layer
from keras_tfdata_patch._fixes.layers.methods import is_one_of
from keras_tfdata_patch._fixes.layers.stand_in import StandIn
from keras_tfdata_patch._fixes.registry import note_mend


def _documented_range(layer: Layer) -> tuple[Any, Any]:
    low, high = layer.factor
    if is_one_of(layer, "RandomColorDegeneration RandomSaturation"):
        return max(low, 0), max(high, 0)
    # Only the constructor's arguments tell `0.2` from `(0, 0.2)`.
    given = layer._auto_config.config.get("factor") if layer._auto_config else None
    return (high, high) if given == high else (low, high)


def with_documented_range(layer: Layer) -> Any:
    names = "RandomColorDegeneration RandomContrast RandomPosterization"
    if not is_one_of(layer, f"{names} RandomSaturation"):
        return layer
    factor = _documented_range(layer)
    if factor == tuple(layer.factor):
        return layer
    fault = f"It takes its `factor` for {tuple(layer.factor)}, and documents {factor}."
    note_mend(layer.__class__.__name__, fault)
    return StandIn(layer, factor=factor)
