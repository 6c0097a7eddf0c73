"""Writes conditionals that repeat as one function, which each of them calls.

`AugMix` has nine equal switches. TensorFlow would copy and optimise each before
the first element, which takes longer than tracing them did.
"""

import collections
import itertools
from collections.abc import Callable, Hashable

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._dispatch import scopes
from keras_tfdata_patch._optimizer import shape_inference, writing
from keras_tfdata_patch._optimizer.ir import Block, Node, Value

# A call costs about as much as passing over this many ops that do not run.
_FEWEST_OPS = 32


def share(block: Block, speed_up: Callable[[Block], None] | None = None) -> None:
    """Replaces equal conditionals by calls. `speed_up` changes their one body."""
    alike = collections.defaultdict[Hashable, list[_Copy]](list)
    for node in block.nodes:
        alone = Block([node], node.outputs)
        # Behind a call, no pass could tell which unknown sizes are equal.
        if node.branches and not (speed_up and alone.has_unknown_sizes()):
            copy = _Copy(alone)
            alike[copy.structure].append(copy)
    calls: dict[Node, Node] = {}
    for copies in alike.values():
        if len(copies) > 1 and copies[0].size >= _FEWEST_OPS:
            originals = (copy.block.nodes[0] for copy in copies)
            calls.update(zip(originals, _calls(copies, speed_up), strict=True))
    for node in itertools.filterfalse(calls.__contains__, block.nodes):
        for branch in node.branches:
            share(branch, speed_up)
            if branch.is_rare and (copy := _Copy(branch)).size >= _FEWEST_OPS:
                branch.nodes = _calls([copy])  # It is then prepared on demand.
                branch.outputs = branch.nodes[0].outputs
    new = {
        old: value
        for node, call in calls.items()
        for old, value in zip(node.outputs, call.outputs, strict=True)
    }
    block.nodes = [calls.get(node, node) for node in block.nodes]
    block.replace(new)


class _Copy:
    """A block, as its structure and the constants and outer values put into it."""

    def __init__(self, block: Block) -> None:
        self.block, self.size = block, 0
        self.given: list[Value] = []
        self._numbers: dict[Value, int] = {}
        self.structure = self._describe(block), *map(shape_inference.kind, self.given)

    def _number(self, value: Value) -> int:
        if value not in self._numbers:
            self._numbers[value] = len(self._numbers)
            self.given.append(value)
        return self._numbers[value]

    def _describe(self, block: Block) -> Hashable:
        lines = []
        for node in (node for node in block.nodes if node.type != "Const"):
            inputs = tuple(map(self._number, node.inputs))
            branches = tuple(map(self._describe, node.branches))
            self._numbers.update(zip(node.outputs, itertools.count(len(self._numbers))))
            kinds = tuple(map(shape_inference.kind, node.outputs))
            attrs = shape_inference.fingerprint(node.attrs)
            lines.append((node.type, node.function, attrs, inputs, branches, kinds))
        self.size += len(lines)
        return *lines, tuple(map(self._number, block.outputs))


def _is_one_constant(values: tuple[Value, ...]) -> bool:
    nodes = [node for value in values if (node := value.made_by("Const"))]
    contents = {shape_inference.fingerprint(node.attrs) for node in nodes}
    return len(nodes) == len(values) and len(contents) == 1


def _calls(
    copies: list[_Copy], speed_up: Callable[[Block], None] | None = None
) -> list[Node]:
    """The call that takes the place of each copy."""
    slots = zip(*(copy.given for copy in copies), strict=True)
    varies = [not _is_one_constant(values) for values in slots]
    arguments = [list(itertools.compress(copy.given, varies)) for copy in copies]
    parameters = {x: Value(x.dtype, x.shape) for x in arguments[0]}
    body = copies[0].block
    body.replace(parameters)
    if speed_up:
        speed_up(body)
    function = _function(body, [*parameters.values()])
    return [
        Node("Call", inputs, function=function).returning(copy.block.outputs)
        for copy, inputs in zip(copies, arguments, strict=True)
    ]


def _function(block: Block, arguments: list[Value]) -> Callable[..., list[Tensor]]:
    dtypes, pending = [value.dtype for value in block.outputs], [(block, arguments)]

    def shared(*inputs: Tensor) -> list[Tensor]:
        block, arguments = pending.pop()  # The function must not keep the nodes.
        for tensor, value in zip(inputs, arguments, strict=True):
            tensor.set_shape(value.shape)
        with tf.device("CPU:0"):  # The ops of a call would go to a GPU by default.
            return writing.write_body(block, dict(zip(arguments, inputs, strict=True)))

    # Grappler would believe the shapes of a signature, and they may be untrue.
    specs = [tf.TensorSpec(None, value.dtype) for value in arguments]
    with scopes.outside_graph(), tf.device(None):
        concrete = tf.function(
            shared, autograph=False, experimental_attributes={"_noinline": True}
        ).get_concrete_function(*specs)
    # A call of its own would get the constant folding that `tf.data` turns off.
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True

    def call(*inputs: Tensor) -> list[Tensor]:
        # Grappler would make a copy of the function for each set of constants.
        args = [writing.opaque(x) if x.op.type == "Const" else x for x in inputs]
        return tf.raw_ops.PartitionedCall(
            args=args, Tout=dtypes, f=concrete, config_proto=config.SerializeToString()
        )

    return call
