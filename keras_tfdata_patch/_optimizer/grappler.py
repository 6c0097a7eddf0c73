"""Settles the arithmetic as TensorFlow would have, before any pass sees it.

TensorFlow does not run a pipeline function as it was written. Its own optimiser,
Grappler, first turns `x * a * b` into `x * (a * b)`, `x / sqrt(y)` into
`x * rsqrt(y)`, and more, where what it knows of the shapes allows. Each of these
changes bits, and none would happen inside a kernel of ours. So we ask Grappler
for its version of the function, and optimise that. When it later meets our
version, we hide from it what would let it go further than it would have.
"""

import dataclasses
import re
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._compat import graph_internals
from keras_tfdata_patch._compat.graph_internals import AttrValue
from keras_tfdata_patch._core.aliases import DType
from keras_tfdata_patch._optimizer.inference import Inference
from keras_tfdata_patch._optimizer.ir import Attributes, Block, Node, Value, dtype_attr

_COMMUTATIVE = ("BitwiseXor", "Equal", "LogicalAnd", "LogicalOr", "Mul", "NotEqual")


def settle(block: Block, inference: Inference) -> Block:
    question = _Question()
    outputs = question.add_block(block, _Scope())
    answer = graph_internals.run_grappler(question.graph, question.fetches)
    definitions = {definition.name: definition for definition in answer.node}
    return _Answer(question, definitions, inference).read(block, outputs)


@dataclasses.dataclass
class _Scope:
    """The function, or one of its branches."""

    outer: "_Scope | None" = None
    prefix: str = ""
    predicate: str = ""
    names: dict[Value, str] = dataclasses.field(default_factory=dict)

    @property
    def pivot(self) -> list[str]:
        """As in TensorFlow, a branch's constants and calls wait for it to be taken."""
        return ["^" + self.predicate.removesuffix(":0")] if self.outer else []


class _Question:
    """A `GraphDef`, with branches lowered to `Switch` and `Merge` as TensorFlow does.

    Ops keep their names, since Grappler orders terms of one size by name.
    """

    def __init__(self) -> None:
        self.graph = graph_internals.GraphDef()
        self.fetches: list[str] = []
        #: The values that Grappler cannot change.
        self.given: dict[str, Value] = {}
        self.originals: dict[str, Node] = {}
        #: The inputs of pinned nodes and conditionals, and the outputs of the latter.
        self.sinks: dict[Node, list[str]] = {}
        self.merges: dict[Node, list[str]] = {}
        self.inputs: dict[str, list[str]] = {}

    def add_block(self, block: Block, scope: _Scope) -> list[str]:
        for node in block.nodes:
            inputs = [self._name(value, scope) for value in node.inputs]
            name = scope.prefix + node.name
            if node.pinned or node.branches:
                self.sinks[node] = list(map(self._sink, node.inputs, inputs))
            if node.pinned:
                names = self._add_pinned(node, inputs)
            elif node.branches:
                names = self.merges[node] = self._add_branches(node, name, scope)
            else:
                inputs += scope.pivot if node.is_argument or not inputs else []
                name = self._add(name, node.type, inputs, node.attrs)
                names = [f"{name}:{index}" for index in range(len(node.outputs))]
                self.originals[name] = node
            scope.names.update(zip(node.outputs, names, strict=True))
        return [self._sink(x, self._name(x, scope)) for x in block.outputs]

    def _add(self, name: str, op: str, inputs: list[str], attrs: Attributes) -> str:
        if name in self.inputs:
            name = f"{name}/.{len(self.inputs):06}"
        self.inputs[name] = inputs = [tensor.removesuffix(":0") for tensor in inputs]
        device = graph_internals.CPU
        self.graph.node.add(name=name, op=op, input=inputs, attr=attrs, device=device)
        return name

    def _fetch(self, name: str, op: str, inputs: list[str], attrs: Attributes) -> str:
        self.fetches.append(self._add(name, op, inputs, attrs))
        return self.fetches[-1]

    def _sink(self, value: Value, name: str) -> str:
        return self._fetch(".sink", "Identity", [name], {"T": dtype_attr(value.dtype)})

    def _argument(self, value: Value) -> str:
        name = ".predicate" if value.tensor is None else value.tensor.op.name
        if value.tensor is not None and value.tensor.op.type == "Placeholder":
            name = re.sub(r"\W", "_", name.lower())  # As in a function's signature.
        dtype, shape = dtype_attr(value.dtype), AttrValue(shape=value.shape.as_proto())
        # Grappler does not trust the shape that a `Placeholder` declares.
        fed = self._add(".fed", "Placeholder", [], {"dtype": dtype, "shape": shape})
        name = self._fetch(name, "EnsureShape", [fed], {"T": dtype, "shape": shape})
        self.given[f"{name}:0"] = value
        return f"{name}:0"

    def _name(self, value: Value, scope: _Scope) -> str:
        if value not in scope.names and scope.outer is None:
            scope.names[value] = self._argument(value)
        elif value not in scope.names and scope.outer is not None:
            inputs = [self._name(value, scope.outer), scope.predicate]
            switch = self._add("Func", "Switch", inputs, {"T": dtype_attr(value.dtype)})
            scope.names[value] = f"{switch}:1"
        return scope.names[value]

    def _add_pinned(self, node: Node, inputs: list[str]) -> list[str]:
        is_static = all(value.size is not None for value in node.outputs)
        if is_static or graph_internals.names_a_function(node.attrs):
            return list(map(self._argument, node.outputs))
        # Grappler can then tell which unknown sizes are equal.
        name = self._fetch(node.name, node.type, inputs, node.attrs)
        outputs = {f"{name}:{index}": x for index, x in enumerate(node.outputs)}
        self.given.update(outputs)
        return list(outputs)

    def _add_branches(self, node: Node, name: str, outer: _Scope) -> list[str]:
        results = []
        for index, branch in enumerate(node.branches):
            predicate = self._argument(Value(tf.bool, tf.TensorShape(())))
            scope = _Scope(outer, f"{name}/{index}/", predicate)
            results.append(self.add_block(branch, scope))
        merges = []
        for value, *names in zip(node.outputs, *results, strict=True):
            attrs = {"T": dtype_attr(value.dtype), "N": AttrValue(i=len(names))}
            merges.append(self._fetch(f"{name}/output", "Merge", names, attrs))
        return merges


