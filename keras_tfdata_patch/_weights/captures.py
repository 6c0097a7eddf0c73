"""Gives a traced function the values that change from one execution to the next."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Graph, Tensor
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._dispatch.context import Trace
from keras_tfdata_patch._native import host_copies

#: The name scope of the stateful ops that we add to a graph.
OUR_OPS = "keras_tfdata_patch"


def enclosing_graphs() -> list[Graph]:
    """The current function's graph, then its open branches and loop bodies."""
    graphs = [tf.compat.v1.get_default_graph()]
    while isinstance(graphs[0], tf_internals.ControlFlowFuncGraph):
        graphs.insert(0, graphs[0].outer_graph)
    return graphs


def current_trace() -> Trace | None:
    """The trace that new ops go to, if it is one that we saw begin."""
    trace = context.current().trace
    if trace is None or tf.executing_eagerly():
        return None
    return trace if trace.graph is enclosing_graphs()[0] else None


@contextlib.contextmanager
def at_top_of(trace: Trace) -> Iterator[None]:
    graph: Graph = trace.graph
    with graph.as_default(), tf.control_dependencies(None), tf.device(None):
        yield


def placeholder(trace: Trace, spec: tf.TensorSpec) -> Tensor:
    with at_top_of(trace):
        return tf.raw_ops.Placeholder(dtype=spec.dtype, shape=spec.shape, name="hidden")


@dataclasses.dataclass(frozen=True)
class _Capture:
    """Stands among the tensors that a function has captured.

    TensorFlow calls a capture that is callable each time the function runs, and
    asks each capture for `numpy()` when it freezes the function, as for TFLite.
    Its own captures by reference would become inputs of the frozen function.
    """

    evaluate: Callable[[], Tensor]
    dtype: tf.DType
    can_freeze: bool

    def __call__(self) -> Tensor:
        return self.evaluate()

    def numpy(self) -> Any:
        if not self.can_freeze:
            raise ValueError(
                "Cannot freeze a function that draws random numbers with Keras, or "
                "reads a dataset: every call would get the same values. Call the "
                "layers with `training=False`, or pass the values as arguments."
            )
        return self.evaluate().numpy()


def hidden_argument(
    trace: Trace,
    name: Hashable,
    spec: tf.TensorSpec,
    evaluate: Callable[[], Tensor],
    can_freeze: bool = False,
) -> Tensor:
    """Adds an argument to a `tf.function`, which each call gets from `evaluate()`.

    `evaluate` runs where the call is made: eagerly, or in the caller's trace.
    """
    graph: Graph = trace.graph
    captures, key = graph.function_captures, (OUR_OPS, name)
    if key not in captures.by_val_internal:
        capture = _Capture(evaluate, spec.dtype, can_freeze)
        captures.add_or_replace(key, capture, placeholder(trace, spec), spec)
    return captures.by_val_internal[key]


def at_each_call(trace: Trace, name: Hashable, action: Callable[[], object]) -> None:
    """Runs `action` wherever a `tf.function` is called. Its graph stays as it is."""

    def evaluate() -> tuple[()]:
        action()
        return ()

    graph: Graph = trace.graph
    captures, nothing = graph.function_captures, tf_internals.type_of(())
    if name not in captures.by_ref_external and not tf_internals.in_save_context():
        captures.add_or_replace(name, evaluate, (), nothing, is_by_ref=True)
        del captures.by_ref_internal[name]  # It would count as one of the inputs.


def set_origin(tensor: Tensor, origin: object) -> Tensor:
    """Notes what an eager tensor stands for. `origin` may be a weak reference."""
    tensor._tfdata_origin = origin
    return tensor


def origin_of(value: object) -> Any:
    origin = getattr(value, "_tfdata_origin", None)
    return origin() if isinstance(origin, weakref.ref) else origin


def as_input(value: Tensor, origin: object) -> Tensor:
    """Packs `value`, so that a graph takes it as an input and not as a constant."""
    return set_origin(tf.raw_ops.OptionalFromValue(components=[value]), origin)


def read_input(packed: Tensor, spec: tf.TensorSpec) -> Tensor:
    (value,) = tf.raw_ops.OptionalGetValue(
        optional=packed, output_types=[spec.dtype], output_shapes=[spec.shape]
    )
    return value


class WritableInput:
    """An input whose memory is overwritten, so that running iterators see a change.

    A variable would make the function stateful, which `tf.data` neither runs in
    parallel by itself nor puts into a SavedModel.
    """

    def __init__(self, value: Any, origin: object) -> None:
        self._array = host_copies.aligned_copy(np.asarray(value))
        with tf.init_scope(), tf.device("CPU:0"):
            self.packed = as_input(host_copies.view_as_tensor(self._array), origin)

    def write(self, value: Any) -> None:
        self._array[...] = np.asarray(value)


def new_variable(value: Tensor) -> Any:
    """Returns a variable that, unlike a `tf.Variable`, no strategy replicates."""
    with tf.device(value.device):
        return tf_internals.ResourceVariable(value, trainable=False, name=OUR_OPS)
