"""The sweep's plain calls of ops, with lists and with 64-bit elements as operands."""

import keras
import numpy as np

from ..op_cases import PLAIN_CALLS, Constant
from .calls import Call

#: NumPy computes these in int64, which rounds or wraps around, and Keras in floats.
_NUMPY_KEEPS_INTEGERS = ("ops.correlate", "ops.reciprocal", "ops.vander")


def _changed(arguments, change):
    """Calls `change(place, array)` on each array, the closed-over ones included."""
    places = iter(range(len(keras.tree.flatten(arguments))))

    def convert(leaf):
        leaf = leaf.array if isinstance(leaf, Constant) else leaf
        return change(next(places), leaf) if isinstance(leaf, np.ndarray) else leaf

    return keras.tree.map_structure(convert, arguments)


def _with_lists(call):
    def rows(place, x):
        return list(map(np.array, x)) if place == 0 and x.ndim else x

    arguments = call.args, call.kwargs
    yield "list of rows", _changed(arguments, rows)
    for chosen in range(len(call.arrays)) if len(call.arrays) > 1 else ():
        yield (
            "list",
            _changed(arguments, lambda i, x, n=chosen: x.tolist() if i == n else x),
        )


def _as_float64(_, x):
    return np.array(x * np.float64(0.999)) if x.dtype == np.float32 else x


def _as_timestamps(_, x):
    """float32 holds only every 128th of these."""
    if x.dtype != np.float32:
        return x
    return np.array(
        1_700_000_000 + np.nan_to_num(x, posinf=0, neginf=0) * np.float64(99), "int64"
    )


def _with_64_bits(call):
    def beside(others):
        return lambda place, x: others(x) if place else _as_timestamps(place, x)

    changes = {"float64": _as_float64, "timestamps": _as_timestamps}
    if call.name in _NUMPY_KEEPS_INTEGERS:
        del changes["timestamps"]
    if len(call.arrays) > 1:
        changes["timestamps and float32"] = beside(lambda x: x)
        changes["timestamps and a list"] = beside(
            lambda x: (x + np.float64(1.7e9) if x.dtype == np.float32 else x).tolist()
        )
    if call.arrays[0].dtype == np.float32:
        for origin, change in changes.items():
            yield origin, _changed((call.args, call.kwargs), change)


def calls_with_other_operands():
    for name, args, kwargs in PLAIN_CALLS:
        plain = Call(name, "", *_changed((args, kwargs), lambda _, x: x))
        for origin, arguments in _with_lists(plain):
            yield Call(name, origin, *arguments)
        last = name.removeprefix("ops.")
        if hasattr(keras.ops.numpy, last) and hasattr(np, last):
            for origin, arguments in _with_64_bits(plain):
                yield Call(name, origin, *arguments, is_beyond_eager=True)
