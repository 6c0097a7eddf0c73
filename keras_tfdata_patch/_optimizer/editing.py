"""What passes share: a walk that replaces nodes, and ways to make new ones."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._compat import graph_internals
from keras_tfdata_patch._core.aliases import DType, Graph
from keras_tfdata_patch._optimizer import reading
from keras_tfdata_patch._optimizer.inference import Inference, kind
from keras_tfdata_patch._optimizer.ir import (
    Array,
    Attributes,
    Block,
    Node,
    Value,
    dtype_attr,
)

#: Gives the values that replace the outputs of a node, or `None` to keep it.
Rule = Callable[[Node, "Editor"], Sequence[Value] | None]


class Editor:
    """Holds the state of one optimisation."""

    def __init__(self, exact: bool) -> None:
        #: No bit may change. False under `jit_compile`.
        self.exact = exact
        self.inference = Inference()
        #: How often each rewrite that saves time was made.
        self.rewrites = collections.Counter[str]()
        self._nodes: list[Node] = []
        self._traces: dict[Hashable, Graph] = {}

    def rewrite(self, block: Block, *rules: Rule) -> None:
        """Tries `rules` on each node, after the nodes that it reads."""
        self._rewrite(block, rules, {})
        block.prune()

    def _rewrite(
        self, block: Block, rules: Sequence[Rule], new: dict[Value, Value]
    ) -> None:
        outer, self._nodes = self._nodes, []
        for node in block.nodes:
            node.inputs = [new.get(value, value) for value in node.inputs]
            for branch in node.branches:
                self._rewrite(branch, rules, new)
            for rule in () if node.pinned else rules:
                if (outputs := rule(node, self)) is not None:
                    new.update(zip(node.outputs, outputs, strict=True))
                    break
            else:
                self._nodes.append(node)
        block.outputs = [new.get(value, value) for value in block.outputs]
        block.nodes, self._nodes = self._nodes, outer

    def append(self, *nodes: Node) -> None:
        self._nodes += nodes

    def add(self, op_type: str, inputs: Sequence[Value], attrs: Attributes) -> Value:
        """Adds an op with one output, before the node that a rule is looking at."""
        node = Node(op_type, list(inputs), attrs)
        self.inference.refine(node)
        self.append(node)
        return node.outputs[0]

    def constant(self, array: Array, dtype: DType) -> Value:
        attrs = {
            "value": graph_internals.AttrValue(
                tensor=tf.make_tensor_proto(array, dtype)
            ),
            "dtype": dtype_attr(dtype),
        }
        return self.add("Const", [], attrs)

    def call(
        self, function: Callable[..., Any], *inputs: Value, **settings: Hashable
    ) -> list[Value]:
        """The same, for the ops that a function of TensorFlow tensors makes."""
        block = self.trace(function, *inputs, **settings)
        self.append(*block.nodes)
        return block.outputs

    def trace(
        self, function: Callable[..., Any], *inputs: Value, **settings: Hashable
    ) -> Block:
        key = function, *map(kind, inputs), *settings.items()
        if key not in self._traces:
            graph = self._traces[key] = tf.__internal__.FuncGraph("rewrite")
            with graph.as_default():
                graph.inputs = [
                    tf.raw_ops.Placeholder(dtype=x.dtype, shape=x.shape) for x in inputs
                ]
                graph.outputs = tf.nest.flatten(function(*graph.inputs, **settings))
        block = reading.read_function(self._traces[key], inputs, exact=False)
        assert block is not None, f"`{function.__name__}` has side effects"
        for node in block.walk():
            node.trusted = True
            self.inference.refine(node)
        return block

    def copy(self, block: Block, new: dict[Value, Value]) -> Block:
        """A copy that reads `new` values, with all that follows from their shapes."""
        nodes = []
        for old in block.nodes:
            node = dataclasses.replace(
                old,
                inputs=[new.get(value, value) for value in old.inputs],
                branches=[self.copy(branch, new) for branch in old.branches],
            ).returning(old.outputs)
            self.inference.refine(node)
            new.update(zip(old.outputs, node.outputs, strict=True))
            nodes.append(node)
        return Block(nodes, [new.get(value, value) for value in block.outputs])
