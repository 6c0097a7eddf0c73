"""Converts the `call` of a user's layer with AutoGraph, if it needs that.

A `call` first runs as it is written, so AutoGraph cannot change a layer that
works without it. Only if it asks a graph tensor for its value does it run once
more, converted. The first attempt leaves ops in the graph that nothing reads.
"""

import collections
import re
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Graph, Layer
from keras_tfdata_patch._autograph import internals
from keras_tfdata_patch._dispatch import context, errors
from keras_tfdata_patch._dispatch.layers import runs_user_code
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._random import draws
from keras_tfdata_patch._thread_values import ThreadValue

#: TensorFlow runs these even if nothing reads their results.
_SIDE_EFFECTS = re.compile(
    r"(Eager)?PyFunc|PrintV2|WriteFile|IteratorGetNext\w*|Assign\w*VariableOp"
    r"|ResourceScatter\w+|LookupTable(Insert|Remove)\w*"
)
#: The layer whose converted `call` is running.
converted_layer: ThreadValue[Layer | None] = ThreadValue(None)
#: For each trace, the `id` of each layer that has needed conversion in it.
_converted: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()


@around("keras:Operation", "__call__", while_tracing=True)
def call_or_convert(original: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """AutoGraph stops at Keras, and so never reaches a layer's `call`."""
    if not (context.in_non_native_graph() and _can_convert(op)):
        return original(op, *args, **kwargs)
    # Or each layer around it would double the runs, with its own second one.
    outermost = context.open_traces()[-1:]
    converted = _converted.setdefault(outermost[0], set()) if outermost else set()
    if id(op) in converted:
        return _call_converted(op, args, kwargs)
    graph = tf.compat.v1.get_default_graph()
    start, functions = graph.num_operations(), set(graph._functions)
    forget_draws = draws.bookmark()
    again = _copied((args, kwargs))  # `call` may write into a dictionary that it gets.
    try:
        return original(op, *args, **kwargs)
    except Exception as error:
        if not errors.asks_for_value(error):
            raise
        if effect := next(_side_effects(graph, start, functions), None):
            raise TypeError(
                f"Layer '{op.name}' tests a graph tensor in Python after an op with a "
                f"side effect (`{effect}`), which converting it would run twice. Move "
                "that op out of the layer, or write `keras.ops.cond`."
            ) from error
    forget_draws()
    converted.add(id(op))
    return _call_converted(op, *again)


def _copied(x: Any) -> Any:
    # Not `tf.nest`, which fails on a mapping that it cannot construct.
    if type(x) in (dict, collections.OrderedDict):
        return type(x)((key, _copied(value)) for key, value in x.items())
    return type(x)(map(_copied, x)) if type(x) in (list, tuple) else x


def _can_convert(op: Any) -> bool:
    if not isinstance(op, keras.Layer) or tf.executing_eagerly():
        return False
    return runs_user_code(op) and getattr(op, "quantization_mode", None) is None


def _side_effects(graph: Graph, start: int, old_functions: set[str]) -> Iterator[str]:
    types = [op.type for op in graph.get_operations()[start:]]
    for name in graph._functions.keys() - old_functions:
        types += [node.op for node in graph._functions[name].cached_definition.node_def]
    return filter(_SIDE_EFFECTS.fullmatch, types)


def _call_converted(layer: Layer, args: Any, kwargs: dict[str, Any]) -> Any:
    converted = internals.tf_convert(
        layer.call,
        internals.ControlStatusCtx(internals.Status.ENABLED),
        user_requested=True,  # `Lambda.call` too, to reach its function.
    )
    with converted_layer.set_to(layer):
        return converted(*args, **kwargs)
