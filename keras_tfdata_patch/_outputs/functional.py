"""Carries Python values through the graph of a Functional model.

A value that is known when the model is built goes to the user as itself, so we
cannot see where it ends up. Each run therefore checks that it still holds.
"""

import collections
import functools
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Model, Nest
from keras_tfdata_patch._dispatch import scopes, tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._outputs import examples, output_specs, python_values
from keras_tfdata_patch._outputs.python_values import Known, Unknown
from keras_tfdata_patch._patching import Function, around, replacing

# Attributes of a `keras.Function`, set only if it carries Python values.
_CARRIES_VALUES = "_tfdata_carries_values"
_CHAIN = "_tfdata_chain"


@keras.saving.register_keras_serializable("keras_tfdata_patch")
class PythonValue(keras.Operation):
    """Makes a constant an output of a model. Saved models use this name."""

    def __init__(self, value: Any, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.value = value

    def call(self, anchor: Any) -> Any:
        return native.as_output(self.value)

    def compute_output_spec(self, anchor: Any) -> Any:
        return Known(self.value)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "value": self.value}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PythonValue":
        value = keras.saving.deserialize_keras_object(config["value"])
        return cls(value, name=config["name"])


@around("keras.src.ops.node:Node", "__init__")
def record_values(
    original: Function,
    node: Any,
    operation: Any,
    call_args: Any = None,
    call_kwargs: Any = None,
    outputs: Nest = None,
) -> None:
    """Keras refuses outputs that are not tensors."""
    if outputs is not None:
        outputs = python_values.plain(outputs)
        python_values.check_outputs(outputs, f"'{operation.name}'")
        outputs = [
            leaf if isinstance(leaf, keras.KerasTensor) else Known(leaf)
            for leaf in keras.tree.flatten(outputs)
        ]
    original(node, operation, call_args, call_kwargs, outputs)


@around(("keras:Function", "keras.src.models.functional:Functional"), "__init__")
def accept_value_outputs(
    original: Function, function: Any, inputs: Any, outputs: Nest, *args: Any, **kw: Any
) -> None:
    """Keras refuses Python values as a model's outputs."""
    anchor = next(iter(keras.tree.flatten(inputs)), None)
    is_mistake = outputs is None or isinstance(outputs, str)
    if isinstance(anchor, keras.KerasTensor) and not is_mistake:
        if not all(map(python_values.is_tensor, keras.tree.flatten(outputs))):
            outputs = keras.tree.map_structure(
                lambda x: (
                    PythonValue(x)(anchor) if python_values.is_python_value(x) else x
                ),
                python_values.plain(outputs),
            )
    original(function, inputs, outputs, *args, **kw)
    if any(
        isinstance(output, Known | Unknown)
        for node in _nodes_in_order(function)
        for output in node.outputs
    ):
        vars(function)[_CARRIES_VALUES] = True


@around("keras:Sequential", "build")
def mark_chain(original: Function, model: Model, *args: Any, **kwargs: Any) -> None:
    """A `Sequential` would keep the sizes of its first input for all later ones.

    Real values can flow in it, since no user sees the symbolic ones.
    """
    original(model, *args, **kwargs)
    if model._functional is not None and _CARRIES_VALUES in vars(model._functional):
        vars(model._functional)[_CHAIN] = tuple(model.layers)


def _nodes_in_order(function: Any) -> list[Any]:
    return [
        node
        for depth in sorted(function._nodes_by_depth, reverse=True)
        for node in function._nodes_by_depth[depth]
        if node.operation and not node.is_input
    ]


