"""Lets people's own layers test graph tensors with Python's `if`, `min` and `max`.

A `call` first runs as it is written, so AutoGraph cannot change a layer that
works without it. Only if it asks a graph tensor for its value does it run once
more, converted. The first attempt leaves ops in the graph that nothing reads.
"""

import builtins
import collections
import contextlib
import functools
import inspect
import random
import re
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._compat import user_code_internals as internals
from keras_tfdata_patch._core import context, dtypes, errors, tensors
from keras_tfdata_patch._core.aliases import Graph, Layer, TensorLike
from keras_tfdata_patch._fixes.sequences.ragged_layers import is_built_in
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._random import sites
from keras_tfdata_patch._routing import counterparts

#: TensorFlow runs these even if nothing reads their results.
_SIDE_EFFECTS = re.compile(
    r"(Eager)?PyFunc|PrintV2|WriteFile|IteratorGetNext\w*|Assign\w*VariableOp"
    r"|ResourceScatter\w+|LookupTable(Insert|Remove)\w*"
)
_PYTHON_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_TORCH_DRAWS = re.compile(r"rand\w*|(bernoulli|multinomial|normal|poisson|uniform)_?")


class _Thread(threading.local):
    #: The layer whose converted `call` is running.
    layer: Layer | None = None


_thread = _Thread()


