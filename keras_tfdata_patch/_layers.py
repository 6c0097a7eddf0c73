"""Runs a layer as TensorFlow, while the layer itself stays native."""

import functools
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch import (
    _arguments,
    _compat,
    _data_layer,
    _scope,
    _seeds,
    _staleness,
    _tensors,
    _variables,
)
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._scope import Mode, state

_ABSENT = object()
_NATIVE_ONLY = (keras.layers.JaxLayer, keras.layers.TorchModuleWrapper)

# The input shapes of layers that are built by being run, by `id` of the layer.
_build_after_call: dict[int, Any] = {}


def route_call(original: Function) -> Function:
    """`Layer.__call__`. It is on the native hot path, hence not `around`."""

    @functools.wraps(original)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or isinstance(args[0], _arguments.RAW_DATA):
            _arguments.check_positional(self, args)
        if state.mode is None or not _scope.routing():
            return original(self, *args, **kwargs)
        return _call_in_trace(original, self, args, kwargs)

    return call


def _is_symbolic_call(arguments: Any) -> bool:
    return any(isinstance(x, keras.KerasTensor) for x in _tensors.leaves(arguments))


def _call_in_trace(original: Function, layer: Any, args: Any, kwargs: Any) -> Any:
    if not _variables.must_leave_graph():
        return original(layer, *args, **kwargs)
    if _is_symbolic_call((args, kwargs)):
        with _scope.outside_graph():
            return original(layer, *args, **kwargs)
    if _can_run_once(layer, _tensors.leaves((args, kwargs))):
        try:
            with _scope.outside_graph(expects_no_draw=True):
                native = _tensors.map_leaves(_tensors.to_native, (args, kwargs))
                outputs = original(layer, *native[0], **native[1])
                _staleness.watch_folded_weights(layer)
                return outputs
        except _seeds.UnexpectedDraw:
            pass  # Its result must differ per element after all.
    return _call_as_tensorflow(original, layer, args, kwargs)


def _can_run_once(layer: Any, leaves: list[Any]) -> bool:
    if _compat.ON_TENSORFLOW or state.in_layer or state.mode is Mode.TENSORFLOW:
        return False
    # These use TensorFlow in a graph without us, and keep doing so.
    if isinstance(layer, _compat.KerasDataLayer) or hasattr(layer, "set_vocabulary"):
        return False
    return not any(
        _tensors.is_graph_value(leaf) or isinstance(leaf, keras.Variable)
        for leaf in leaves
    )


def _call_as_tensorflow(original: Function, layer: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(layer, _NATIVE_ONLY) and not _compat.ON_TENSORFLOW:
        raise TypeError(
            f"Layer '{layer.name}' is a `{type(layer).__name__}`, whose code only "
            f"the '{_compat.NATIVE}' backend can run, so it cannot take a "
            "`tf.data` element. Write it with `keras.ops` and Keras layers, or "
            "move it into the model."
        )
    _remember_attributes(layer)
    try:
        with (
            _scope.changed(in_layer=True, native_operators=_is_written_natively(layer)),
            _scope.pipeline_device(),
        ):
            outputs = original(layer, *args, **kwargs)
    finally:
        shape = _build_after_call.pop(id(layer), _ABSENT)
    if shape is not _ABSENT:
        with _scope.outside_graph():
            layer.build(shape)
    return outputs


def _is_written_natively(layer: Any) -> bool:
    # Layers that get graph tensors without us too must keep their results.
    if _compat.ON_TENSORFLOW or isinstance(layer, _compat.KerasDataLayer):
        return False
    return layer._convert_input_args or isinstance(layer, _data_layer.DataLayer)


def _remember_attributes(layer: Any) -> None:
    """Arranges that no graph tensor stays on `layer` when the trace ends."""
    if state.trace is None or id(layer) in state.trace.cleanups:
        return
    for part in layer._flatten_layers():
        if id(part) not in state.trace.cleanups:
            state.trace.cleanups[id(part)] = functools.partial(
                _drop_graph_tensors, part, dict(vars(part))
            )


def _drop_graph_tensors(layer: Any, before: dict[str, Any]) -> None:
    attributes = vars(layer)
    for name, value in list(attributes.items()):
        if not _holds_graph_tensor(value):
            continue
        if value is not before.get(name, _ABSENT):
            del attributes[name]
            if name in before:
                attributes[name] = before[name]
        elif isinstance(value, list):
            value[:] = [item for item in value if not _holds_graph_tensor(item)]
        elif isinstance(value, dict):
            for key in [key for key in value if _holds_graph_tensor(value[key])]:
                del value[key]
    _staleness.watch_adapted_state(layer)


def _holds_graph_tensor(value: Any) -> bool:
    # Not `tf.nest`, which fails on a dictionary whose keys cannot be sorted.
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_graph_tensor, value))
    return _tensors.is_symbolic(value)


@around
def build_natively(original: Function, layer: Any, call_spec: Any) -> Any:
    if layer.built or not (_variables.must_leave_graph() or state.expects_no_draw):
        return original(layer, call_spec)
    if _scope.routing() and _compat.is_default(layer.build):
        # Keras would run `call` natively to build the sublayers. Running it on
        # the graph tensors builds them too, and also works on strings.
        shapes = _compat.get_shapes_dict(call_spec).values()
        _build_after_call[id(layer)] = next(iter(shapes), None)
        return None
    with _scope.outside_graph(), _scope.changed(building=True):
        return original(layer, call_spec)


@around
def call_data_layer(original: Function, layer: Any, inputs: Any, **kwargs: Any) -> Any:
    """Keras's `DataLayer.__call__`, without casting labels or switching state."""
    if not _scope.routing():
        forced_native = state.mode is Mode.NATIVE and not tf.executing_eagerly()
        if forced_native and not any(
            map(_tensors.is_symbolic, _tensors.leaves(inputs))
        ):
            with _scope.outside_graph():
                return original(layer, inputs, **kwargs)
        return original(layer, inputs, **kwargs)
    if not _is_symbolic_call(inputs):
        with _scope.pipeline_device():
            inputs = _prepare_inputs(layer, inputs)
    with _scope.changed(in_keras_data_layer=True):
        return super(_compat.KerasDataLayer, layer).__call__(inputs, **kwargs)


def _prepare_inputs(layer: Any, inputs: Any) -> Any:
    def cast(value: Any) -> Any:
        if tf.is_tensor(value) and value.dtype == tf.string:
            return value
        with _scope.changed(mode=Mode.TENSORFLOW):
            return keras.ops.convert_to_tensor(value, dtype=layer.compute_dtype)

    # A copy, because image layers write their results into the dictionary.
    inputs = keras.tree.map_structure(_tensors.to_tensorflow, inputs)
    if isinstance(layer, _compat.ImageLayer):
        if _scope.state.eager and not _scope.in_pipeline():
            return inputs
        # Pipelines rely on float images, even from layers that would keep uint8.
        if isinstance(inputs, dict):
            return {**inputs, "images": cast(inputs["images"])}
        return cast(inputs)
    keras_class = next(c for c in type(layer).__mro__ if c.__module__[:6] == "keras.")
    if keras_class is _compat.KerasDataLayer:
        # Another project's layer, which was written for inputs that are cast.
        return keras.tree.map_structure(cast, inputs)
    return inputs
