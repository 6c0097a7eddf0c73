"""Traces the functions of `tf.data` transformations as pipeline functions."""

import itertools
import pickle
import random
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._compat.tf_internals import Wrapper
from keras_tfdata_patch._datasets import pairing
from keras_tfdata_patch._dispatch import context, tensors, tracing
from keras_tfdata_patch._dispatch.context import Topic, Trace
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._random import draws, keys
from keras_tfdata_patch._thread_values import ThreadValue

_DREW = (
    "{} drew while the function was traced, so every element gets those numbers. "
    "Use `keras.random`"
)
#: How to read the state of each generator that a trace cannot follow.
_GENERATORS: dict[str, Function] = {
    "`np.random`": lambda: pickle.dumps(np.random.get_state(legacy=False)),
    "Python's `random`": random.getstate,
}
_states: ThreadValue[dict[str, Any]] = ThreadValue({})


@around(
    "keras.src.random.seed_generator",
    "make_default_seed",
    while_tracing=True,
    in_place=True,
)
def pass_over_default_seed(original: Function) -> int:
    """`explain` would take the seed of a new layer for a frozen draw of the user's."""
    states, name = _states.value, "Python's `random`"
    has_not_drawn = states.get(name) == random.getstate()
    seed = original()
    if has_not_drawn:
        states[name] = random.getstate()
    return seed


@around(tf_internals.WRAPPER, "__init__")
def trace_pipeline_function(
    original: Function,
    wrapper: Wrapper,
    func: Function,
    transformation_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """A pipeline function runs on the CPU, and once per element."""
    outer = context.current()
    on_draw = outer.transformation.on_draw
    in_pipeline = context.in_pipeline() or not outer.transformation.is_loop_body
    traces: list[Trace] = []
    needs_constants = False

    def new_trace() -> Trace:
        draws.forget(draw for trace in traces for draw in trace.draws)
        traces.append(
            Trace(
                outer.trace,
                per_element=True,
                in_pipeline=in_pipeline,
                gets_keys=on_draw is not None,
                keys_every_draw=outer.transformation.keys_every_draw,
                dataset=kwargs.get("dataset"),
                needs_constants=needs_constants,
            )
        )
        return traces[-1]

    states = _states.value or {name: get() for name, get in _GENERATORS.items()}
    with context.changed(new_trace=new_trace), _states.set_to(states):
        try:
            original(wrapper, func, transformation_name, *args, **kwargs)
        except Exception:
            if not (needs_constants := any(x.follows_constants for x in traces)):
                raise
            original(wrapper, func, transformation_name, *args, **kwargs)
    for trace in traces:
        trace.dataset = None
    if tf_internals.debug_mode.DEBUG_MODE:
        wrapper._func = _debuggable(func)
        return
    # A function that creates a `tf.Variable` is traced more than once.
    (trace,) = (trace for trace in traces if trace.graph is wrapper.function.graph)
    wrapper.function.graph._tfdata_trace = trace
    for name in (name for name, get in _GENERATORS.items() if get() != states[name]):
        trace.notes[Topic.FROZEN, _DREW.format(name)] = None
    *_, outermost = trace.and_parents()
    if not (outermost.per_element or tf.executing_eagerly()):
        pairing.check_in_graph(trace.draws)
    if trace.key is not None and on_draw is not None:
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
        outer_key = keys.execution_key()
    calls = itertools.count()

    def call(*args: Any) -> Any:
        key = keys.fold(outer_key, next(calls))
        trace = Trace(None, per_element=True, in_pipeline=True, key=key)
        with tracing.running(trace, eager=True):
            return tensors.map_leaves(tensors.to_tensorflow, func(*args))

    return call