@around
def call_or_convert(original: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`Operation.__call__`, which is what calls `call`."""
    if not (context.in_non_native_graph() and can_convert(op)):
        return original(op, *args, **kwargs)
    graph = tf.compat.v1.get_default_graph()
    start, functions = graph.num_operations(), set(graph._functions)
    forget_draws = sites.bookmark()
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
    return _call_converted(op, *again)


def _copied(x: Any) -> Any:
    # Not `tf.nest`, which fails on a mapping that it cannot construct.
    if type(x) in (dict, collections.OrderedDict):
        return type(x)((key, _copied(value)) for key, value in x.items())
    return type(x)(map(_copied, x)) if type(x) in (list, tuple) else x


def can_convert(op: Any) -> bool:
    if not isinstance(op, keras.Layer) or tf.executing_eagerly():
        return False
    is_own = isinstance(op, keras.layers.Lambda) or not is_built_in(op)
    return is_own and getattr(op, "quantization_mode", None) is None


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
    outer, _thread.layer = _thread.layer, layer
    try:
        return converted(*args, **kwargs)
    finally:
        _thread.layer = outer


# What AutoGraph would get wrong in silence.


@around
def refuse_python_draws(original: Function, function: Any, /, *rest: Any) -> Any:
    """Sees each function that converted code calls, and that is not converted."""
    _check_for_draw(function)
    return original(function, *rest)


def _check_for_draw(function: Any) -> None:
    if _thread.layer is not None and _draws_in_python(function):
        raise TypeError(
            f"Layer '{_thread.layer.name}' draws with `{function.__qualname__}`, which "
            "runs once, when it is traced, so every element would get the same "
            "numbers. Use `keras.random`."
        )


def _draws_in_python(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or type(owner).__module__
    if module == "torch":
        return bool(_TORCH_DRAWS.fullmatch(getattr(function, "__name__", "")))
    return isinstance(owner, _PYTHON_GENERATORS)


@around
def refuse_python_changes(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For a branch or a loop, whose Python code runs once whatever the test says."""
    if _thread.layer is None:
        return original(*args, **kwargs)
    functions = list(filter(inspect.isfunction, args))
    before = [(name, x, _items(x)) for name, x in _containers("", functions, set())]
    try:
        result = original(*args, **kwargs)
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        if "__autograph_" in last.filename and (last.line or "").startswith("raise "):
            raise TypeError(
                f"Layer '{_thread.layer.name}' has a `raise` in an `if` or a loop that "
                "tests a graph tensor, so it would raise whatever the test says. "
                "Write a check of `tf.debugging` instead."
            ) from error
        raise
    for name, container, old in before:
        new = _items(container)
        changed = [
            new[key] for key in new if key not in old or old[key] is not new[key]
        ]
        # AutoGraph follows `x[key] = value`, and leaves a tensor there.
        if old.keys() - new.keys() or not all(
            map(tf.is_tensor, tensors.leaves(changed))
        ):
            raise TypeError(
                f"Layer '{_thread.layer.name}' changes `{name}` in an `if` or a loop "
                "that tests a graph tensor, so it would change for every element "
                "alike. Compute with tensors there, or write `keras.ops.switch`."
            )
    return result


def _items(container: Any) -> dict[Any, Any]:
    if isinstance(container, set):
        return dict.fromkeys(container)
    return dict(container if isinstance(container, dict) else enumerate(container))


def _containers(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The lists, sets and dictionaries that code can reach from `value`, by name."""
    if id(value) in seen:
        return
    seen.add(id(value))
    parts: list[tuple[str, Any]] = []
    if isinstance(value, dict | list | set):
        yield name, value
        parts = [(name, item) for item in _items(value).values()]
    elif value is _thread.layer:
        parts = [(f"self.{key}", x) for key, x in vars(value).items() if key[0] != "_"]
    elif inspect.isfunction(value):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        for key, cell in cells:
            with contextlib.suppress(ValueError):  # It has no value yet.
                parts.append((key, cell.cell_contents))
    for part in parts:
        yield from _containers(*part, seen)


# Python's functions of numbers.


@around
def overload_of(original: Function, function: Function) -> Function:
    """What converted code calls in place of a function that is written in C."""
    _check_for_draw(function)
    if context.in_non_native_graph():
        if function in (builtins.min, builtins.max):
            return functools.partial(_extreme, function)
        if function in (int, float) and _thread.layer is not None:
            return functools.partial(_number, function, original(function))
    return original(function)


def _extreme(builtin: Function, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not args:
        return builtin(*args, **kwargs)
    values = list(args[0]) if len(args) == 1 else args
    if not any(tf.is_symbolic_tensor(x) for x in values) or not all(
        map(_is_scalar, values)
    ):
        return builtin(values)
    if not all(isinstance(x, int | float) or counterparts.is_number(x) for x in values):
        op = keras.ops.minimum if builtin is builtins.min else keras.ops.maximum
        return functools.reduce(op, values)
    precise = list(map(counterparts.most_precise, values))
    if any(isinstance(x, float) or _is_float_tensor(x) for x in precise):
        dtype = tf.float64
    else:
        is_wide = any(
            dtypes.is_64_bit(x) if tf.is_tensor(x) else abs(x) > tf.int32.max
            for x in precise
        )
        dtype = tf.int64 if is_wide else tf.int32
    op = tf.minimum if builtin is builtins.min else tf.maximum
    extreme = functools.reduce(op, (tensors.to_dtype(x, dtype) for x in precise))
    return counterparts.as_number(extreme)


def _is_scalar(value: TensorLike) -> bool:
    return len(getattr(value, "shape", ())) == 0


def _is_float_tensor(value: TensorLike) -> bool:
    return bool(tf.is_tensor(value) and value.dtype.is_floating)


def _number(kind: type, autographs: Function, *args: Any, **kwargs: Any) -> Any:
    """AutoGraph's `int` and `float` have 32 bits, where Python's lose nothing."""
    x = args[0] if len(args) == 1 and not kwargs else None
    if not tf.is_symbolic_tensor(x) or args[0].dtype == tf.string:
        return autographs(*args, **kwargs)
    is_wide = dtypes.is_64_bit(x) and not counterparts.is_number(x)
    dtype = tf.float64 if kind is float else tf.int64 if is_wide else tf.int32
    value = tf.cast(counterparts.most_precise(x), dtype)
    return counterparts.as_number(tf.reshape(value, ()))
