"""Refuses the Python code that AutoGraph would get wrong in silence."""

import contextlib
import inspect
import random
import re
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._autograph import internals
from keras_tfdata_patch._autograph.conversion import converted_layer
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._patching import Function, around

_PYTHON_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_TORCH_DRAWS = re.compile(r"rand\w*|(bernoulli|multinomial|normal|poisson|uniform)_?")


@around(f"{internals.AUTOGRAPH}.impl.api", "_call_unconverted", while_tracing=True)
def refuse_python_draws(original: Function, function: Any, /, *rest: Any) -> Any:
    """A converted layer would keep one draw of Python's or NumPy's for good.

    This sees each function that converted code calls, and that is not converted.
    """
    check_for_draw(function)
    return original(function, *rest)


def check_for_draw(function: Any) -> None:
    layer = converted_layer.value
    if layer is not None and _draws_in_python(function):
        raise TypeError(
            f"Layer '{layer.name}' draws with `{function.__qualname__}`, which "
            "runs once, when it is traced, so every element would get the same "
            "numbers. Use `keras.random`."
        )


def _draws_in_python(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or type(owner).__module__
    if module == "torch":
        return bool(_TORCH_DRAWS.fullmatch(getattr(function, "__name__", "")))
    return isinstance(owner, _PYTHON_GENERATORS)


@around(
    f"{internals.AUTOGRAPH}.operators.control_flow",
    ("_tf_if_stmt", "_tf_while_stmt"),
    while_tracing=True,
)
def refuse_python_changes(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A converted layer would append to a list whatever its test says."""
    if (layer := converted_layer.value) is None:
        return original(*args, **kwargs)
    functions = list(filter(inspect.isfunction, args))
    before = [(name, x, _items(x)) for name, x in _containers("", functions, set())]
    try:
        result = original(*args, **kwargs)
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        if "__autograph_" in last.filename and (last.line or "").startswith("raise "):
            raise TypeError(
                f"Layer '{layer.name}' has a `raise` in an `if` or a loop that "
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
                f"Layer '{layer.name}' changes `{name}` in an `if` or a loop "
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
    elif value is converted_layer.value:
        parts = [(f"self.{key}", x) for key, x in vars(value).items() if key[0] != "_"]
    elif inspect.isfunction(value):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        for key, cell in cells:
            with contextlib.suppress(ValueError):  # It has no value yet.
                parts.append((key, cell.cell_contents))
    for part in parts:
        yield from _containers(*part, seen)
