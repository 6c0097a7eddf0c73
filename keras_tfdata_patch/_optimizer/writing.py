"""Adds nodes to the current graph, as ops."""

import functools
from collections.abc import Callable, Hashable

import tensorflow as tf

from keras_tfdata_patch._aliases import Op, Tensor
from keras_tfdata_patch._optimizer import internals
from keras_tfdata_patch._optimizer.ir import Block, Node, Value
from keras_tfdata_patch._optimizer.shape_inference import fingerprint

_SUMS = ("Add", "AddV2")
#: Grappler may regroup an op with an input that one of these made: `x * (a * b)`.
_REGROUPED = {
    **dict.fromkeys(_SUMS, (*_SUMS, "Div", "Mul", "RealDiv")),
    **dict.fromkeys(("Div", "RealDiv"), ("Sqrt",)),
    "Log": _SUMS,
    # It takes `not x <= y` for `x > y`, which differs for NaN.
    "LogicalNot": ("Greater", "GreaterEqual", "Less", "LessEqual"),
    "Mul": ("Mul",),
    "Sub": ("Exp",),
}
#: It looks through these, where they do nothing.
_REMOVED = ("Cast", "Identity", "PreventGradient", "Reshape", "StopGradient")


def fence(tensor: Tensor) -> Tensor:
    """Returns `tensor` behind a free op, at which XLA ends a loop."""
    return tf.raw_ops.PreventGradient(input=tensor)


def opaque(tensor: Tensor, shape: tf.TensorShape | None = None) -> Tensor:
    """Returns `tensor` behind an op that Grappler cannot look through."""
    result = tf.raw_ops.PlaceholderWithDefault(input=tensor, shape=None)
    result.set_shape(tensor.shape if shape is None else shape)
    return result


def write(block: Block) -> list[Tensor]:
    """Gives the outputs. The old ops stay in the graph, unused."""
    writer = _Writer({})
    outputs = writer.write(block)
    kept = [(x.kept, [*map(writer.tensor, x.inputs)]) for x in block.nodes if x.kept]
    # Last, so that an error before this leaves the function as it was.
    for op, inputs in kept:
        _redirect(op, inputs)
    return outputs


def write_body(block: Block, arguments: dict[Value, Tensor]) -> list[Tensor]:
    """Writes `block` into a new function, and returns its outputs."""
    return _Writer(arguments).write(block)


def joined(
    step: Callable[[Tensor], list[Tensor]], steps: Tensor | int, like: list[Value]
) -> list[Tensor]:
    """A loop that concatenates what `step` gives for each index."""

    def body(index: Tensor, *arrays: tf.TensorArray) -> tuple[Tensor, ...]:
        pairs = zip(arrays, step(index), strict=True)
        return index + 1, *(array.write(index, x) for array, x in pairs)

    arrays = [tf.TensorArray(x.dtype, steps, infer_shape=False) for x in like]
    _, *arrays = tf.while_loop(
        lambda index, *_: index < steps, body, (0, *arrays), parallel_iterations=1
    )
    return [array.concat() for array in arrays]


def _redirect(op: Op, inputs: list[Tensor]) -> None:
    for position, (old, new) in enumerate(zip(op.inputs, inputs, strict=True)):
        if old is not new:
            internals.replace_input(op, position, new)


class _Writer:
    """Writes one graph: the function, or one of its branches."""

    def __init__(self, tensors: dict[Value, Tensor]) -> None:
        self._tensors = tensors
        #: Each graph makes those that it reads, because a capture costs more.
        self._constants: dict[Hashable, Tensor] = {}

    def write(self, block: Block) -> list[Tensor]:
        for node in block.nodes:
            if not node.kept and node.type != "Const":
                results = self._write_node(node)
                self._tensors.update(zip(node.outputs, results, strict=True))
        return [self.tensor(value) for value in block.outputs]

    def tensor(self, value: Value) -> Tensor:
        if value in self._tensors:
            return self._tensors[value]
        if (node := value.made_by("Const")) is None:
            return value.tensor
        if (key := fingerprint(node.attrs)) not in self._constants:
            (self._constants[key],) = internals.add_op("Const", [], node.attrs)
        return self._constants[key]

    def _input(self, value: Value, reader: Node) -> Tensor:
        operand, tensor = value, self.tensor(value)
        if reader.type not in _REGROUPED or value.dtype.is_integer:
            return tensor
        while node := operand.made_by(*_REMOVED):
            operand = node.inputs[0]
        return opaque(tensor) if operand.made_by(*_REGROUPED[reader.type]) else tensor

    def _write_node(self, node: Node) -> list[Tensor]:
        inputs = [self._input(value, node) for value in node.inputs]
        if node.function:
            outputs = node.function(*inputs)
        elif node.branches:
            outputs = self._write_conditional(node, *inputs)
        else:
            outputs = internals.add_op(node.type, inputs, node.attrs)
        for value, tensor in zip(node.outputs, outputs, strict=True):
            if not tensor.shape.is_fully_defined():
                tensor.set_shape(value.shape)
        return outputs

    def _write_conditional(self, node: Node, picker: Tensor) -> list[Tensor]:
        branches = [
            functools.partial(_Writer(self._tensors).write, branch)
            for branch in node.branches
        ]
        if node.type == "If":
            return tf.nest.flatten(tf.cond(picker, *branches))
        return tf.nest.flatten(tf.switch_case(picker, branches))
