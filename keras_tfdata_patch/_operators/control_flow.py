"""Lets the branches of a `cond`, and a loop and its carry, meet in one dtype.

TensorFlow refuses them unless they agree. They often do not with a 64-bit element,
which the eager call would have cut to the 32 bits of everything else. A function's
dtypes are known only once it is traced, so if they widen what was traced before,
the whole op is traced again.
"""

import collections
import inspect
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Nest, TensorLike
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import dtypes, eager_values, operands
from keras_tfdata_patch._patching import Function

#: For each op, the parameters that hold its functions, and its carry.
OPS = {
    "cond": (("true_fn", "false_fn"), None),
    "switch": (("branches",), None),
    "fori_loop": (("body_fun",), "init_val"),
    "while_loop": (("body",), "loop_vars"),
    "scan": (("f",), "init"),
}


class _Widened(BaseException):
    """Abandons a trace. Keras would rewrite an `Exception`."""


class _Meeting:
    """Converts structures, leaf by leaf, to the dtypes of all that it has seen."""

    def __init__(self, keeps_arrays: bool) -> None:
        self._keeps_arrays = keeps_arrays
        self._seen: dict[int, list[TensorLike]] = collections.defaultdict(list)
        self._dtypes: dict[int, DType] = {}

    def __call__(self, structure: Nest) -> Any:
        before = dict(self._dtypes)
        places = iter(range(len(tensors.leaves(structure))))
        structure = tensors.map_leaves(lambda x: self._meet(next(places), x), structure)
        if not before.items() <= self._dtypes.items():
            raise _Widened
        return structure

    def _meet(self, place: int, leaf: TensorLike) -> TensorLike:
        if dtypes.kind_of(leaf) is None:
            return leaf
        seen = self._seen[place]
        seen.append(eager_values.as_in_eager_call(leaf))
        if self._keeps_arrays and all(
            isinstance(x, np.ndarray | np.generic) for x in seen
        ):
            dtype = tf.as_dtype(np.result_type(*seen))
        else:
            dtype = operands.dtype_of(seen)
        self._dtypes[place] = dtype
        if eager_values.of(leaf):  # Its dtype is settled now.
            return tf.identity(operands.to_dtype(leaf, dtype))
        is_ready = isinstance(leaf, tensors.TENSOR_TYPES) and leaf.dtype == dtype
        return leaf if is_ready else operands.to_dtype(leaf, dtype)


def widening(run: Function, op: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Gives `run(op, args, kwargs)`, with results and carries that agree in dtype."""
    functions, carry = OPS[op.__name__]
    call = inspect.signature(op).bind(*args, **kwargs)
    given = dict(call.arguments)
    if isinstance(given.get("pred"), bool):
        return run(op, args, kwargs)  # Only one branch is called.
    meet = _Meeting(keeps_arrays=carry is None or not native.is_foreign)

    def meeting(function: Function) -> Function:
        def traced(*inputs: Any) -> Any:
            outputs = function(*inputs)
            if op.__name__ == "scan":
                return meet(outputs[0]), *outputs[1:]
            return meet(outputs)

        return traced if callable(function) else function

    call.arguments.update({x: tensors.map_leaves(meeting, given[x]) for x in functions})
    while True:
        try:
            if carry is not None:
                call.arguments[carry] = meet(given[carry])
            return run(op, call.args, call.kwargs)
        except _Widened:
            continue
