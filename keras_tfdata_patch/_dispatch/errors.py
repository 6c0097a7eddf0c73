"""Adds the cause and the way out to the errors that code raises on graph tensors.

One message can have several causes. A Python `if` on a tensor is the user's to
rewrite, unless it stands in Keras. So the advice also goes by the traceback.
"""

import re
import sys
import traceback
from types import FrameType

import tensorflow as tf

_GRAPH_TENSOR = r"(?:SymbolicTensor|symbolic `?tf\.Tensor|EagerTensor)"
_IF = r"as a Python `bool`"
_LOOP = r"Iterating over a symbolic"
_NUMBER = (
    r"(?:int|float)\(\) argument .* not 'SymbolicTensor'"
    r"|'SymbolicTensor' object cannot be interpreted as an integer"
    r"|(?:must be real number|integers or slices), not SymbolicTensor"
    r"|len is not well defined"
)
_NONE = (
    r"NoneType|None values not supported|Failed to convert elements of .*None"
    r"|must have a known shape|must be fully-defined"
)
_NO_RANK = r"(?i)unknown (?:rank|TensorShape)|<unknown>|no shape|\brank\b|\bndim\b"

_UNKNOWN_RANK = (
    "A tensor here has an unknown rank, and Keras needs to know it. Give "
    "`tf.io.decode_image` the argument `expand_animations=False`. After "
    "`tf.numpy_function`, `tf.py_function` or `tf.io.parse_tensor`, write "
    "`x = tf.ensure_shape(x, shape)`, with `None` for each size that varies."
)
_RAGGED = (
    "To run any code on each row of a ragged batch, write `keras.ops.map(fn, batch)`, "
    "or map it before `ragged_batch`. To make the batch dense, pad it with "
    "`keras.utils.pad_sequences`."
)
_STATIC_SIZES = (
    "Give the tensor static sizes with `tf.ensure_shape`, a resize, a decoder's "
    "`channels=3` or `batch(size, drop_remainder=True)`."
)
_FOR_KERAS = (
    (
        _NONE,
        "Keras's own code{place} may need a size that is unknown here. "
        f"{_STATIC_SIZES}",
    ),
    (
        rf"{_IF}|{_LOOP}|{_NUMBER}|{_GRAPH_TENSOR}",
        "Keras's own code{place} needs a Python value, and got a graph tensor. "
        f"That is either an unknown size or one of your arguments. {_STATIC_SIZES} "
        "Pass an argument as a Python value, and choose between several with "
        "`keras.ops.switch`.",
    ),
)
_FOR_NATIVE_OPS = (
    (
        _GRAPH_TENSOR,
        "A Keras op ran on the native backend, which cannot take a graph tensor. "
        "Move the call out of `native_scope()` or `build()`.",
    ),
)
_FOR_USERS = (
    (
        r"(?:Symbolic|Eager|Sparse)Tensor'? object has no attribute '(\w+)'",
        "A graph tensor has no `.{0}`. Write the `keras.ops` function instead, as "
        "in `keras.ops.reshape(x, shape)` for `x.reshape(shape)`, "
        '`keras.ops.cast(x, "float32")` for `x.astype()` or `x.float()`, and '
        "`keras.ops.slice_update` for `x.at[...]`.",
    ),
    (
        rf"{_GRAPH_TENSOR}' object does not support item assignment",
        "A graph tensor cannot be changed in place. Write `keras.ops.where`, "
        "`keras.ops.slice_update` or `keras.ops.scatter_update` instead.",
    ),
    (
        _IF,
        "AutoGraph has not converted this Python `if` or `while`, so it cannot test a "
        "graph tensor. AutoGraph needs the source, in a file. Write `keras.ops.cond`, "
        "`keras.ops.where` or `keras.ops.while_loop` instead. For `min` and `max`, "
        "write `keras.ops.minimum` and `keras.ops.maximum`, and for `assert` a check "
        "of `tf.debugging`.",
    ),
    (
        _LOOP,
        "A Python loop cannot run over a graph tensor here. Write `keras.ops.map`, "
        "`keras.ops.fori_loop` or `keras.ops.unstack` instead.",
    ),
    (
        r"must (?:also be initialized|have the same dtype) in the (?:main|else)"
        r"|aug_(?:body|orelse) .* not a Tensor",
        "An `if` on a graph tensor is a branch of the graph, so both sides must give "
        "each variable a tensor of one dtype. Cast before it, as with "
        '`keras.ops.cast(x, "float32")`. To choose between functions, write '
        "`keras.ops.switch`.",
    ),
    (
        rf"{_NUMBER}|Tensor is unhashable",
        "A graph tensor, such as an unknown size, cannot become a Python number. "
        'Keep it a tensor: write `keras.ops.cast(x, "int32")` for `int(x)`, '
        "`keras.ops.shape(x)[0]` for `len(x)`, `keras.ops.fori_loop` for `range`, "
        "and `keras.ops` functions for those of `math`. For `choices[draw]`, write "
        "`keras.ops.switch(draw, choices, x)` if they are functions or layers, and "
        "`keras.ops.take` if they are values.",
    ),
    (
        _NONE,
        "If this `None` is from `x.shape`, it is a size that varies. Write "
        "`keras.ops.shape(x)` instead, which has a tensor in its place, and "
        '`keras.ops.cast(size, "int32")` for `int(size)`.',
    ),
    (
        _GRAPH_TENSOR,
        "A graph tensor has no value yet, so `jax.numpy`, `torch` and NumPy "
        "functions cannot take it. Write the `keras.ops` function instead. For "
        "code that has none, use `tf.numpy_function`.",
    ),
)
_PREFIX = "\n\nkeras_tfdata_patch: "
#: Packages that only raise the error, for a call that someone else wrote.
_MESSENGERS = sys.stdlib_module_names | {
    __name__.partition(".")[0],
    *("jax", "jaxlib", "numpy", "optree", "tensorflow", "torch"),
}


