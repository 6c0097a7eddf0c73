"""Which function stands in for each op of Keras's TensorFlow backend.

An op has at most one fix. It takes Keras's function, and hands over to it whatever
that gets right. A fix that never does so names it `_`, and is used only if Keras's
code is one that it was written against.

A fix for an error, or for a result that lost information, applies everywhere.
On the TensorFlow backend, a fix for an answer that is `wrong_by_numpy` leaves the
model's own graphs alone, which must agree with its eager calls. A fix that only
exchanges a defensible answer for the other backends' is marked `changes_results`.
It is off on the TensorFlow backend, where the old answer is the model's.
"""

import functools
from collections.abc import Callable
from typing import Any

from keras_tfdata_patch import _known_code
from keras_tfdata_patch._compat.keras_internals import tensorflow_op
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._dispatch.context import Topic
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, MissingTargetError, around

_fixes: dict[Function, Function] = {}
#: What makes an op of an older release work as the newest does. Its fix gets that.
_upgrades: dict[Function, Function] = {}
#: Why each op that has lost its fix has lost it.
LEFT_OUT: dict[str, str] = {}


@functools.cache
def fixed(op: Function) -> Function:
    """Returns the version of an op of the TensorFlow backend for graph tensors."""
    result = op
    for table in (_upgrades, _fixes):
        if op in table:
            result = functools.update_wrapper(functools.partial(table[op], result), op)
    return result


@around
def call_fixed(original: Function, op: Function, args: Any, kwargs: Any) -> Any:
    return original(fixed(op) if op in _fixes or op in _upgrades else op, args, kwargs)


def fixes(
    family: str,
    *names: str,
    changes_results: bool = False,
    wrong_by_numpy: bool = False,
    is_upgrade: bool = False,
) -> Callable[[Function], Function]:
    """Registers `fix(original, ...)` for each of the ops that this Keras has."""
    table = _upgrades if is_upgrade else _fixes

    def register(fix: Function) -> Function:
        def outside_models(original: Function, *args: Any, **kwargs: Any) -> Any:
            if context.in_non_native_graph():
                return fix(original, *args, **kwargs)
            return original(*args, **kwargs)

        for name in names:
            try:
                op = tensorflow_op(family, name)
                if op and _known_code.replaces(fix) and not _known_code.is_known(op):
                    raise MissingTargetError("its code has changed")
            except MissingTargetError as error:
                op, LEFT_OUT[name] = None, str(error)
            assert op not in table, f"`{name}` has a fix already."
            if op and (native.is_foreign or not changes_results):
                table[op] = outside_models if wrong_by_numpy else fix
        return fix

    return register


def note_mend(name: str, fault: str) -> None:
    """Tells `assert_matches_eager` that the eager call of `name` has this fault."""
    context.note(Topic.MENDS, f"`{name}`: {fault}")
