"""Which function of Keras's TensorFlow backend each fix stands in for.

Each fix takes Keras's function, and hands over to it whatever it gets right.
A fix that would change the result of code that ran as TensorFlow without us is
marked `changes_results`, and is off there.
"""

import functools
from collections.abc import Callable

from keras_tfdata_patch._compat.keras_internals import tensorflow_op
from keras_tfdata_patch._core import context
from keras_tfdata_patch._patching import Function

_fixes: dict[Function, Function] = {}
_changing_fixes: dict[Function, Function] = {}


def fixed(function: Function) -> Function:
    """Returns the version of a TensorFlow backend op to use on graph tensors."""
    if context.ran_without_us():
        return _fixes.get(function, function)
    return _changing_fixes.get(function) or _fixes.get(function, function)


def fixes(
    family: str, *names: str, changes_results: bool = False
) -> Callable[[Function], Function]:
    """Registers `fix(original, ...)`. An op that has moved stops the import."""

    def register(fix: Function) -> Function:
        table = _changing_fixes if changes_results else _fixes
        for original in filter(None, (tensorflow_op(family, name) for name in names)):
            table[original] = functools.partial(fix, original)
        return fix

    return register
