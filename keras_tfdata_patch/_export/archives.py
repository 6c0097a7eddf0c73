"""Lets an `ExportArchive` trace endpoints as TensorFlow ops, like pipeline functions.

On JAX and PyTorch, Keras converts an endpoint with `jax2tf` or `torch_xla`. What
they can convert stays with them.
"""

import inspect
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Nest, Variable
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._export import internals
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._weights import captures

# An attribute of an archive: each tracked weight and its copy, by the weight's `id`.
_COPIES = "_tfdata_copies"
_PYTHON_OPS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})


@around
def convert_variable(original: Function, archive: Any, variable: Any, /) -> Any:
    if not isinstance(variable, keras.Variable):
        return variable  # Keras has checked that it is TensorFlow's own.
    value = tf.cast(tensors.to_numpy(variable), variable.dtype)
    return tf.Variable(value, trainable=variable.trainable, name=variable.name)


@around
def track_layer(original: Function, archive: Any, layer: Layer, /) -> None:
    groups = [
        (layer.trainable_variables, archive.trainable_variables),
        (layer.non_trainable_variables, archive.non_trainable_variables),
    ]
    if internals.NEEDS_TORCH_XLA:
        for variables, copies in groups:
            new = [archive._convert_to_tf_variable(v) for v in variables]
            copies.extend(new)
            archive.variables.extend(new)
    else:
        original(archive, layer)
    # Not the states of generators, which a loop could not update. Draws get keys.
    weights = set(map(id, layer.weights))
    for variables, copies in groups:
        for variable, copy in zip(reversed(variables), reversed(copies), strict=False):
            if id(variable) in weights:
                vars(archive).setdefault(_COPIES, {})[id(variable)] = variable, copy


def _takes_strings(signature: Nest) -> bool:
    dtypes = (getattr(spec, "dtype", None) for spec in keras.tree.flatten(signature))
    return any(str(getattr(dtype, "name", dtype)) == "string" for dtype in dtypes)


@around
def add_endpoint(
    original: Function,
    archive: Any,
    name: str,
    fn: Function,
    signature: Nest,
    /,
    **kw: Any,
) -> Any:
    options = sorted(key for key, value in kw.items() if value)
    if _takes_strings(signature) or internals.NEEDS_TORCH_XLA:
        if options:
            raise ValueError(
                f"Endpoint '{name}' is exported as TensorFlow ops, so it takes no "
                f"options for the backend's converter. Leave out {options}."
            )
        return _as_graph(archive, name, fn, signature)
    endpoint = original(archive, name, fn, signature, **kw)
    if not options:  # They are a request for the converter.
        try:
            endpoint.get_concrete_function()
        except Exception:
            # Only a trace shows whether `fn` uses a table or a TensorFlow op.
            return _as_graph(archive, name, fn, signature)
    return endpoint


@around
def track_and_add_endpoint(
    original: Function,
    archive: Any,
    name: str,
    resource: Any,
    input_signature: Nest,
    **kwargs: Any,
) -> Any:
    def as_graph() -> Any:
        archive.track(resource)
        return archive.add_endpoint(name, resource.__call__, input_signature, **kwargs)

    has_converter = internals.module_utils.torch_xla.available
    if _takes_strings(input_signature) or not has_converter:
        return as_graph()
    try:
        return original(archive, name, resource, input_signature, **kwargs)
    except Exception:
        return as_graph()


@around
def trace_as_pipeline(
    original: Function,
    archive: Any,
    name: str,
    fn: Function,
    signature: Nest,
    /,
    **kwargs: Any,
) -> Any:
    """On TensorFlow, raw input must give what it gave in the pipeline."""
    if not _takes_strings(signature):
        return original(archive, name, fn, signature, **kwargs)

    def serve(*args: Any, **options: Any) -> Any:
        if trace := captures.current_trace():
            trace.takes_raw_input = True
        return fn(*args, **options)

    return original(archive, name, _named_like(fn, serve), signature, **kwargs)


def _named_like(fn: Function, serve: Function) -> Function:
    """Requests name their inputs after the parameters of `fn`."""
    vars(serve)["__signature__"] = inspect.signature(fn)
    return serve


class _ArchivedWeights(keras.StatelessScope):
    """Has the function that is being traced read and write the archive's copies."""

    def __init__(self, copies: list[tuple[Variable, tf.Variable]]) -> None:
        super().__init__(copies)
        self._trace = captures.current_trace()

    def get_current_value(self, variable: Variable) -> Any:
        # A `tf.function` that it calls keeps its trace, which outlives the archive.
        if captures.current_trace() is not self._trace:
            return None
        return super().get_current_value(variable)

    def add_update(self, update: tuple[Variable, Any]) -> None:
        variable, value = update
        if tensors.is_symbolic(value) and self.get_current_value(variable) is None:
            raise ValueError(
                f"An endpoint cannot update '{variable.path}', of which it has no "
                "copy. Call `archive.track` on its layer first, and make the update "
                "outside any `tf.function` of your own, or pass `training=False`."
            )
        super().add_update(update)


def _as_graph(archive: Any, name: str, fn: Function, signature: Nest) -> Any:
    copies = vars(archive).setdefault(_COPIES, {})

    def serve(*args: Any, **kwargs: Any) -> Any:
        pairs = list(copies.values())
        with _ArchivedWeights(pairs) as scope:
            before = [scope.get_current_value(variable) for variable, _ in pairs]
            outputs = fn(*args, **kwargs)
        for (variable, copy), old in zip(pairs, before, strict=True):
            if (new := scope.get_current_value(variable)) is not old:
                copy.assign(new)
        return tensors.map_leaves(tensors.to_tensorflow, outputs)

    endpoint = tf.function(_named_like(fn, serve), signature, autograph=False)
    _refuse_what_cannot_be_served(
        name, endpoint.get_concrete_function().graph.as_graph_def()
    )
    return endpoint


def _refuse_what_cannot_be_served(name: str, graph: Any) -> None:
    for nodes in (graph.node, *(f.node_def for f in graph.library.function)):
        for node in nodes:
            if node.op in _PYTHON_OPS:
                raise ValueError(
                    f"Endpoint '{name}' calls Python at '{node.name}', and a "
                    "SavedModel cannot hold Python code. Write that step with "
                    "`keras.ops` or TensorFlow's ops, such as `tf.strings`, in place "
                    "of NumPy, `tf.numpy_function` or `tf.py_function`."
                )
            if node.op == "Cast" and node.attr["DstT"].type == tf.string:
                raise ValueError(
                    f"Endpoint '{name}' passes numbers to a layer that takes strings. "
                    "Keras assumes floats for a model that has no `keras.Input`. Pass "
                    "an `input_signature`, such as "
                    "`[tf.TensorSpec([None], tf.string)]`."
                )
