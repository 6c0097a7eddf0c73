"""Adds the way out to the errors that native code raises on graph tensors."""

import re

_GRAPH_TENSOR = r"(SymbolicTensor|symbolic `?tf\.Tensor|EagerTensor)"

_ADVICE = (
    (
        r"(?:Symbolic|Eager|Ragged|Sparse)Tensor'? object has no attribute '(\w+)'",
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
        r"as a Python `bool`",
        "A Python `if` or `while` cannot test a graph tensor inside a layer's "
        "`call`. Write `keras.ops.cond`, `keras.ops.where` or "
        "`keras.ops.while_loop` instead.",
    ),
    (
        r"Iterating over a symbolic",
        "A Python loop cannot run over a graph tensor. Write `keras.ops.map`, "
        "`keras.ops.fori_loop` or `keras.ops.unstack` instead.",
    ),
    (
        _GRAPH_TENSOR,
        "A graph tensor has no value yet, so `jax.numpy`, `torch` and NumPy "
        "functions cannot take it. Write the `keras.ops` function instead. For "
        "code that has none, use `tf.numpy_function`.",
    ),
)
_PREFIX = "\n\nkeras_tfdata_patch: "


def add_advice(error: Exception) -> None:
    """Extends the message of `error`, if it is one that we can explain."""
    message = error.args[0] if error.args else None
    if not isinstance(message, str) or _PREFIX in message:
        return
    # Keras appends the layer's arguments, which name graph tensors in any error.
    cause = message.partition("\n\nArguments received by")[0]
    for pattern, advice in _ADVICE:
        if match := re.search(pattern, cause):
            error.args = (
                message + _PREFIX + advice.format(*match.groups()),
                *error.args[1:],
            )
            return
