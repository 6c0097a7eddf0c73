"""Gives the arguments of an op the dtypes, and the bits, of the eager call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch import _older_keras
from keras_tfdata_patch._aliases import Nest
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import context, hooks, ops, scopes, tensors
from keras_tfdata_patch._dispatch.context import Mode
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import (
    control_flow,
    dtypes,
    eager_values,
    narrowing,
    operands,
)
from keras_tfdata_patch._patching import Function, around, replacing

_CONVERSIONS = frozenset({"array", "cast", "convert_to_tensor"})


@around(*hooks.ROUTE_OP)
def keep_64_bits(
    original: Function, native_op: Function, op: Function, args: Any, kwargs: Any
) -> Any:
    """Branches must agree in dtype, and native ops narrow their constants."""
    if op.__name__ in control_flow.OPS and context.in_non_native_graph():
        return control_flow.widening(ops.run_on_tensorflow, op, args, kwargs)
    is_native = native_op is not op and not ops.needs_tensorflow(op, args, kwargs)
    given = args
    if is_native and op.__name__ in _CONVERSIONS and args:
        given = (narrowing.with_wide_integers(args[0]), *args[1:])
    if is_native and narrowing.would_wrap((given, kwargs)):
        with _eagerly():
            result = ops.run_on_tensorflow(op, given, kwargs)
    else:
        result = original(native_op, op, given, kwargs)
    if op.__name__ == "shape":
        eager_values.note_sizes(result)
    if _has_lost_bits(result, op, (args, kwargs)):
        _note_64_bits(result, op, args, kwargs)
    return result


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    with tf.init_scope(), tf.device("CPU:0"), context.changed(eager=True):
        yield


def _has_lost_bits(result: Any, op: Function, arguments: Nest) -> bool:
    """Whether `result` is native, and was computed from constants with more bits."""
    # The other families leave answers open, such as the sign of a singular vector.
    if keras_internals.family_of(op) not in ("core", "math", "numpy"):
        return False
    results, leaves = tensors.leaves(result), tensors.leaves(arguments)
    return (
        context.in_non_native_graph()
        and any(native.is_tensor(x) and not dtypes.is_64_bit(x) for x in results)
        and not any(
            ops.is_beyond_native(x) and not narrowing.is_noted(x) for x in leaves
        )
        and narrowing.may_lose_bits(leaves)
    )


def _note_64_bits(result: Any, op: Function, args: Any, kwargs: Any) -> None:
    """Computes a native `result` once more, without narrowing the arguments."""
    with _eagerly():
        args, kwargs = operands.prepared(op, args, kwargs, as_64_bit=True)
        args, kwargs = tensors.map_leaves(tensors.to_tensorflow, (args, kwargs))
        try:
            with context.changed(mode=Mode.TENSORFLOW):
                precise = ops.call(op, args, kwargs)
        except (AttributeError, TypeError, ValueError, tf.errors.OpError):
            return  # The call works natively, so its result stands.
    for pair in zip(tensors.leaves(result), tensors.leaves(precise), strict=False):
        narrowing.note(*pair)


@around(*hooks.IS_BEYOND_NATIVE)
def is_64_bit_dtype(original: Function, value: Any) -> bool:
    """JAX would truncate a constant that is meant to match a 64-bit element."""
    from_element = isinstance(value, tf.DType) or (
        context.current().layer is not None and isinstance(value, str)
    )
    is_wide = native.truncates_64_bits and from_element and dtypes.is_64_bit(value)
    return is_wide or original(value)


@around(*hooks.CONVERT_ARGUMENTS)
def promote_arguments(original: Function, op: Function, args: Any, kwargs: Any) -> Any:
    """The TensorFlow backend refuses lists, and rounds Python floats."""
    if context.in_non_native_graph():
        args, kwargs = operands.prepared(op, args, kwargs)
    dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
    if not (op.__name__ in _CONVERSIONS and args and dtype):
        args, kwargs = eager_values.as_in_eager_call((args, kwargs))
    elif eager_values.of(args[0]):  # A cast starts from all the bits that there are.
        args = (tf.identity(eager_values.most_precise(args[0])), *args[1:])
    arguments = original(op, args, kwargs)
    if not native.is_foreign:
        return arguments
    has_64_bits = any(map(dtypes.is_64_bit, tensors.leaves(arguments)))
    if not (has_64_bits or _native_keeps_64_bits()):
        arguments = tensors.map_leaves(dtypes.narrow, arguments)
    return tensors.map_leaves(_with_eager_results, arguments)


def _native_keeps_64_bits() -> bool:
    """Whether native ops promote to 64 bits when an argument has them."""
    with scopes.natively():
        if keras.backend.result_type("float64") != "float64":
            return False
        # 3.10 never narrows a dtype itself, and leaves that to the backend.
        return _older_keras.HAS_X64_MODE or native.has_dtype(np.dtype("float64"))


def _with_eager_results(value: Any) -> Any:
    if not ops.is_function(value):
        return value
    return lambda *args, **kw: eager_values.as_in_eager_call(value(*args, **kw))


@replacing(
    "keras.src.backend.config",
    "__class__",
    while_tracing=True,
    needed=native.is_foreign and _older_keras.HAS_X64_MODE,
)
def answer_explicit_x64(module_class: type) -> type:
    """Ops would truncate 64-bit elements to 32 bits, as Keras's `config` says.

    Every op asks for the mode. Unlike a new function, a new class of the module can
    come and go without `torch.compile` noticing.
    """
    look_up: Function = module_class.__getattribute__

    class Config(module_class):
        def __getattribute__(self, name: str) -> Any:
            if name == "x64_mode" and context.routing():
                return lambda: "explicit_x64"
            return look_up(self, name)

    return Config


@replacing(
    "keras.src.backend.common.dtypes",
    "BIT64_TO_BIT32_DTYPE",
    while_tracing=True,
    needed=native.is_foreign and not _older_keras.HAS_X64_MODE,
)
def narrow_outside_traces(table: dict[str, str]) -> dict[str, str]:
    """Older releases truncate 64-bit elements by this table."""
    return _older_keras.narrowing_table(context.routing)(table)
