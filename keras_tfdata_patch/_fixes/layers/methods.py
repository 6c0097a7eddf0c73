"""Decorators and helpers for fixing the methods of Keras's layers."""

import functools
import inspect
import types
from typing import Any

import keras

from keras_tfdata_patch._aliases import Layer, Nest, TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.registry import note_mend, patches
from keras_tfdata_patch._graph_helpers import arguments_of
from keras_tfdata_patch._patching import Decorator, Function, reason_of

#: The method in which an image layer draws its transformation.
DRAW = "get_random_transformation"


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


def images_of(data: Nest) -> TensorLike:
    return data["images"] if isinstance(data, dict) else data


def is_one_of(layer: Layer, names: str) -> bool:
    return isinstance(layer, tuple(getattr(keras.layers, x, ()) for x in names.split()))


def fixes_method(
    layers: str,
    method: str,
    like_eager: bool = False,
    in_data_layers: bool = False,
    **options: Any,
) -> Decorator:
    """Registers `fix(original, layer, ...)` to run in place of `method` in a graph.

    Args:
        layers: Names in `keras.layers`, separated by spaces. This Keras may lack some.
        method: The name of the method.
        like_eager: The fix changes no result of the eager call. Otherwise
            `assert_matches_eager` quotes its docstring.
        in_data_layers: The fix uses only `keras.ops`, and also runs natively inside
            a `DataLayer`, unless `samples` has marked the layer `has_native_boxes`.
        **options: Those of `Patch`.
    """
    names = [name for name in layers.split() if hasattr(keras.layers, name)]
    owners = tuple(f"keras.layers:{name}" for name in names)
    options = {"needed": bool(names), "while_tracing": not in_data_layers} | options

    def register(fix: Function) -> Function:
        fault = reason_of(fix)

        @patches(owners, method, when=None, **options)
        @functools.wraps(fix)
        def call(original: Function, layer: Layer, *args: Any, **kwargs: Any) -> Any:
            is_native_use = in_data_layers and context.thread.in_data_layer
            is_native_use = is_native_use and not hasattr(layer, "has_native_boxes")
            if not (is_native_use or context.in_non_native_graph()):
                return original(layer, *args, **kwargs)
            if not like_eager:
                note_mend(layer.__class__.__name__, fault)
            return fix(original, layer, *args, **kwargs)

        return fix

    return register


def transforms(
    layers: str, entry: str, at_inference: bool = False, **options: Any
) -> Decorator:
    """Registers `fix(layer, x, transformation)` as `transform_<entry>` of image layers.

    Where a layer does not train, or has drawn nothing, `x` stays as it is. With
    `at_inference` the fix is always called, and takes `training` too.
    """

    def register(fix: Function) -> Function:
        def replace(original: Function, *args: Any, **kwargs: Any) -> Any:
            layer, x, drawn, training = arguments_of(original, *args, **kwargs).values()
            if at_inference:
                return fix(layer, x, drawn, training)
            return fix(layer, x, drawn) if training and drawn is not None else x

        replace.__doc__ = fix.__doc__
        fixes_method(layers, f"transform_{entry}", replaces=True, **options)(replace)
        return fix

    return register
