"""Makes the rows that replace a method of Keras's image layers in a graph."""

import dataclasses
import functools
from typing import Any

import keras

from keras_tfdata_patch import _known_code
from keras_tfdata_patch._aliases import Layer, Nest, TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.registry import note_mend
from keras_tfdata_patch._patching import Function, Patch, around


def images_of(data: Nest) -> TensorLike:
    return data["images"] if isinstance(data, dict) else data


def is_one_of(layer: Layer, names: str) -> bool:
    return isinstance(layer, tuple(getattr(keras.layers, x, ()) for x in names.split()))


def method_patch(
    layers: str,
    method: str | tuple[str, ...],
    fix: Function,
    reason: str,
    like_eager: bool = False,
    needed: bool = True,
    in_data_layers: bool = False,
) -> Patch:
    """A row that calls `fix(original, layer, ...)` in place of the method.

    Args:
        layers: Names in `keras.layers`, separated by spaces.
        method: The name of the method, or of several.
        fix: What runs in a graph. If it never calls Keras's method, it names that
            `_`. Elsewhere the method stays Keras's own.
        reason: Keras's fault. `assert_matches_eager` quotes it.
        like_eager: The fix changes no result of the eager call.
        needed: False if this release of Keras can do without it.
        in_data_layers: The fix uses only `keras.ops`, and also runs natively inside
            a `DataLayer`, unless `samples` has marked the layer `has_native_boxes`.
    """

    @functools.wraps(fix)
    def in_graph(original: Function, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        is_native_use = in_data_layers and context.thread.in_data_layer
        is_native_use = is_native_use and not hasattr(layer, "has_native_boxes")
        if not (is_native_use or context.in_non_native_graph()):
            return original(layer, *args, **kwargs)
        if not like_eager:
            note_mend(layer.__class__.__name__, reason)
        return fix(original, layer, *args, **kwargs)

    owners = tuple(f"keras.layers:{name}" for name in layers.split())
    row = Patch(
        owners, method, around(in_graph), reason, while_tracing=not in_data_layers
    )
    return dataclasses.replace(row, replaces=_known_code.replaces(fix), needed=needed)
