"""Lets an `ExportArchive` trace endpoints as TensorFlow ops, like pipeline functions.

On JAX and PyTorch, Keras converts an endpoint with `jax2tf` or `torch_xla`. They are
used unless they fail, or a pipeline would give another answer than the backend: for
strings, for 64-bit inputs and for Keras's image layers.
"""

import functools
import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Nest, Variable
from keras_tfdata_patch._compat.keras_internals import ImageLayer
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._export import internals
from keras_tfdata_patch._export.inference import is_exporting
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators.dtypes import NARROWED
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._weights import captures

# An attribute of an archive: each tracked weight and its copy, by the weight's `id`.
_COPIES = "_tfdata_copies"
_PYTHON_OPS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})


@around(internals.ARCHIVE, "_convert_to_tf_variable", needed=internals.NEEDS_TORCH_XLA)
def convert_variable(original: Function, archive: Any, variable: Any, /) -> Any:
    """TensorFlow cannot read a PyTorch parameter."""
    if not isinstance(variable, keras.Variable):
        return variable  # Keras has checked that it is TensorFlow's own.
    value = tf.cast(tensors.to_numpy(variable), variable.dtype)
    return tf.Variable(value, trainable=variable.trainable, name=variable.name)


@around(internals.BACKEND_ARCHIVE, internals.TRACK_LAYER, needed=native.is_foreign)
def track_layer(original: Function, archive: Any, layer: Layer, /) -> None:
    """An endpoint that is a plain graph must read the archive's variables."""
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


def _needs_pipeline(fn: Any, signature: Nest) -> bool:
    kinds = {tf.as_dtype(spec.dtype).name for spec in keras.tree.flatten(signature)}
    owner = getattr(fn, "__self__", fn)
    layers = owner._flatten_layers() if isinstance(owner, keras.Layer) else ()
    has_image_layer = any(isinstance(layer, ImageLayer) for layer in layers)
    return has_image_layer or not kinds.isdisjoint({"string", *NARROWED})


def _serving(fn: Function, like_pipeline: bool = False) -> Function:
    def serve(*args: Any, **kwargs: Any) -> Any:
        if like_pipeline and (trace := captures.current_trace()):
            trace.takes_raw_input = True
        with is_exporting.set_to(True):
            return fn(*args, **kwargs)

    return _named_like(fn, serve)


@around(internals.BACKEND_ARCHIVE, internals.ADD_ENDPOINT)
def add_endpoint(
    original: Function,
    archive: Any,
    name: str,
    fn: Function,
    signature: Nest,
    /,
    **kw: Any,
) -> Any:
    """An endpoint must give what a pipeline gives, also on 64 bits."""
    like_pipeline = _needs_pipeline(fn, signature)
    if not native.is_foreign:
        return original(archive, name, _serving(fn, like_pipeline), signature, **kw)

    def converted() -> Any:
        endpoint = original(archive, name, _serving(fn), signature, **kw)
        endpoint.get_concrete_function()  # Only a trace shows whether it can.
        return _refusing_wide_integers(endpoint, fn, signature)

    as_graph = functools.partial(_as_graph, archive, name, _serving(fn), signature)
    options = sorted(key for key, value in kw.items() if value)
    has_strings = any(x.dtype == tf.string for x in keras.tree.flatten(signature))
    if not (has_strings or internals.NEEDS_TORCH_XLA):
        if options:  # They are a request for the converter.
            return converted()
        return (
            _either(as_graph, converted)
            if like_pipeline
            else _either(converted, as_graph)
        )
    if options:
        raise ValueError(
            f"Endpoint '{name}' is exported as TensorFlow ops, so it takes no "
            f"options for the backend's converter. Leave out {options}."
        )
    return as_graph()


def _either(first: Function, second: Function) -> Any:
    try:
        return first()
    except Exception:
        return second()


def _refusing_wide_integers(endpoint: Any, fn: Function, signature: Nest) -> Any:
    """Makes an endpoint raise for an integer that `jax2tf` would cut to 32 bits."""
    narrowed = [
        x for x in (tf.int64, tf.uint64) if not native.has_dtype(np.dtype(x.name))
    ]
    if not any(spec.dtype in narrowed for spec in keras.tree.flatten(signature)):
        return endpoint

    def serve(*args: Any, **kwargs: Any) -> Any:
        for x in (x for x in tensors.leaves((args, kwargs)) if x.dtype in narrowed):
            cut = tf.cast(tf.cast(x, NARROWED[x.dtype.name]), x.dtype)
            tf.debugging.assert_equal(x, cut, "This endpoint computes in 32 bits.")
        return endpoint(*args, **kwargs)

    return tf.function(_named_like(fn, serve), signature, autograph=False)


@around(internals.ARCHIVE, "track_and_add_endpoint", needed=internals.NEEDS_TORCH_XLA)
def track_and_add_endpoint(
    original: Function,
    archive: Any,
    name: str,
    resource: Any,
    input_signature: Nest,
    **kwargs: Any,
) -> Any:
    """On PyTorch, Keras hands the layer to `torch_xla` without trying a graph."""

    def as_graph() -> Any:
        archive.track(resource)
        return archive.add_endpoint(name, resource.__call__, input_signature, **kwargs)

    @is_exporting.set_to(True)
    def converted() -> Any:
        return original(archive, name, resource, input_signature, **kwargs)

    if not internals.module_utils.torch_xla.available:
        return as_graph()
    if _needs_pipeline(resource, input_signature):
        return _either(as_graph, converted)
    return _either(converted, as_graph)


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
