"""Turns the ops of a graph that is being traced into nodes."""

from collections.abc import Hashable, Iterable, Sequence

import tensorflow as tf

from keras_tfdata_patch._aliases import Graph, Op, Tensor
from keras_tfdata_patch._optimizer import internals
from keras_tfdata_patch._optimizer.ir import Block, Node, Value
from keras_tfdata_patch._optimizer.shape_inference import fingerprint, kind

#: The name scope of the ops that the optimiser adds.
SCOPE = "keras_optimized"

_CONDITIONALS = {"StatelessIf": "If", "StatelessCase": "Case"}
# A copy of a larger constant would only bloat the graph.
_LARGEST_COPIED = 2**18


def needed(ops: Sequence[Op], outputs: Iterable[Tensor]) -> list[Op]:
    """Returns the ops that an output or a side effect depends on, producers first."""
    roots = [op for op in ops if internals.is_stateful(op)]
    roots += [output.op for output in outputs]
    # Creation order is not enough, once an op has been given a newer input.
    waiting, order = set(ops), []
    stack = [(op, False) for op in reversed(roots)]
    while stack:
        op, is_ready = stack.pop()
        if is_ready:
            order.append(op)
        elif op in waiting:
            waiting.remove(op)
            producers = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
            stack += [
                (op, True),
                *((producer, False) for producer in reversed(producers)),
            ]
    return order


class Reader:
    """Reads one graph. Calls of pure functions are inlined, as TensorFlow will."""

    def __init__(self, given: Iterable[tuple[Tensor, Value]] | None = None) -> None:
        self._is_inner = given is not None
        self._values = {tensor.name: value for tensor, value in given or ()}
        self._nodes: list[Node] = []
        self._small: dict[Hashable, list[Value]] = {}

    def read(self, ops: Sequence[Op], outputs: Sequence[Tensor]) -> Block:
        """Returns the block of `ops`. Each op must come after those that it reads."""
        staying = {producer for op in ops for producer in op.control_inputs}
        for op in ops:
            if op.type == "Placeholder" or self._is_huge_constant(op):
                continue
            results = None if op in staying else self._copy(op)
            for tensor, value in zip(
                op.outputs, results or self._keep(op), strict=True
            ):
                self._values[tensor.name] = value
        return Block(self._nodes, [self._value(tensor) for tensor in outputs])

    def _is_huge_constant(self, op: Op) -> bool:
        if self._is_inner or op.type != "Const" or op.control_inputs:
            return False
        return bool(op.outputs[0].shape.num_elements() > _LARGEST_COPIED)

    def _value(self, tensor: Tensor) -> Value:
        if tensor.name not in self._values:
            self._values[tensor.name] = Value(tensor.dtype, tensor.shape, None, tensor)
        return self._values[tensor.name]

    def _add(self, node: Node, op: Op) -> list[Value]:
        node.outputs = [Value(x.dtype, x.shape, node) for x in op.outputs]
        self._nodes.append(node)
        return node.outputs

    def _keep(self, op: Op) -> list[Value]:
        inputs = [self._value(tensor) for tensor in op.inputs]
        node = Node(op.type, inputs, internals.attributes(op), kept=op)
        for value, tensor in zip(self._add(node, op), op.outputs, strict=True):
            value.tensor = tensor
        return node.outputs

    def _copy(self, op: Op) -> list[Value] | None:
        """Adds nodes that compute what `op` does, or gives `None` if it must stay."""
        inputs = [self._value(tensor) for tensor in op.inputs]
        if not is_pure(op):
            return None
        if op.type in _CONDITIONALS:
            return self._copy_conditional(op, inputs)
        if (callee := internals.inlined_graph(op)) is not None:
            return self._inline(read_function(callee, inputs))
        attrs = internals.attributes(op)
        if internals.names_a_function(attrs):
            return None
        results = [Value(x.dtype, x.shape) for x in op.outputs]
        if any(x.shape.rank is None or x.may_be_large for x in results):
            return self._add(Node(op.type, inputs, attrs), op)
        # Each layer makes the same constants and sizes again. Large ops stay apart,
        # since one that two sides of a `where` shared could not be skipped.
        key = op.type, fingerprint(attrs), *inputs, *map(kind, results)
        if key not in self._small:
            self._small[key] = self._add(Node(op.type, inputs, attrs), op)
        return self._small[key]

    def _copy_conditional(self, op: Op, inputs: list[Value]) -> list[Value] | None:
        picker, *arguments = inputs
        graphs = internals.branch_graphs(op)
        blocks = (read_function(graph, arguments) for graph in graphs)
        branches = [block for block in blocks if block]
        if len(branches) < len(graphs) or picker.shape.rank != 0:
            return None
        if op.type == "StatelessIf" and picker.dtype != tf.bool:
            return None
        if op.type == "StatelessIf" and op.inputs[0].op.type == "Const":
            return self._inline(branches[not tf.get_static_value(op.inputs[0])])
        return self._add(Node(_CONDITIONALS[op.type], [picker], branches=branches), op)

    def _inline(self, block: Block | None) -> list[Value] | None:
        if block is None:
            return None
        self._nodes += block.nodes
        return block.outputs


def read_function(graph: Graph, arguments: Sequence[Value]) -> Block | None:
    """The body of a function of `arguments`, or `None` if an op in it must stay."""
    reader = Reader(zip(graph.inputs, arguments, strict=True))
    block = reader.read(needed(graph.get_operations(), graph.outputs), graph.outputs)
    return None if any(node.kept for node in block.nodes) else block


def is_pure(op: Op) -> bool:
    if internals.is_stateful(op) or op.control_inputs or SCOPE in op.name:
        return False
    if op.device and "CPU" not in op.device.upper():
        return False
    handles = (tf.resource, tf.variant)
    return not any(tensor.dtype in handles for tensor in (*op.inputs, *op.outputs))
