"""What a rule is, the walk that applies rules, and ways to make new nodes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Graph
from keras_tfdata_patch._optimizer import internals, reading, xla_ops
from keras_tfdata_patch._optimizer.ir import (
    Array,
    Attributes,
    Block,
    Node,
    Value,
    dtype_attr,
)
from keras_tfdata_patch._optimizer.shape_inference import Inference, kind
from keras_tfdata_patch._optimizer.summary import Summary


@dataclasses.dataclass(frozen=True)
class Declined:
    """Why a rule leaves a node as it is."""

    reason: str


#: The values that take the place of a node's outputs, or why none do.
Outcome = Sequence[Value] | Declined


@dataclasses.dataclass(frozen=True)
class Rule:
    op_types: tuple[str, ...]
    #: The work that it saves for each element, in units of one element written.
    saves: int
    apply: Callable[[Node, "Editor"], Outcome]


def rule(*op_types: str, saves: int = 8) -> Callable[..., Rule]:
    """Makes a function the rule for ops of these types, or for all if none is given."""
    return functools.partial(Rule, op_types, saves)


class Editor:
    """Holds the state of one optimisation."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.inference = Inference()
        #: The work that the changes so far save, in units of one element written.
        self.gains = 0.0
        #: The names of the kernels so far.
        self.kernels: set[str] = set()
        self._nodes: list[Node] = []
        self._traces: dict[Hashable, Graph] = {}

    def fire(self, name: str, node: Node, saves: int = 8) -> None:
        self.summary.fired.append(name)
        self.gains += saves * max(x.likely_size for x in (*node.inputs, *node.outputs))

    def decline(self, name: str, reason: str, node: Node | None = None) -> None:
        if node is None or _takes_time(node):
            self.summary.declined.append((name, reason))

    def rewrite(self, block: Block, *rules: Rule) -> None:
        """Tries `rules` on each node, after the nodes that it reads."""
        self._rewrite(block, rules, {})
        block.prune()

    def _rewrite(
        self, block: Block, rules: Sequence[Rule], new: dict[Value, Value]
    ) -> None:
        with self.collecting() as nodes:
            for node in block.nodes:
                node.inputs = [new.get(value, value) for value in node.inputs]
                for branch in node.branches:
                    self._rewrite(branch, () if branch.is_rare else rules, new)
                for old, value in zip(
                    node.outputs, self._apply(node, rules), strict=True
                ):
                    if old is not value:
                        value.shape = value.shape.merge_with(old.shape)
                        new[old] = value
        block.nodes = nodes
        block.outputs = [new.get(value, value) for value in block.outputs]

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Node]]:
        """Gives the list that new nodes go to."""
        outer, self._nodes = self._nodes, []
        yield self._nodes
        self._nodes = outer

    def _apply(self, node: Node, rules: Sequence[Rule]) -> Sequence[Value]:
        for each in rules:
            if each.op_types and node.type not in each.op_types:
                continue
            outcome = each.apply(node, self)
            if not isinstance(outcome, Declined):
                if _takes_time(node):
                    self.fire(each.apply.__name__, node, each.saves)
                return outcome
            if each.op_types:
                self.decline(each.apply.__name__, outcome.reason, node)
        self.append(node)
        return node.outputs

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
            "value": internals.AttrValue(tensor=tf.make_tensor_proto(array, dtype)),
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
        block = reading.read_function(self._traces[key], inputs)
        assert block is not None, f"`{function.__name__}` has side effects"
        for node in block.walk():
            node.trusted = True
            self.inference.refine(node)
        return block

    def copy(self, block: Block, new: dict[Value, Value]) -> Block:
        """A copy that reads `new` values, and whose shapes follow from theirs alone."""
        block = block.copy(new)
        for node in block.walk():
            for value in node.outputs:
                value.shape = tf.TensorShape(None)
            self.inference.refine(node)
        return block


def _takes_time(node: Node) -> bool:
    if node.type in ("Shape", *xla_ops.VIEWS):
        return False
    if node.type == "Cast" and node.inputs[0].dtype == node.outputs[0].dtype:
        return False
    return any(value.may_be_large for value in (*node.inputs, *node.outputs))
