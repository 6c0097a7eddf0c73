"""The key of an execution: a number that differs each time a graph runs."""

import functools
import inspect
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._dispatch.context import Trace
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._random import draws
from keras_tfdata_patch._weights import captures

KEY_SPEC = tf.TensorSpec((), tf.int64)
# Large and odd, so that multiplying by either permutes the 64-bit integers.
_KEY_FACTOR = 0x5851F42D4C957F2D
_INDEX_FACTOR = 0x2545F4914F6CDD1D


def fresh_entropy() -> Tensor:
    """A random scalar that ignores all seeds."""
    return tf.raw_ops.RandomUniformInt(
        shape=tf.constant([], tf.int32),
        minval=tf.constant(0, tf.int64),
        maxval=np.int64(tf.int64.max),
    )


def fold(key: Tensor, index: TensorLike) -> Tensor:
    """The key of the `index`-th part of whatever `key` stands for."""
    index = tf.cast(tf.convert_to_tensor(index, dtype_hint=tf.int64), tf.int64)
    return key * _KEY_FACTOR + index * _INDEX_FACTOR


def execution_key() -> Tensor:
    """An int64 scalar that differs each time the graph reaches this point."""
    if tf.executing_eagerly():
        trace = context.current().trace
        debugging = trace is not None and trace.graph is None
        return trace.key if trace and debugging else tf.zeros((), tf.int64)
    trace = captures.current_trace()
    if trace is None or tf_internals.in_save_context():
        return fresh_entropy()  # Nothing will be there to hand it a key.
    if trace.key is None:
        trace.key = _new_key(trace)
    key = trace.key
    for graph in captures.enclosing_graphs()[1:]:
        if not isinstance(graph, tf_internals.CondBranchFuncGraph):
            key = fold(key, graph.inputs[0])  # TensorFlow's own loop counter.
    return functools.reduce(fold, trace.row_indices, key)


def _new_key(trace: Trace) -> Tensor:
    if trace.per_element:
        if trace.gets_keys:  # `streams.take_key_as_argument` will feed it.
            return captures.placeholder(trace, KEY_SPEC)
        with captures.at_top_of(trace):
            return fresh_entropy()
    calls = draws.DrawOwner()
    return captures.hidden_argument(
        trace,
        object(),
        KEY_SPEC,
        lambda: fold(execution_key(), draws.take(calls)),
    )


@around(
    "tensorflow.python.ops.parallel_for.control_flow_ops", "pfor", while_tracing=True
)
def key_rows(original: Function, loop_fn: Function, *args: Any, **kwargs: Any) -> Any:
    """All rows of a `vectorized_map` would share one draw."""
    if "pfor_config" in inspect.signature(loop_fn).parameters:
        return original(loop_fn, *args, **kwargs)  # TensorFlow's own reductions.

    def row(index: Tensor) -> Any:
        indices = trace.row_indices if (trace := captures.current_trace()) else []
        indices.append(index)
        try:
            return loop_fn(index)
        finally:
            indices.pop()

    return original(row, *args, **kwargs)