@replacing("keras:Function", "_run_through_graph")
def check_values_while_running(original: Function) -> Function:
    """A value that was taken as constant could change in silence."""

    @functools.wraps(original)
    def run(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if _CARRIES_VALUES not in self.__dict__:
            return original(self, inputs, *args, **kwargs)
        return _run_with_values(original, self, inputs, *args, **kwargs)

    return run


def _run_with_values(
    original: Function,
    function: Any,
    inputs: Any,
    operation_fn: Function = lambda operation: operation,
    call_fn: Function | None = None,
) -> Any:
    if call_fn is not None:
        return original(function, inputs, operation_fn, call_fn)
    if _CHAIN in function.__dict__:
        (outputs,) = keras.tree.flatten(inputs)
        for layer in function.__dict__[_CHAIN]:
            outputs = operation_fn(layer)(outputs)
        return outputs
    upcoming = collections.defaultdict(list)
    for node in _nodes_in_order(function):
        upcoming[node.operation.name].append(node)

    def checked(operation: Any) -> Function:
        node = upcoming[operation.name].pop(0)
        return functools.partial(_run_node, node, operation_fn(operation))

    return original(function, inputs, checked)


def _run_node(node: Any, run: Function, /, *args: Any, **kwargs: Any) -> Any:
    if args and all(
        python_values.is_number(x) or native.may_be_traced_size(x) for x in args
    ):
        # As a tensor, `height * width` could not be a size in a compiled step.
        if arithmetic := examples.arithmetic_of(node):
            return arithmetic(*args)
    if not isinstance(node.operation, keras.Layer):
        if any(tensor.shape for tensor in node.input_tensors):
            return run(*args, **kwargs)
        with native.folding_constants():  # The same goes for `ops.minimum(h, w)`.
            return run(*args, **kwargs)
    outputs = run(*args, **kwargs)
    if not any(isinstance(output, Known | Unknown) for output in node.outputs):
        return outputs
    actual = keras.tree.flatten(python_values.plain(outputs))
    if len(actual) != len(node.outputs):
        _refuse_change(node, f"{len(node.outputs)} outputs", f"{len(actual)} outputs")
    checks = []
    for expected, value in zip(node.outputs, actual, strict=True):
        if isinstance(expected, Known):
            checks += _check_constant(node, expected.value, value)
        elif isinstance(expected, Unknown) and value is None:
            raise ValueError(
                f"Layer '{node.operation.name}' returned `None` in place of a size. "
                "`x.shape` has `None` for a dimension that a graph does not know. "
                "Use `keras.ops.shape(x)`."
            )
    if checks:  # `tf.data` would prune an assertion that no output needs.
        with tf.control_dependencies(checks):
            return [tf.identity(x) if tensors.is_symbolic(x) else x for x in actual]
    return actual


def _check_constant(node: Any, expected: Any, value: Any) -> list[Any]:
    """Raises now, or returns the graph ops that will raise at run time."""
    if isinstance(value, keras.KerasTensor) or python_values.same(expected, value):
        return []
    if isinstance(expected, python_values.NUMBERS) and native.stands_for(
        value, expected
    ):
        return []
    if tf.is_symbolic_tensor(value) and isinstance(expected, python_values.NUMBERS):
        with scopes.pipeline_device():
            holds = tf.reduce_all(value == tf.cast(expected, value.dtype))
            return [tf.Assert(holds, [_change(node, expected, "this value"), value])]
    return _refuse_change(node, repr(expected), repr(value))


def _change(node: Any, expected: Any, actual: str) -> str:
    return (
        f"Layer '{node.operation.name}' returned {expected} when the model was "
        f"built, and the model took that as a constant, but now it returns {actual}. "
        "If it depends on a size, give that dimension of `keras.Input` as `None`. "
        "Otherwise return a tensor, or write `compute_output_spec` to return a "
        "scalar `KerasTensor` in its place."
    )


def _refuse_change(node: Any, expected: str, actual: str) -> Any:
    raise ValueError(_change(node, expected, actual))


@around("keras:Function", "compute_output_spec")
def infer_model_outputs(original: Function, function: Any, inputs: Any) -> Any:
    """A nested model would turn its Python values into tensors."""
    if _CARRIES_VALUES not in vars(function):
        return original(function, inputs)
    pairs = zip(keras.tree.flatten(inputs), function._inputs, strict=False)
    if any(getattr(given, "shape", None) != built.shape for given, built in pairs):
        function._assert_input_compatibility(inputs)
        return output_specs.compute_output_spec(
            lambda x: function._run_through_graph(x, lambda operation: operation),
            inputs,
        )

    def restore(output: Any, spec: Any) -> Any:
        if isinstance(output, Known):
            return output.value
        return Unknown(output.dtype) if examples.is_unknown_number(output) else spec

    specs = original(function, inputs)
    return keras.tree.map_structure(restore, function._outputs_struct, specs)
