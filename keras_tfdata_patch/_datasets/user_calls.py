"""Finds the call in the user's code that is making a dataset.

One call, such as `bucket_by_sequence_length` or `image_dataset_from_directory`,
makes many stages, with functions that the user has never heard of.
"""

import dataclasses
import functools
import inspect
from types import FrameType
from typing import Any

import tensorflow as tf

_LIBRARIES = ("tensorflow.", "keras.", "keras_tfdata_patch.")
#: Their public functions are what users call. Other frames are decorators.
_APIS = ("tensorflow.python.data.", "keras.src.utils.")
_KEY = "<user call>"


@dataclasses.dataclass(eq=False)
class UserCall:
    #: Such as `map(augment)`.
    text: str


def current() -> UserCall:
    """Returns the user's call that is under way. All its stages get one object."""
    # Not this frame: a cycle through `frames` would keep all callers' variables.
    frames, frame = [], getattr(inspect.currentframe(), "f_back", None)
    while frame and _module(frame).startswith(_LIBRARIES):
        frames.append(frame)
        frame = frame.f_back
    # A frame has no identity that outlives it, so it carries ours.
    variables = frames[-1].f_locals
    if _KEY not in variables:
        texts = (_text(x) for x in reversed(frames) if _module(x).startswith(_APIS))
        variables[_KEY] = UserCall(next(filter(None, texts), ""))
    return variables[_KEY]


def _module(frame: FrameType) -> str:
    """The module of a function. Top-level code is a script, whatever its module."""
    is_script = frame.f_code.co_name == "<module>"
    return "" if is_script else frame.f_globals.get("__name__", "")


def _text(frame: FrameType) -> str:
    name, code, variables = frame.f_code.co_name, frame.f_code, frame.f_locals
    if name == "__init__":
        name = type(variables["self"]).__name__.removesuffix("V2")
    if name.startswith("_") or name == "apply" or "traceback" in _module(frame):
        return ""
    arguments = (variables.get(x) for x in code.co_varnames[: code.co_argcount])
    functions = [name_of(x) for x in arguments if _is_function(x)]
    return f"{name}({', '.join(functions)})" if functions else name


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type | tf.data.Dataset)


def name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    if inspect.ismethod(function):
        return f"{name_of(function.__self__)}.{function.__name__}"
    name = getattr(function, "__name__", None) or getattr(function, "name", None)
    return str(name or type(function).__name__).strip("<>")