class _Answer:
    """Reads the function, or one branch, back from Grappler's graph."""

    def __init__(
        self,
        question: _Question,
        definitions: dict[str, Any],
        inference: Inference,
        outer: "_Answer | None" = None,
    ) -> None:
        self._question, self._definitions = question, definitions
        self._inference, self._outer = inference, outer
        self._values = {} if outer else dict(question.given)
        self._nodes: list[Node] = []

    def read(self, old: Block, outputs: list[str]) -> Block:
        for node in old.nodes:
            if node.pinned or node.branches:
                node.inputs = list(map(self.source_of, self._question.sinks[node]))
                self._read_branches(node)
                self._nodes.append(node)
        results = list(map(self.source_of, outputs))
        return Block(self._nodes, results)

    def _inputs(self, name: str) -> list[str]:
        definition = self._definitions[name]
        names = [x for x in definition.input if not x.startswith("^")]
        is_sum = definition.op == "AddV2" and definition.attr["T"].type != tf.string
        if is_sum or definition.op in _COMMUTATIVE:
            # Grappler has sorted them by name, which makes equal branches differ.
            before = self._question.inputs.get(name) or names
            if before[0] == names[1] or before[-1] == names[0]:
                names.reverse()
            names.sort(key=lambda x: self._definitions[x.partition(":")[0]].op)
        return [name if ":" in name else f"{name}:0" for name in names]

    def _read_branches(self, node: Node) -> None:
        merges = self._question.merges.get(node, [])
        for index, branch in enumerate(node.branches):
            inner = _Answer(self._question, self._definitions, self._inference, self)
            outputs = [self._definitions[merge].input[index] for merge in merges]
            node.branches[index] = inner.read(branch, outputs)
        for merge, value in zip(merges, node.outputs, strict=False):
            self._values[f"{merge}:0"] = value

    def source_of(self, sink: str) -> Value:
        return self._value(self._inputs(sink)[0])

    def _value(self, tensor: str) -> Value:
        stack = [tensor]
        while stack:
            name = stack[-1].partition(":")[0]
            if stack[-1] in self._values:
                stack.pop()
            elif self._outer and self._definitions[name].op == "Switch":
                self._values[stack.pop()] = self._outer.source_of(name)
            elif missing := [x for x in self._inputs(name) if x not in self._values]:
                stack += reversed(missing)
            else:
                for index, value in enumerate(self._read_node(name)):
                    self._values[f"{name}:{index}"] = value
        return self._values[tensor]

    def _read_node(self, name: str) -> list[Value]:
        definition = self._definitions[name]
        inputs = [self._values[tensor] for tensor in self._inputs(name)]
        attrs = {k: v for k, v in definition.attr.items() if not k.startswith("_")}
        if definition.op == "_UnaryOpsComposition":
            for op_type in attrs.pop("op_names").list.s:
                inputs = self._append(Node(op_type.decode(), inputs, attrs))
            return inputs
        node = Node(definition.op, inputs, attrs)
        old = self._question.originals.get(name)
        if old and old.type == node.type and _shapes(old.inputs) == _shapes(inputs):
            node.returning(old.outputs)  # They may have been told more by `set_shape`.
        return self._append(node)

    def _append(self, node: Node) -> list[Value]:
        self._inference.refine(node)
        self._nodes.append(node)
        return node.outputs


def _shapes(values: list[Value]) -> list[tuple[DType, tf.TensorShape]]:
    return [(value.dtype, value.shape) for value in values]
