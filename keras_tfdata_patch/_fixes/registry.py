"""Which function of Keras's TensorFlow backend each fix stands in for.

Each fix takes Keras's function, and hands over to it whatever it gets right.
An op may have several fixes, each around those that were registered before it.

A fix for an error, or for a result that lost information, applies everywhere.
On the TensorFlow backend, a fix for an answer that is `wrong_by_numpy` leaves the
model's own graphs alone, which must agree with its eager calls. A fix that only
exchanges a defensible answer for the other backends' is marked `changes_results`.
It is off on the TensorFlow backend, where the old answer is the model's.
"""

import functools
from collections.abc import Callable
from typing import Any

from keras_tfdata_patch._compat.keras_internals import tensorflow_op
from keras_tfdata_patch._core import context
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function

_fixes: dict[Function, Function] = {}


def fixed(function: Function) -> Function:
    """Returns the version of a TensorFlow backend op to use on graph tensors."""
    return _fixes.get(function, function)


def fixes(
    family: str,
    *names: str,
    changes_results: bool = False,
    wrong_by_numpy: bool = False,
) -> Callable[[Function], Function]:
    """Registers `fix(original, ...)`. An op that has moved stops the import."""

    def register(fix: Function) -> Function:
        def outside_models(original: Function, *args: Any, **kwargs: Any) -> Any:
            if context.in_non_native_graph():
                return fix(original, *args, **kwargs)
            return original(*args, **kwargs)

        for original in filter(None, (tensorflow_op(family, name) for name in names)):
            if native.is_foreign or not changes_results:
                chosen = outside_models if wrong_by_numpy else fix
                outer = functools.partial(chosen, fixed(original))
                _fixes[original] = functools.update_wrapper(outer, original)
        return fix

    return register
