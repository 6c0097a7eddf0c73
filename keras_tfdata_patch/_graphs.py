"""Gives a traced function the values that change from one execution to the next."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch import _tf_internals
from keras_tfdata_patch._scope import Trace, state

#: The name scope of the stateful ops that we add to a graph.
OUR_OPS = "keras_tfdata_patch"

KEY_SPEC = tf.TensorSpec((), tf.int64)
# Large and odd, so that multiplying by either permutes the 64-bit integers.
_KEY_FACTOR = 0x5851F42D4C957F2D
_INDEX_FACTOR = 0x2545F4914F6CDD1D


def _enclosing_graphs() -> list[Any]:
    """The current function's graph, then its open branches and loop bodies."""
    graphs = [tf.compat.v1.get_default_graph()]
    while isinstance(graphs[0], _tf_internals.ControlFlowFuncGraph):
        graphs.insert(0, graphs[0].outer_graph)
    return graphs


def current_trace() -> Trace | None:
    """The trace that new ops go to, if it is one that we saw begin."""
    trace = state.trace
    if trace is None or tf.executing_eagerly():
        return None
    return trace if trace.graph is _enclosing_graphs()[0] else None


@contextlib.contextmanager
def _at_top_of(trace: Trace) -> Iterator[None]:
    with trace.graph.as_default(), tf.control_dependencies(None), tf.device(None):
        yield


def _placeholder(spec: Any) -> Any:
    return tf.raw_ops.Placeholder(dtype=spec.dtype, shape=spec.shape, name="hidden")


def hidden_argument(
    trace: Trace, name: Hashable, spec: Any, evaluate: Callable[[], Any]
) -> Any:
    """Adds an argument to a `tf.function`, which each call gets from `evaluate()`.

    `evaluate` runs where the call is made: eagerly, or in the caller's trace.
    """
    captures = trace.graph.function_captures
    if name not in captures.by_ref_internal:
        with _at_top_of(trace):
            placeholder = _placeholder(spec)
        captures.add_or_replace(name, evaluate, placeholder, spec, is_by_ref=True)
    return captures.by_ref_internal[name]


def fresh_entropy() -> Any:
    """A random scalar that ignores all seeds."""
    return tf.raw_ops.RandomUniformInt(
        shape=tf.constant([], tf.int32),
        minval=tf.constant(0, tf.int64),
        maxval=tf.constant(tf.int64.max, tf.int64),
    )


def fold(key: Any, index: Any) -> Any:
    """The key of the `index`-th part of whatever `key` stands for."""
    index = tf.cast(tf.convert_to_tensor(index, dtype_hint=tf.int64), tf.int64)
    return key * _KEY_FACTOR + index * _INDEX_FACTOR


def execution_key() -> Any:
    """An int64 scalar that differs each time the graph reaches this point."""
    if tf.executing_eagerly():
        debugging = state.trace is not None and state.trace.graph is None
        return state.trace.key if state.trace and debugging else tf.zeros((), tf.int64)
    trace = current_trace()
    if trace is None or _tf_internals.in_save_context():
        return fresh_entropy()  # Nothing will be there to hand it a key.
    if trace.key is None:
        trace.key = _new_key(trace)
    key = trace.key
    for graph in _enclosing_graphs()[1:]:
        if not isinstance(graph, _tf_internals.CondBranchFuncGraph):
            key = fold(key, graph.inputs[0])  # TensorFlow's own loop counter.
    return key


def _new_key(trace: Trace) -> Any:
    if trace.per_element:
        with _at_top_of(trace):
            # `_keys.take_key_as_argument` makes the placeholder an argument.
            keyed = trace.gets_keys
            return _placeholder(KEY_SPEC) if keyed else fresh_entropy()
    calls = itertools.count()
    return hidden_argument(
        trace,
        object(),
        KEY_SPEC,
        lambda: fold(execution_key(), next(calls)),
    )
