"""Variables stay native. A graph may read them, and may not write them."""

import functools
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch import _older_keras
from keras_tfdata_patch._aliases import Layer, Model, Tensor, Variable
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import context, scopes, tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._older_keras import STATE_SYNC
from keras_tfdata_patch._patching import Function, around, replacing, wrapping
from keras_tfdata_patch._thread_values import ThreadValue
from keras_tfdata_patch._weights import folded, mirrors

_VARIABLE = "keras:Variable"


@around(
    (_VARIABLE, "keras.random:SeedGenerator"),
    "__init__",
    when=context.in_non_native_graph,
)
def create_natively(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """State that is created in a trace must outlive the graph."""
    args, kwargs = tensors.map_leaves(_initial_value, (args, kwargs))
    with scopes.outside_graph():
        original(self, *args, **kwargs)


def _initial_value(value: Any) -> Any:
    if not tf.is_symbolic_tensor(value):
        return value if not native.is_foreign else tensors.to_native(value)
    constant = tf.get_static_value(value)
    if constant is None:
        raise ValueError(
            "Cannot create a variable from a graph tensor inside a `tf.data` "
            "function or `tf.function`: the variable is created once, before any "
            "element exists. Use the tensor itself, or `Dataset.scan` for state."
        )
    return constant


@replacing(_VARIABLE, "value", while_tracing=True, needed=native.is_foreign)
def read_mirror(original: property) -> property:
    """A graph would keep the value that the variable had when traced."""

    def value(variable: Variable) -> Any:
        if not context.routing():
            folded.note_native_read(variable, "_value")
            return original.__get__(variable)
        scope = keras_internals.get_stateless_scope()
        tensor = None if scope is None else scope.get_current_value(variable)
        native_value = functools.partial(native.value_of, variable)
        if tensor is None and (
            context.current().eager or variable._initializer is not None
        ):
            with scopes.natively():
                tensor = native_value()
        if tensor is None:
            with scopes.pipeline_device():
                mirror = mirrors.of(mirrors.Mirror, variable, "_value", native_value)
                tensor = mirror.read()
        return variable._maybe_autocast(tensors.to_tensorflow(tensor))

    return property(value, doc=original.__doc__)


def read_parameter(parameter: Any) -> Tensor:
    with scopes.pipeline_device():
        return mirrors.of(mirrors.Mirror, parameter, "", lambda: parameter).read()


@around(
    "tensorflow.python.framework.func_graph",
    "func_graph_from_py_func",
    needed=native.has_parameters,
)
def watch_parameters(original: Function, *args: Any, **kwargs: Any) -> Any:
    """What PyTorch computes from a parameter becomes a constant."""
    with native.watching_parameters(folded.note_native_read):
        return original(*args, **kwargs)


@around(
    _VARIABLE,
    ("__array__", "__float__", "__int__"),
    while_tracing=True,
    needed=native.is_foreign,
)
def read_natively(
    original: Function, variable: Variable, *args: Any, **kwargs: Any
) -> Any:
    """Asking for a variable's number must still give a number."""
    with scopes.natively():
        return original(variable, *args, **kwargs)


_is_training = ThreadValue(False)


@around("keras:Model", STATE_SYNC, needed=native.empties_variables)
def train(original: Function, *args: Any, **kwargs: Any) -> Any:
    """What a part of `fit` assigns must wait for the optimizer's updates.

    Otherwise a callback's look at the model would show pipelines its new weights.
    """
    with _is_training.set_to(True):
        return original(*args, **kwargs)


@around("keras:Model", "make_train_function", needed=native.has_parameters)
def mark_train_function(
    original: Function, model: Model, *args: Any, **kwargs: Any
) -> Any:
    """Pipelines would see what a step assigns, without what it optimizes."""
    before, result = model.train_function, original(model, *args, **kwargs)
    if model.train_function is not before:
        model.train_function = wrapping(train)(model.train_function)
    return result


@replacing(_VARIABLE, "assign", needed=native.is_foreign)
def guard_assign(original: Function) -> Function:
    """Pipelines must see new values, and must not write graph tensors."""
    mirrored, can_compile = mirrors.mirrors, native.guards_compiled_code

    @functools.wraps(original)
    def assign(self: Any, value: Any) -> Any:
        if context.thread.context.mode is not None and context.routing():
            return _assign_in_trace(assign, self, value)
        result = original(self, value)
        # A compiled step cannot call TensorFlow. The next epoch catches up.
        if not (can_compile and native.is_compiling()) and mirrored:
            mirror = mirrored.get((id(self), "_value"))
            if mirror and not _is_training.value:
                mirror.update(has_changed=True)
        return result

    return assign


def _assign_in_trace(assign: Function, variable: Variable, value: Any) -> Any:
    scope = keras_internals.get_stateless_scope()
    if scope is not None:  # It only records the value.
        value = keras.ops.convert_to_tensor(value, dtype=variable._dtype)
        tf.TensorShape(variable.shape).assert_is_compatible_with(tuple(value.shape))
        scope.add_update((variable, value))
        return value
    if not context.current().eager and any(
        tensors.is_graph_value(leaf) or isinstance(leaf, keras.Variable)
        for leaf in tensors.leaves(value)
    ):
        raise ValueError(
            f"Cannot update variable '{variable.path}' inside a `tf.data` function "
            f"or `tf.function`. It belongs to the '{native.name}' backend, so "
            "the graph has only a read-only copy. If a layer such as "
            "`BatchNormalization` updates it, call the layer with "
            "`training=False`. Otherwise move the update into the model or a "
            "callback, or carry the state with `Dataset.scan`."
        )
    with scopes.natively():
        return assign(variable, tensors.map_leaves(tensors.to_native, value))


@around(_older_keras.DATA_LAYER, "convert_weight", while_tracing=True)
def follow_adapted_state(original: Function, layer: Layer, weight: Any) -> Any:
    """`Normalization` keeps its statistics in tensors, which `adapt()` replaces."""
    if (
        context.in_non_native_graph()
        and not context.current().eager
        and native.is_tensor(weight)
    ):
        for name, value in vars(layer).items():
            is_constant = not isinstance(value, keras.Variable | tf.Variable)
            if value is weight and is_constant and not tensors.is_symbolic(value):
                kind = mirrors.AttributeMirror
                return mirrors.of(kind, layer, name, lambda: weight).read()
    return original(layer, weight)


@around("keras:Model", "_purge_model_variables", needed=native.empties_variables)
def note_emptied(original: Function, model: Model, **groups: bool) -> None:
    """JAX's `fit` empties the variables that a trace may need to read."""
    native.note_emptied(model, [group for group in groups if groups[group]])
    original(model, **groups)


@around("keras:Model", ("fit", "evaluate", "predict"), needed=native.empties_variables)
def refill_on_error(original: Function, model: Model, *args: Any, **kw: Any) -> Any:
    """On JAX, an error in these methods would leave the model with no weights."""
    try:
        return original(model, *args, **kw)
    except BaseException:
        getattr(model, STATE_SYNC)()
        raise
