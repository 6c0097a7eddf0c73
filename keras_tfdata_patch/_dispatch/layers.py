"""Runs a layer as TensorFlow, while the layer itself stays native."""

import contextlib
import copy
import functools
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch import _older_keras
from keras_tfdata_patch._aliases import Layer
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import (
    context,
    errors,
    layer_attributes,
    scopes,
    tensors,
)
from keras_tfdata_patch._dispatch.context import LayerKind, Mode, NativeCall
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around, replacing
from keras_tfdata_patch._tracebacks import hide_own_frames

_ABSENT = object()
_NATIVE_ONLY = (keras.layers.JaxLayer, keras.layers.TorchModuleWrapper)

# The input shapes of layers that are built by being run, by `id` of the layer.
_build_after_call: dict[int, Any] = {}


class UnexpectedDraw(BaseException):
    """Stops a native call that draws. Keras would rewrite an `Exception`."""


@replacing("keras:Layer", "__call__")
def route_call(original: Function) -> Function:
    """A layer must run on the side that its inputs belong to."""

    @functools.wraps(original)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if context.thread.context.mode is None or not context.routing():
            return original(self, *args, **kwargs)
        try:
            return _call_in_trace(original, self, args, kwargs)
        except Exception as error:
            hide_own_frames(error)
            raise

    return call


def kind_of(layer: Layer) -> LayerKind:
    if isinstance(layer, _NATIVE_ONLY) and native.is_foreign:
        return LayerKind.NATIVE_ONLY
    if isinstance(layer, keras_internals.KerasDataLayer):
        return LayerKind.PREPROCESSING
    if hasattr(layer, "set_vocabulary"):
        return LayerKind.LOOKUP
    return LayerKind.ORDINARY


def is_built_in(layer: Layer) -> bool:
    """Whether the `call` of `layer` is Keras's own."""
    author = next(cls for cls in type(layer).__mro__ if "call" in vars(cls))
    return author.__module__.startswith("keras.")


def runs_user_code(layer: Layer) -> bool:
    return isinstance(layer, keras.layers.Lambda) or not is_built_in(layer)


def _call_in_trace(original: Function, layer: Layer, args: Any, kwargs: Any) -> Any:
    if not context.in_non_native_graph():
        return original(layer, *args, **kwargs)
    if tensors.has_keras_tensor((args, kwargs)):
        with scopes.outside_graph():
            return original(layer, *args, **kwargs)
    if _can_run_once(kind_of(layer), tensors.leaves((args, kwargs))):
        # If it draws, its result must differ per element after all.
        with contextlib.suppress(UnexpectedDraw):
            return _call_on_constants(original, layer, args, kwargs)
    with scopes.pipeline_device():
        return call_as_tensorflow(original, layer, args, kwargs)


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


def _call_on_constants(original: Function, layer: Layer, args: Any, kwargs: Any) -> Any:
    """Calls a layer on constants: natively and once, unless that reads a weight."""
    traces = context.open_traces()
    cleanups = traces[0].cleanups if traces else {}
    before = set(cleanups)
    with scopes.outside_graph(NativeCall.RUN_ONCE):
        given = tensors.map_leaves(tensors.to_native, (args, kwargs))
        outputs = original(layer, *given[0], **given[1])
    # Each read has left a cleanup, which makes a change of that weight an error.
    reads = cleanups.keys() - before
    if reads and not any(each.needs_constants for each in traces):
        with contextlib.suppress(Exception):  # If its code is native, they stay.
            outputs = call_as_tensorflow(original, layer, args, kwargs)
            for key in reads:
                del cleanups[key]
            for each in traces:
                each.follows_constants = True
    return outputs


def call_as_tensorflow(call: Function, layer: Layer, args: Any, kwargs: Any) -> Any:
    """Runs Keras's `call`, which is `Layer.__call__`, on graph tensors."""
    kind = kind_of(layer)
    if kind is LayerKind.NATIVE_ONLY:
        raise TypeError(
            f"Layer '{layer.name}' is a `{type(layer).__name__}`, whose code only "
            f"the '{native.name}' backend can run, so it cannot take a "
            "`tf.data` element. Write it with `keras.ops` and Keras layers, or "
            "move it into the model."
        )
    layer_attributes.remember(layer)
    context.note_keras_call(type(layer).__name__)
    # The TensorFlow backend opens one by itself.
    scope = scopes.named(layer.name) if native.is_foreign else contextlib.nullcontext()
    try:
        with context.changed(layer=kind), scope:
            outputs = call(layer, *args, **kwargs)
    finally:
        shape = _build_after_call.pop(id(layer), _ABSENT)
    if shape is not _ABSENT:
        with scopes.outside_graph():
            layer.build(shape)
    return outputs


@around("keras:Layer", "_maybe_build", while_tracing=True)
def build_natively(original: Function, layer: Layer, call_spec: Any) -> Any:
    """A layer that is built in a trace must still train natively."""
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
    count = len(layer._layers)
    try:
        with scopes.outside_graph(NativeCall.BUILD):
            return original(layer, call_spec)
    except Exception:
        if isinstance(layer, keras.Sequential) and len(layer._layers) > count:
            layer._layers.pop(0)  # Its new `InputLayer` would refuse any other shape.
        # It infers shapes by tracing its layers, which a Python `if` defeats. It can
        # also just run them, and then any other error comes up again.
        is_sequential = context.routing() and isinstance(layer, keras.Sequential)
        if not (is_sequential and any(map(runs_user_code, layer._flatten_layers()))):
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


@around("keras.utils:FeatureSpace", "_check_if_built", when=context.routing)
def finish_building_natively(original: Function, space: Layer) -> Any:
    """A reloaded `FeatureSpace` makes its encoders in its first call, in the graph."""
    with scopes.outside_graph(NativeCall.BUILD):
        return original(space)


@around(_older_keras.DATA_LAYER, "__call__", while_tracing=True, replaces=True)
def call_preprocessing_layer(
    original: Function, layer: Layer, inputs: Any, **kwargs: Any
) -> Any:
    """Keras's `DataLayer` casts ids, labels and masks, and switches shared state."""
    if not context.routing():
        forced_native = (
            context.current().mode is Mode.NATIVE and not tf.executing_eagerly()
        )
        if forced_native and not any(map(tensors.is_symbolic, tensors.leaves(inputs))):
            with scopes.outside_graph():
                return original(layer, inputs, **kwargs)
        return original(layer, inputs, **kwargs)
    if not tensors.has_keras_tensor(inputs):
        with scopes.pipeline_device():
            inputs = convert_inputs(layer, inputs)
    return super(keras_internals.KerasDataLayer, layer).__call__(inputs, **kwargs)


def convert_inputs(layer: Layer, inputs: Any) -> Any:
    # A copy, because image layers write their results into the dictionary.
    return keras.tree.map_structure(tensors.to_tensorflow, inputs)
