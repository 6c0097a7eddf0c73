"""`jit_compile`, and the patch, which both wrap a pipeline function."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Graph, Op
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._datasets.user_calls import name_of
from keras_tfdata_patch._dispatch import context, scopes
from keras_tfdata_patch._optimizer import driver, internals, reading
from keras_tfdata_patch._optimizer.summary import Summary
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._thread_values import ThreadValue

P = ParamSpec("P")
T = TypeVar("T")

_SWITCH = "KERAS_TFDATA_PATCH_OPTIMIZE"
#: The graph of the outermost call of a `jit_compile` function under way.
_compiling: ThreadValue[Graph | None] = ThreadValue(None)


def _default_is_on() -> bool:
    setting = os.environ.get(_SWITCH) or "1"
    if setting not in ("0", "1"):
        raise ValueError(
            f"`{_SWITCH}` must be 0, to turn the optimiser off, or 1. "
            f"Received: {setting!r}"
        )
    return setting == "1"


def jit_compile(fn: Callable[P, T]) -> Callable[P, T]:
    """Optimises a `tf.data` function even if it calls no Keras.

    The import alone optimises those that do, unless `KERAS_TFDATA_PATCH_OPTIMIZE`
    is 0, which `jit_compile` overrides. Results may differ in their last bits, but
    `+`, `-`, `*`, `/` and `//` stay exact. Outside `tf.data`, the result just calls
    `fn`.

    Args:
        fn: A function, a layer or a model.

    Example:

    >>> halve = jit_compile(lambda x: tf.cast(x, "float32") / 2)
    >>> dataset = tf.data.Dataset.range(4).batch(4).map(halve)
    >>> next(dataset.as_numpy_iterator()).tolist()
    [0.0, 0.5, 1.0, 1.5]
    """
    if not callable(fn):
        raise TypeError(
            f"`fn` must be a function, a layer or a model. Received: fn={fn!r}"
        )

    @functools.wraps(fn, updated=())
    def compiled(*args: P.args, **kwargs: P.kwargs) -> T:
        return _call_compiled(fn, args, kwargs)

    # Otherwise AutoGraph would take this for `fn`, whose name it bears.
    return internals.autograph_artifact(compiled)


def _call_compiled(fn: Callable[..., T], args: Any, kwargs: Any) -> T:
    if context.current().trace is None or tf.executing_eagerly():
        return fn(*args, **kwargs)
    # AutoGraph stops at the wrapper, so hand `fn` to it as `tf.data` would.
    status = internals.ag_ctx
    converted = internals.tf_convert(fn, status.ControlStatusCtx(status.Status.ENABLED))
    graph, outer = tf.compat.v1.get_default_graph(), _compiling.value
    if not (context.in_pipeline() and context.routing()) or graph is outer:
        return converted(*args, **kwargs)
    start = len(graph.get_operations())
    with _compiling.set_to(graph):
        outputs = converted(*args, **kwargs)
    ops = graph.get_operations()[start:]
    return driver.optimize(f"jit_compile({name_of(fn)})", ops, outputs)


@around(tf_internals.WRAPPER, "__init__")
def optimize_pipeline_function(
    original: Function, wrapper: Any, func: Function, *args: Any, **kwargs: Any
) -> None:
    """Keras's augmentations would compute every side of each `where`, and write a
    whole batch to memory for each op.
    """
    status = internals.ag_ctx.control_status_ctx()

    def named(*element: Any) -> Any:
        if isinstance(func, keras.Layer):  # It names its ops and its weights itself.
            return optimized(*element)
        with scopes.named(name_of(func)):
            return optimized(*element)

    def optimized(*element: Any) -> Any:
        outputs = internals.tf_convert(func, status)(*element)
        trace = context.current().trace
        if trace is None or not trace.calls_keras or not context.in_pipeline():
            return outputs
        graph = tf.compat.v1.get_default_graph()
        ops = graph.get_operations()
        if graph is not trace.graph or tf.executing_eagerly():
            return outputs
        if not _default_is_on():
            reason = f"`{_SWITCH}` is 0"
            advice = [] if trace.is_optimized else [f"not optimised, because {reason}"]
            driver.record(Summary(name_of(func), reason, advice=advice))
            return outputs
        outputs = driver.optimize(name_of(func), ops, outputs)
        if trace.is_optimized:
            _leave_out_unused_ops(graph)
        return outputs

    if internals.debug_mode.DEBUG_MODE:
        return original(wrapper, func, *args, **kwargs)
    # TensorFlow names the traced function after it.
    named.__name__ = getattr(func, "__name__", type(func).__name__)
    return original(wrapper, internals.autograph_artifact(named), *args, **kwargs)


def _leave_out_unused_ops(graph: Graph) -> None:
    """Hides replaced ops, which each iterator would copy and optimise for nothing.

    An op cannot be removed. But the function is made of what this method lists.
    """
    reference = weakref.ref(graph)

    def get_operations() -> list[Op]:
        graph: Graph = reference()
        ops = tf.Graph.get_operations(graph)
        if not graph.outputs:  # It is still being traced.
            return ops
        used = set(reading.needed(ops, graph.outputs))
        return [op for op in ops if op in used or op.type == "Placeholder"]

    graph.get_operations = get_operations