def add_advice(error: Exception) -> None:
    """Extends the message of `error`, if it is one that we can explain."""
    message = _message_of(error)
    if message and _PREFIX not in message and (advice := _advice_for(error)):
        error.args = (message + _PREFIX + advice, *error.args[1:])


def asks_for_value(error: Exception) -> bool:
    """Whether Python code wanted a graph tensor as a bool, a number or a sequence."""
    cause = _message_of(error).partition(_PREFIX)[0]
    return bool(re.search(f"{_IF}|{_LOOP}|{_NUMBER}", cause))


def for_unknown_rank(message: str) -> ValueError:
    return ValueError(message + _PREFIX + _UNKNOWN_RANK)


def for_ragged_batch(message: str, cause: Exception | None = None) -> ValueError:
    if cause is not None:
        message += f"\n\n{type(cause).__name__}: {cause}".partition(_PREFIX)[0]
    return ValueError(message + _PREFIX + _RAGGED)


def _message_of(error: BaseException | None) -> str:
    message = error.args[0] if error and error.args else None
    return message if isinstance(message, str) else ""


def _first_raised(error: BaseException) -> BaseException:
    """Keras and AutoGraph raise a copy with a longer message and fewer frames."""
    while (inner := error.__context__) and (text := _message_of(inner).strip()):
        if text.splitlines()[0] not in _message_of(error):
            break
        error = inner
    return error


def _advice_for(error: BaseException) -> str | None:
    error = _first_raised(error)
    # Keras appends the layer's arguments, which name graph tensors in any error.
    cause = _message_of(error).partition("\n\nArguments received by")[0]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    shapes = _shapes_in(frames)
    if re.search(r"\bRagged(?:Size|Tensor)\b", cause):
        return _RAGGED
    if re.search(f"{_NO_RANK}|{_NONE}", cause):
        if any(shape.rank is None for shape in shapes):
            return _UNKNOWN_RANK
    author = next(filter(_wrote_the_call, reversed(frames)), None)
    module = _module_of(author) if author else ""
    table: tuple[tuple[str, str], ...] = _FOR_USERS
    if re.match(r"keras\.src\.backend\.(jax|torch)\b", module):
        table = _FOR_NATIVE_OPS
    elif re.match(r"keras(_hub|_cv|_rs)?\.", module):
        table = _FOR_KERAS
    for pattern, advice in table:
        if pattern == _NONE and all(shape.is_fully_defined() for shape in shapes):
            continue
        if match := re.search(pattern, cause):
            return advice.format(*match.groups(), place=_place_of(author))
    return None


def _place_of(frame: FrameType | None) -> str:
    if frame is None or _module_of(frame).endswith(".traceback_utils"):
        return ""  # Keras has filtered its other frames out.
    return f" (`{frame.f_code.co_qualname}` in `{_module_of(frame)}`)"


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _wrote_the_call(frame: FrameType) -> bool:
    asks_for_value = frame.f_code.co_name == "convert_to_numpy"
    return not asks_for_value and _module_of(frame).partition(".")[0] not in _MESSENGERS


def _shapes_in(frames: list[FrameType]) -> list[tf.TensorShape]:
    """The shapes of the graph tensors that the code nearest to the error holds."""
    for frame in reversed(frames):
        values = list(frame.f_locals.values())
        for nest in [x for x in values if type(x) in (dict, list, tuple)]:
            values.extend(nest.values() if isinstance(nest, dict) else nest)
        shapes = [x.shape for x in values if tf.is_symbolic_tensor(x)]
        if shapes:
            return shapes
    return []
