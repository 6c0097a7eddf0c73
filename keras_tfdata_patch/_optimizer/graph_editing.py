"""Copies, evaluates and rewires the ops of a graph that is being traced."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._compat import graph_internals
from keras_tfdata_patch._core.types import Op, Tensor

_LARGEST_CONSTANT = 2**14


def copy_op(op: Op, inputs: list[Any]) -> list[Any]:
    """Adds a copy of `op` to the current graph, and returns its outputs."""
    graph = tf.compat.v1.get_default_graph()
    with tf.device(op.device):
        copy = graph._create_op_internal(
            op.type,
            inputs,
            [output.dtype for output in op.outputs],
            attrs={k: v for k, v in op.node_def.attr.items() if k != "_class"},
        )
    for old, new in zip(op.outputs, copy.outputs, strict=True):
        new.set_shape(old.shape)
    return list(copy.outputs)


def copy_ops(
    ops: Iterable[Any],
    replaced: dict[Any, Any],
    copy: Callable[[Any, list[Any]], list[Any]] = copy_op,
) -> dict[Any, Any]:
    """Copies `ops`. `replaced`, and the result, map `tensor.ref()` to a new tensor."""
    new = dict(replaced)
    for op in ops:
        outputs = copy(op, [new.get(x.ref(), x) for x in op.inputs])
        new.update(zip((x.ref() for x in op.outputs), outputs, strict=True))
    return new


def redirect(old: Any, new: Any, consumers: Iterable[Any]) -> None:
    for op in consumers:
        for position, tensor in enumerate(op.inputs):
            if tensor is old:
                op._update_input(position, new)


def needed(ops: list[Op], outputs: list[Any]) -> list[Any]:
    """Those of `ops`, in order, that the outputs or a side effect depend on."""
    wanted = {output.op for output in outputs}
    for op in reversed(ops):
        if op in wanted or op._is_stateful:
            wanted.update([op], op.control_inputs, (x.op for x in op.inputs))
    return [op for op in ops if op in wanted]


def size_of(tensor: Tensor) -> int | None:
    return tensor.shape.num_elements()


class Constants:
    """Finds the values of the small tensors that do not depend on the element."""

    def __init__(self, ops: list[Op]) -> None:
        self._values: dict[Any, Any] = {}
        self._scratch = tf.Graph()
        for op in ops:
            values = self._evaluate(op)
            self._values.update(zip((x.ref() for x in op.outputs), values, strict=True))

    def get(self, tensor: Tensor) -> Any:
        """The value of `tensor` as an array, or `None`."""
        if tensor.ref() not in self._values:  # It was made before `ops`.
            is_small = self._is_small(tensor)
            self._values[tensor.ref()] = (
                tf.get_static_value(tensor) if is_small else None
            )
        return self._values[tensor.ref()]

    @staticmethod
    def _is_small(tensor: Tensor) -> bool:
        size = size_of(tensor)
        is_number = tensor.dtype.is_numeric or tensor.dtype.is_bool
        return is_number and size is not None and size <= _LARGEST_CONSTANT

    def _evaluate(self, op: Op) -> list[Any]:
        unknown = [None] * len(op.outputs)
        if (
            op._is_stateful
            or op.control_inputs
            or not all(map(self._is_small, op.outputs))
        ):
            return unknown
        if op.type in ("Const", "Placeholder", "Rank", "Shape", "Size"):
            return [tf.get_static_value(op.outputs[0])]
        values = [self.get(tensor) for tensor in op.inputs]
        calls_function = any(a.HasField("func") for a in op.node_def.attr.values())
        if calls_function or any(value is None for value in values):
            return unknown
        with self._scratch.as_default():
            inputs = [
                tf.constant(value, tensor.dtype)
                for value, tensor in zip(values, op.inputs, strict=True)
            ]
            return [
                graph_internals.try_evaluate_constant(x) for x in copy_op(op, inputs)
            ]
