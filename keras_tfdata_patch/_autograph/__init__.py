"""Lets people's own layers test graph tensors with Python's `if` and `while`."""

from keras_tfdata_patch._autograph import conversion, guards, numbers
from keras_tfdata_patch._patching import Patch

_AUTOGRAPH = "tensorflow.python.autograph"

PATCHES = (
    Patch(
        "keras:Operation",
        "__call__",
        conversion.call_or_convert,
        reason="AutoGraph stops at Keras, and so never reaches a layer's `call`.",
        while_tracing=True,
    ),
    Patch(
        f"{_AUTOGRAPH}.operators.py_builtins",
        "overload_of",
        numbers.overload_of,
        reason="AutoGraph has no `min` and `max`, and its numbers have 32 bits.",
        while_tracing=True,
    ),
    Patch(
        f"{_AUTOGRAPH}.impl.api",
        "_call_unconverted",
        guards.refuse_python_draws,
        reason="A converted layer would keep one draw of Python's or NumPy's for good.",
        while_tracing=True,
    ),
    Patch(
        f"{_AUTOGRAPH}.operators.control_flow",
        ("_tf_if_stmt", "_tf_while_stmt"),
        guards.refuse_python_changes,
        reason="A converted layer would append to a list whatever its test says.",
        while_tracing=True,
    ),
)
