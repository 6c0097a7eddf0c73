"""Adds nodes to the current graph, as ops."""

import functools

import tensorflow as tf

from keras_tfdata_patch._compat import graph_internals
from keras_tfdata_patch._core.aliases import Op, Tensor
from keras_tfdata_patch._optimizer import reordering
from keras_tfdata_patch._optimizer.ir import Block, Node, Value


def fence(tensor: Tensor) -> Tensor:
    """The same tensor, at which a kernel ends. Grappler removes it, so it is free."""
    return tf.raw_ops.PreventGradient(input=tensor)


def opaque(tensor: Tensor, name: str | None = None) -> Tensor:
    """The same tensor, of which Grappler knows only the shape."""
    if (rank := tensor.shape.rank) is None:
        return tf.raw_ops.PlaceholderWithDefault(input=tensor, shape=None, name=name)
    return tf.ensure_shape(tensor, [None] * rank, name)


def write(block: Block) -> list[Tensor]:
    """Gives the outputs. The old ops stay, unused, and TensorFlow prunes them."""
    writer = _Writer({})
    outputs = writer.write(block)
    pinned = [
        (node.pinned, [writer.input_of_pinned(x, node) for x in node.inputs])
        for node in block.nodes
        if node.pinned
    ]
    # Last, so that an error before this leaves the function as it was.
    for op, inputs in pinned:
        _redirect(op, inputs)
    return outputs


def write_body(block: Block, arguments: dict[Value, Tensor]) -> list[Tensor]:
    """The same, in a new function."""
    return _Writer(arguments).write(block)


def _redirect(op: Op, inputs: list[Tensor]) -> None:
    for position, (old, new) in enumerate(zip(op.inputs, inputs, strict=True)):
        if old is not new:
            graph_internals.replace_input(op, position, new)


class _Writer:
    """Writes one graph: the function, or one of its branches."""

    def __init__(self, tensors: dict[Value, Tensor]) -> None:
        self._tensors = tensors
        #: Each graph makes those that it reads, because a capture costs more.
        self._constants: dict[Value, Tensor] = {}

    def write(self, block: Block) -> list[Tensor]:
        for node in block.nodes:
            if not node.pinned and node.type != "Const":
                results = self._write_node(node)
                self._tensors.update(zip(node.outputs, results, strict=True))
        return [self.tensor(value) for value in block.outputs]

    def tensor(self, value: Value) -> Tensor:
        if value in self._tensors:
            return self._tensors[value]
        if (node := value.made_by("Const")) is None:
            return value.tensor
        if value not in self._constants:
            (self._constants[value],) = graph_internals.add_op("Const", [], node.attrs)
        return self._constants[value]

    def input_of_pinned(self, value: Value, node: Node) -> Tensor:
        is_new = value.tensor is None and not value.made_by("Const")
        hides = is_new and reordering.would_merge(value, node)
        return opaque(self.tensor(value)) if hides else self.tensor(value)

    def _write_node(self, node: Node) -> list[Tensor]:
        inputs = [self.tensor(value) for value in node.inputs]
        if node.function:
            # Grappler would not see the shapes, which decide how it rounds the rest.
            results = zip(node.function(*inputs), node.outputs, strict=True)
            return [tf.ensure_shape(tensor, value.shape) for tensor, value in results]
        if node.branches:
            outputs = self._write_conditional(node, *inputs)
        else:
            outputs = graph_internals.add_op(
                node.type, _hidden(node, inputs), node.attrs
            )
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


def _hidden(node: Node, inputs: list[Tensor]) -> list[Tensor]:
    if node.type == "AddN":
        with tf.name_scope("terms"):  # Grappler sorts them by name.
            return [opaque(x, f"{n:06}") for n, x in enumerate(inputs)]
    return [
        opaque(tensor) if reordering.would_merge(value, node) else tensor
        for value, tensor in zip(node.inputs, inputs, strict=True)
    ]
