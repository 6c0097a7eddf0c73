"""Notices when TensorFlow traces a function, and routes Keras while it does."""

import contextlib
from collections.abc import Iterator
from typing import Any

from keras_tfdata_patch._aliases import Graph
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._dispatch import context, errors, tensors
from keras_tfdata_patch._dispatch.context import Context, Mode, Trace
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around, installation, replacing


def _context_in(trace: Trace, eager: bool) -> Context:
    outer = context.current()
    mode = outer.mode
    if mode is None or (mode is Mode.NATIVE and trace.per_element):
        mode = Mode.BY_ARGUMENTS
    # A `tf.function` is part of the layer that calls it. A pipeline function is not.
    caller = Context() if trace.per_element else outer
    return Context(
        mode,
        trace,
        eager,
        caller.layer,
        caller.native_call,
        jax_trace=context.jax_trace(),
    )


@contextlib.contextmanager
def running(trace: Trace, eager: bool) -> Iterator[None]:
    """Routes Keras for the body of the function that `trace` records."""
    with (
        installation.tracing(),
        context.entered(_context_in(trace, eager)),
        native.indexing(tensors.index_native_tensor),
    ):
        try:
            yield
            for layer, record in list(trace.layers.values()):
                record.finish(layer)
        except Exception as error:
            errors.add_advice(error)
            raise
        finally:
            while trace.cleanups:
                trace.cleanups.popitem()[1]()
            trace.layers.clear()


@around("tensorflow.python.framework.func_graph", "func_graph_from_py_func")
def route_while_tracing(original: Function, *args: Any, **kwargs: Any) -> Graph:
    """Keras has no way to learn that a TensorFlow trace has begun."""
    graph = kwargs.get("func_graph")
    if isinstance(graph, tf_internals.ControlFlowFuncGraph):
        return original(*args, **kwargs)  # Part of the trace that is under way.
    outer = context.current()
    if outer.new_trace is None:
        trace = Trace(outer.trace, in_pipeline=context.in_pipeline())
    else:
        trace = outer.new_trace()
    trace.graph = graph
    with running(trace, eager=False):
        return original(*args, **kwargs)


@replacing("tensorflow.python.autograph.core.config", "CONVERSION_RULES")
def skip_this_package(rules: tuple[Any, ...]) -> tuple[Any, ...]:
    """AutoGraph leaves Keras alone, but would rewrite this package."""
    return (tf_internals.DoNotConvert(__name__.partition(".")[0]), *rules)
