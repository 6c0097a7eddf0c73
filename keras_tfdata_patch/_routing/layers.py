"""Runs a layer as TensorFlow, while the layer itself stays native."""

import copy
import functools
from typing import Any

import keras

from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._core import context, dtypes, errors, scopes, tensors
from keras_tfdata_patch._core.aliases import Layer
from keras_tfdata_patch._core.context import LayerKind, Mode, NativeCall
from keras_tfdata_patch._fixes.layers import precision
from keras_tfdata_patch._fixes.sequences import ragged_layers
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._random import seeds
from keras_tfdata_patch._routing import (
    autograph,
    constants,
    counterparts,
    layer_attributes,
)

_ABSENT = object()
_NATIVE_ONLY = (keras.layers.JaxLayer, keras.layers.TorchModuleWrapper)

# The input shapes of layers that are built by being run, by `id` of the layer.
_build_after_call: dict[int, Any] = {}


def route_call(original: Function) -> Function:
    """`Layer.__call__`. It is on the native hot path, hence not `around`."""

    @functools.wraps(original)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if context.thread.context.mode is None or not context.routing():
            return original(self, *args, **kwargs)
        return _call_in_trace(original, self, args, kwargs)

    return call


def _kind_of(layer: Layer) -> LayerKind:
    if isinstance(layer, _NATIVE_ONLY) and native.is_foreign:
        return LayerKind.NATIVE_ONLY
    if isinstance(layer, keras_internals.KerasDataLayer):
        return LayerKind.PREPROCESSING
    if hasattr(layer, "set_vocabulary"):
        return LayerKind.LOOKUP
    return LayerKind.ORDINARY


def _call_in_trace(original: Function, layer: Layer, args: Any, kwargs: Any) -> Any:
    if not context.in_non_native_graph():
        return original(layer, *args, **kwargs)
    if tensors.has_keras_tensor((args, kwargs)):
        with scopes.outside_graph():
            return original(layer, *args, **kwargs)
    kind = _kind_of(layer)
    if _can_run_once(kind, tensors.leaves((args, kwargs))):
        in_graph = functools.partial(_call_as_tensorflow, original, layer, kind)
        try:
            return constants.call_layer(original, in_graph, layer, args, kwargs)
        except seeds.UnexpectedDraw:
            pass  # Its result must differ per element after all.
    run = functools.partial(_call_as_tensorflow, original, layer, kind)
    with scopes.pipeline_device():
        return ragged_layers.call(run, layer, args, kwargs)


def _can_run_once(kind: LayerKind, leaves: list[Any]) -> bool:
    now = context.current()
    if not native.is_foreign or now.layer is not None or now.mode is Mode.TENSORFLOW:
        return False
    if kind in (LayerKind.PREPROCESSING, LayerKind.LOOKUP):
        return False  # These use TensorFlow in a graph without us, and keep doing so.
    return not any(
        tensors.is_graph_value(leaf) or isinstance(leaf, keras.Variable)
        for leaf in leaves
    )


def _converts_inputs(layer: Layer) -> bool:
    """If not, it takes graph tensors without us too, and keeps those dtypes."""
    return layer._convert_input_args or hasattr(layer, "_tfdata_places_inputs")


def _call_as_tensorflow(
    original: Function, layer: Layer, kind: LayerKind, args: Any, kwargs: Any
) -> Any:
    if kind is LayerKind.NATIVE_ONLY:
        raise TypeError(
            f"Layer '{layer.name}' is a `{type(layer).__name__}`, whose code only "
            f"the '{native.name}' backend can run, so it cannot take a "
            "`tf.data` element. Write it with `keras.ops` and Keras layers, or "
            "move it into the model."
        )
    layer_attributes.remember(layer)
    context.note_keras_call()
    try:
        with (
            context.changed(layer=kind),
            dtypes.within(layer),
            precision.sparing_annotations(layer, args, kwargs),
        ):
            outputs = original(layer, *args, **kwargs)
            if kind is LayerKind.ORDINARY and _converts_inputs(layer):
                outputs = counterparts.as_in_eager_call(outputs)
    finally:
        shape = _build_after_call.pop(id(layer), _ABSENT)
    if shape is not _ABSENT:
        with scopes.outside_graph():
            layer.build(shape)
    return outputs


@around
def build_natively(original: Function, layer: Layer, call_spec: Any) -> Any:
    runs_once = context.current().native_call is NativeCall.RUN_ONCE
    if layer.built or not (context.in_non_native_graph() or runs_once):
        return original(layer, call_spec)
    if any(map(_has_unknown_rank, tensors.leaves(call_spec.tensor_arguments_dict))):
        return _build_without_shapes(original, layer, call_spec)
    if context.routing() and keras_internals.is_default(layer.build):
        # Keras would run `call` natively to build the sublayers. Running it on
        # the graph tensors builds them too, and also works on strings.
        shapes = keras_internals.get_shapes_dict(call_spec).values()
        _build_after_call[id(layer)] = next(iter(shapes), None)
        return None
    try:
        with scopes.outside_graph(NativeCall.BUILD):
            return original(layer, call_spec)
    except Exception:
        # It infers shapes by tracing its layers, which a Python `if` defeats. It can
        # also just run them, and then any other error comes up again.
        is_sequential = context.routing() and isinstance(layer, keras.Sequential)
        if not (
            is_sequential and any(map(autograph.can_convert, layer._flatten_layers()))
        ):
            raise


def _has_unknown_rank(x: Any) -> bool:
    return tensors.is_symbolic(x) and x.shape.rank is None


def _build_without_shapes(original: Function, layer: Layer, call_spec: Any) -> None:
    """Gives `build` a `None`, as plain Keras does for tensors that it does not know."""
    if keras_internals.is_default(layer.build):
        _build_after_call[id(layer)] = None
        return
    refusal = f"Layer '{layer.name}' cannot be built without the shape of its input"
    if isinstance(layer, keras.layers.Normalization):
        # It would count as built, with no mean and no variance.
        raise errors.for_unknown_rank(f"{refusal}.")
    call_spec = copy.copy(call_spec)
    call_spec.tensor_arguments_dict = {}
    try:
        with scopes.outside_graph(NativeCall.BUILD):
            original(layer, call_spec)
    except (TypeError, ValueError) as error:
        raise errors.for_unknown_rank(f"{refusal}: {error}") from error


@around
def finish_building_natively(original: Function, space: Layer) -> Any:
    if not context.routing():
        return original(space)
    with scopes.outside_graph(NativeCall.BUILD):
        return original(space)
