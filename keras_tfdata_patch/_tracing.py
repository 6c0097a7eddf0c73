"""Notices when TensorFlow traces a function, and routes Keras while it does."""

import contextlib
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch import _errors, _graphs, _scope, _tensors, _tf_internals
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._scope import Mode, Trace, state


class _Pending(threading.local):
    #: The trace that `tf.data` is about to start.
    trace: Trace | None = None
    #: Takes each traced function that draws, and arranges for its keys.
    on_draw: Callable[[Any], None] | None = None
    #: The function is the body of `for element in dataset`, not preprocessing.
    is_loop_body: bool = False


_pending = _Pending()


@contextlib.contextmanager
def expecting(
    on_draw: Callable[[Any], None] | None, is_loop_body: bool = False
) -> Iterator[None]:
    """Describes the functions that a transformation is about to trace."""
    before = _pending.on_draw, _pending.is_loop_body
    _pending.on_draw, _pending.is_loop_body = on_draw, is_loop_body
    try:
        yield
    finally:
        _pending.on_draw, _pending.is_loop_body = before


@contextlib.contextmanager
def _running(trace: Trace, eager: bool) -> Iterator[None]:
    mode = state.mode
    if mode is None or (mode is Mode.NATIVE and trace.per_element):
        mode = Mode.BY_ARGUMENTS
    fields = {"in_layer": False, "expects_no_draw": False} if trace.per_element else {}
    with (
        _scope.routed(mode, trace=trace, eager=eager, **fields),
        _tensors.native_indexing(),
    ):
        try:
            yield
        except Exception as error:
            _errors.add_advice(error)
            raise
        finally:
            while trace.cleanups:
                trace.cleanups.popitem()[1]()


@around
def route_while_tracing(original: Function, *args: Any, **kwargs: Any) -> Any:
    graph = kwargs.get("func_graph")
    if isinstance(graph, _tf_internals.ControlFlowFuncGraph):
        return original(*args, **kwargs)  # Part of the trace that is under way.
    trace = _pending.trace or Trace(state.trace, in_pipeline=_scope.in_pipeline())
    trace.graph, _pending.trace = graph, None
    with _running(trace, eager=False):
        return original(*args, **kwargs)


@around
def trace_pipeline_function(
    original: Function,
    wrapper: Any,
    func: Function,
    transformation_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    on_draw = _pending.on_draw
    in_pipeline = _scope.in_pipeline() or not _pending.is_loop_body
    trace = Trace(
        state.trace,
        per_element=True,
        in_pipeline=in_pipeline,
        gets_keys=on_draw is not None,
        dataset=kwargs.get("dataset"),
    )
    try:
        _pending.trace = trace
        with expecting(None):
            original(wrapper, func, transformation_name, *args, **kwargs)
    finally:
        _pending.trace = trace.dataset = None
    vars(wrapper).setdefault("_keras_traces", []).append(trace)
    if _tf_internals.debug_mode.DEBUG_MODE:
        wrapper._func = _debuggable(func)
    elif trace.key is not None and on_draw is not None:
        wrapper._keras_key = trace.key
        on_draw(wrapper)
    elif trace.key is not None:
        warnings.warn(
            f"Random draws in this function of `{transformation_name}` differ per "
            "call, but no seed can repeat them. To make them repeatable, draw in "
            "a `Dataset.map` before it.",
            stacklevel=2,
        )


def _debuggable(func: Function) -> Function:
    """Routes `func` for debug mode, which calls it eagerly, element by element."""
    with tf.init_scope():
        outer_key = _graphs.execution_key()
    calls = itertools.count()

    def call(*args: Any) -> Any:
        key = _graphs.fold(outer_key, next(calls))
        trace = Trace(None, per_element=True, in_pipeline=True, key=key)
        with _running(trace, eager=True):
            return _tensors.map_leaves(_tensors.to_tensorflow, func(*args))

    return call


def skip_this_package(rules: tuple[Any, ...]) -> tuple[Any, ...]:
    return (_tf_internals.DoNotConvert(__name__.partition(".")[0]), *rules)
