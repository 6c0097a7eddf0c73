"""Variables stay native. A graph may read them, and may not write them."""

import functools
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch import _compat, _mirrors, _scope, _tensors
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._scope import Mode, state


def must_leave_graph() -> bool:
    """Whether objects made here have to be moved out of the current trace."""
    return _scope.routing() and (not _compat.ON_TENSORFLOW or _scope.in_pipeline())


@around
def create_natively(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    if not must_leave_graph():
        return original(self, *args, **kwargs)
    args, kwargs = _tensors.map_leaves(_initial_value, (args, kwargs))
    with _scope.outside_graph():
        original(self, *args, **kwargs)


def _initial_value(value: Any) -> Any:
    if not tf.is_symbolic_tensor(value):
        return value if _compat.ON_TENSORFLOW else _tensors.to_native(value)
    constant = tf.get_static_value(value)
    if constant is None:
        raise ValueError(
            "Cannot create a variable from a graph tensor inside a `tf.data` "
            "function or `tf.function`: the variable is created once, before any "
            "element exists. Use the tensor itself, or `Dataset.scan` for state."
        )
    return constant


def read_mirror(original: property) -> property:
    """`Variable.value`, read from the mirror when it is wanted in a graph."""

    def value(variable: Any) -> Any:
        if not _scope.routing():
            return original.__get__(variable)
        scope = _compat.get_stateless_scope()
        tensor = None if scope is None else scope.get_current_value(variable)
        native = functools.partial(_mirrors.native_value, variable)
        if tensor is None and (state.eager or variable._initializer is not None):
            with _scope.changed(mode=Mode.NATIVE):
                tensor = native()
        if tensor is None:
            with _scope.pipeline_device():
                tensor = _mirrors.read(variable, "_value", native)
        return variable._maybe_autocast(_tensors.to_tensorflow(tensor))

    return property(value, doc=original.__doc__)


@around
def read_natively(original: Function, variable: Any, *args: Any, **kwargs: Any) -> Any:
    with _scope.changed(mode=Mode.NATIVE):
        return original(variable, *args, **kwargs)


def outrank_numpy(_: None) -> property:
    """Makes `array * variable` call `Variable.__rmul__`, in a trace."""

    def priority(variable: Any) -> int:
        if not _scope.routing():
            raise AttributeError("__array_priority__")
        return 100

    return property(priority)


def guard_assign(original: Function) -> Function:
    """`Variable.assign`, which refuses graph values and updates the mirror."""
    mirrors = _mirrors.mirrors

    @functools.wraps(original)
    def assign(self: Any, value: Any) -> Any:
        if state.mode is not None and _scope.routing():
            return _assign_in_trace(assign, self, value)
        result = original(self, value)
        # A compiled step cannot call TensorFlow. The next epoch catches up.
        if not _compat.is_compiling() and (mirror := mirrors.get((id(self), "_value"))):
            mirror.refresh()
        return result

    return assign


def _assign_in_trace(assign: Function, variable: Any, value: Any) -> Any:
    scope = _compat.get_stateless_scope()
    if scope is not None:  # It only records the value.
        value = keras.ops.convert_to_tensor(value, dtype=variable._dtype)
        tf.TensorShape(variable.shape).assert_is_compatible_with(tuple(value.shape))
        scope.add_update((variable, value))
        return value
    if not state.eager and any(
        _tensors.is_graph_value(leaf) or isinstance(leaf, keras.Variable)
        for leaf in _tensors.leaves(value)
    ):
        raise ValueError(
            f"Cannot update variable '{variable.path}' inside a `tf.data` function "
            f"or `tf.function`. It belongs to the '{_compat.NATIVE}' backend, so "
            "the graph has only a read-only copy. If a layer such as "
            "`BatchNormalization` updates it, call the layer with "
            "`training=False`. Otherwise move the update into the model or a "
            "callback, or carry the state with `Dataset.scan`."
        )
    with _scope.changed(mode=Mode.NATIVE):
        return assign(variable, _tensors.map_leaves(_tensors.to_native, value))


@around
def follow_adapted_state(original: Function, layer: Any, weight: Any) -> Any:
    """Mirrors a tensor that `adapt()` replaces, such as `Normalization.mean`."""
    if must_leave_graph() and not state.eager and _compat.native_is_tensor(weight):
        for name, value in vars(layer).items():
            is_constant = not isinstance(value, keras.Variable | tf.Variable)
            if value is weight and is_constant and not _tensors.is_symbolic(value):
                return _mirrors.read(layer, name, lambda: weight)
    return original(layer, weight)
