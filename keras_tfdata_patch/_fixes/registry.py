"""Which function stands in for each faulty function of Keras.

A function has at most one fix, whose docstring names the fault. A fix takes Keras's
function, and hands over to it whatever that gets right. One that never does so names
it `_`, and is used only if Keras's code is one that it was written against. The ops of
the TensorFlow backend are registered with `fixes`, and need no patch of their own.
All else is a patch, which `patches` keeps to pipelines.

A fix for an error, or for a result that lost information, applies everywhere.
On the TensorFlow backend, a fix for an answer that is `wrong_by_numpy` leaves the
model's own graphs alone, which must agree with its eager calls. A fix that only
exchanges a defensible answer for the other backends' is marked `changes_results`.
It is off on the TensorFlow backend, where the old answer is the model's.
"""

import functools
import inspect
from typing import Any

from keras_tfdata_patch import _known_code
from keras_tfdata_patch._compat.keras_internals import tensorflow_op
from keras_tfdata_patch._dispatch import context, hooks, scopes, tensors
from keras_tfdata_patch._dispatch.context import Topic
from keras_tfdata_patch._graph_helpers import arguments_of
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import (
    Decorator,
    Function,
    MissingTargetError,
    Names,
    Test,
    around,
    only,
)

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
            result = _with_defaults(table[op], result)
    return result


def _with_defaults(fix: Function, op: Function) -> Function:
    """Gives `fix` every argument of `op` by position, so that it repeats no default."""
    signature = inspect.signature(op)

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        return fix(op, *given.args, **given.kwargs)

    return call


def fixes(
    family: str,
    *names: str,
    changes_results: bool = False,
    wrong_by_numpy: bool = False,
    is_upgrade: bool = False,
) -> Decorator:
    """Registers `fix(original, ...)` for each of the ops that this Keras has."""
    table = _upgrades if is_upgrade else _fixes

    def register(fix: Function) -> Function:
        outside_models = only(context.in_non_native_graph, fix)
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


def patches(
    owner: Names,
    attribute: Names,
    when: Test | None = context.in_non_native_graph,
    **options: Any,
) -> Decorator:
    """Like `around`, but by default the fix leaves a model's own graphs alone."""

    def register(fix: Function) -> Function:
        replaces = {"replaces": _known_code.replaces(fix)}
        return around(owner, attribute, when, **replaces | options)(fix)

    return register


def on_graph_tensors(fix: Function) -> Function:
    """Calls `fix` with all arguments by name, if any of them is a graph tensor.

    It is for a function that is written above the backends, and so is not routed.
    """

    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = arguments_of(original, *args, **kwargs)
        if not any(map(tensors.is_graph_value, tensors.leaves(given))):
            return original(*args, **kwargs)
        with scopes.pipeline_device():
            return fix(original, **tensors.map_leaves(tensors.to_tensorflow, given))

    return functools.wraps(fix)(call)


@around(*hooks.CALL_OP)
def _call_fixed(original: Function, op: Function, args: Any, kwargs: Any) -> Any:
    """Many of TensorFlow's ops fail at unknown sizes, or are wrong."""
    return original(fixed(op) if op in _fixes or op in _upgrades else op, args, kwargs)


def note_mend(name: str, fault: str) -> None:
    """Tells `assert_matches_eager` that the eager call of `name` has this fault."""
    context.note(Topic.MENDS, f"`{name}`: {fault}")
