"""Adds nodes to the current graph, as ops."""

import collections
import functools
from collections.abc import MutableMapping

import tensorflow as tf

from keras_tfdata_patch._compat import graph_internals
from keras_tfdata_patch._core.types import Op, Tensor
from keras_tfdata_patch._optimizer import grappler
from keras_tfdata_patch._optimizer.ir import Block, Node, Value

Tensors = MutableMapping[Value, Tensor]


def fence(tensor: Tensor, name: str | None = None) -> Tensor:
    """The same tensor. Neither Grappler nor fusion reaches across, and it is free."""
    return tf.raw_ops.PreventGradient(input=tensor, name=name)


def write(block: Block) -> list[Tensor]:
    """Gives the outputs. The old ops stay, unused, and TensorFlow prunes them."""
    tensors: Tensors = {}
    outputs = _write_block(block, tensors)
    # Last, so that an error before this leaves the function as it was.
    for node in block.nodes:
        if node.pinned:
            _redirect(node.pinned, [_tensor(x, tensors) for x in node.inputs])
    return outputs


def _redirect(op: Op, inputs: list[Tensor]) -> None:
    for position, (old, new) in enumerate(zip(op.inputs, inputs, strict=True)):
        if old is not new:
            graph_internals.replace_input(op, position, new)


def _tensor(value: Value, tensors: Tensors) -> Tensor:
    return tensors[value] if value.tensor is None else value.tensor


def _write_block(block: Block, tensors: Tensors) -> list[Tensor]:
    for node in block.nodes:
        if not node.pinned:
            results = _write_node(node, tensors)
            for value, tensor in zip(node.outputs, results, strict=True):
                if not tensor.shape.is_fully_defined():
                    tensor.set_shape(value.shape)
                tensors[value] = tensor
    return [_tensor(value, tensors) for value in block.outputs]


def _write_node(node: Node, tensors: Tensors) -> list[Tensor]:
    inputs = [_tensor(value, tensors) for value in node.inputs]
    if node.function:
        # Grappler would not see the shapes, which decide how it rounds what follows.
        return [tf.ensure_shape(x, x.shape) for x in node.function(*inputs)]
    if node.type == "AddN":
        with tf.name_scope("terms"):  # Grappler sorts them by name.
            inputs = [fence(x, f"{n:06}") for n, x in enumerate(inputs)]
        return graph_internals.add_op(node.type, inputs, node.attrs)
    if not node.branches:
        inputs = [
            fence(tensor) if grappler.would_merge(value, node) else tensor
            for value, tensor in zip(node.inputs, inputs, strict=True)
        ]
        return graph_internals.add_op(node.type, inputs, node.attrs)
    branches = [
        functools.partial(_write_block, branch, collections.ChainMap({}, tensors))
        for branch in node.branches
    ]
    if node.type == "If":
        return tf.nest.flatten(tf.cond(inputs[0], *branches))
    return tf.nest.flatten(tf.switch_case(inputs[0], branches))
