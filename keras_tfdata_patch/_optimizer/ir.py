"""The form in which passes see a graph: cheap to copy, and free to change.

TensorFlow's own graphs cannot lose an op, and take 100 times longer to gain one.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Op, Tensor
from keras_tfdata_patch._optimizer.internals import AttrValue

#: An op's attributes, as `AttrValue` messages.
Attributes = dict[str, Any]
Array = np.ndarray[Any, Any]

#: A tensor with fewer elements costs less than the executor's work on its op.
LARGE = 2**13
_LIKELY_LENGTH, _LIKELY_PIXELS = 16, 2**17
#: The elements that the widest instructions work on at once.
VECTOR = 16
#: A last axis this short holds a pixel, and fills no vector.
FEW_CHANNELS = 4
#: A loop takes so many values at a time: they stay in the cache, and pay for a call.
PIECE = 3 * 2**15


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A tensor."""

    dtype: DType
    shape: tf.TensorShape
    #: `None` for an input of the function.
    node: "Node | None" = None
    #: The tensor that is in the graph already: an input, or a kept op's output.
    tensor: Tensor | None = None
    #: Its value, if that is small and does not depend on the element.
    constant: Array | None = None
    #: For sizes of which only some are known: a tensor that says which.
    stand_in: Tensor | None = None

    @property
    def size(self) -> int | None:
        return self.shape.num_elements()

    @property
    def is_large(self) -> bool:
        """Whether it is known to be large."""
        return (self.size or 0) >= LARGE

    @property
    def likely_size(self) -> int:
        """Its size, or a usual one if it looks like images or a clip."""
        known = [size for size in self.shape or () if size is not None]
        unknown = (self.shape.rank or 0) - len(known)
        if unknown == 1 and self.shape.rank > 2:
            known.append(_LIKELY_LENGTH)
        return math.prod(known) * (_LIKELY_PIXELS if unknown > 1 else 1)

    @property
    def may_be_large(self) -> bool:
        return self.likely_size >= LARGE

    def made_by(self, *types: str) -> "Node | None":
        node = self.node
        return node if node and node.type in types and not node.kept else None


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An op. Unless it is kept, it may be moved, copied or dropped."""

    type: str
    inputs: list[Value]
    attrs: Attributes = dataclasses.field(default_factory=dict)
    outputs: list[Value] = dataclasses.field(default_factory=list)
    #: The op, if it must be kept where it is. Only its inputs may be replaced.
    kept: Op | None = None
    #: Of an `If` or a `Case`, whose one input picks. They read outer values directly.
    branches: list["Block"] = dataclasses.field(default_factory=list)
    #: A rule made it, and vouches that its indices and casts are in range.
    trusted: bool = False
    #: What writes it, if it is not one op.
    function: Callable[..., list[Tensor]] | None = None

    def returning(self, like: Iterable[Value]) -> "Node":
        """Gives the node new outputs, with the dtypes and shapes of `like`."""
        self.outputs = [Value(value.dtype, value.shape, self) for value in like]
        return self

    def reads(self) -> list[Value]:
        """Its inputs, and the outer values that its branches use."""
        outer = (value for branch in self.branches for value in branch.free_values())
        return [*self.inputs, *outer]

    @property
    def is_large(self) -> bool:
        return any(value.is_large for value in (*self.outputs, *self.inputs))


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    """Nodes, each after those that it reads."""

    nodes: list[Node]
    outputs: list[Value]
    #: It is a branch that is seldom taken, for which nothing is compiled.
    is_rare: bool = False

    def free_values(self) -> list[Value]:
        """What the block reads and does not make."""
        inside = set(self.nodes)
        read = [value for node in self.nodes for value in node.reads()] + self.outputs
        return list(dict.fromkeys(x for x in read if x.node not in inside))

    def walk(self) -> Iterator[Node]:
        """Its nodes and those of its branches."""
        for node in self.nodes:
            for branch in node.branches:
                yield from branch.walk()
            yield node

    def usual_branches(self) -> list["Block"]:
        return [x for node in self.nodes for x in node.branches if not x.is_rare]

    def has_unknown_sizes(self) -> bool:
        values = (value for node in self.walk() for value in node.outputs)
        return any(value.size is None and value.may_be_large for value in values)

    def prune(self) -> None:
        """Drops the nodes that no output and no kept op depends on."""
        wanted, kept = {value.node for value in self.outputs}, []
        for node in reversed(self.nodes):
            if node.kept or node in wanted:
                for branch in node.branches:
                    branch.prune()
                wanted.update(value.node for value in node.reads())
                kept.append(node)
        self.nodes = kept[::-1]

    def replace(self, new: dict[Value, Value]) -> None:
        for node in self.nodes:
            node.inputs = [new.get(value, value) for value in node.inputs]
            for branch in node.branches:
                branch.replace(new)
        self.outputs = [new.get(value, value) for value in self.outputs]

    def copy(self, new: dict[Value, Value]) -> "Block":
        """A copy that reads `new` values. Its own are added to them."""
        nodes = []
        for old in self.nodes:
            node = dataclasses.replace(
                old,
                inputs=[new.get(value, value) for value in old.inputs],
                branches=[branch.copy(new) for branch in old.branches],
            ).returning(old.outputs)
            new.update(zip(old.outputs, node.outputs, strict=True))
            nodes.append(node)
        return Block(nodes, [new.get(value, value) for value in self.outputs])

    def readers(self) -> dict[Value, list[Node | None]]:
        """The nodes that read each value. `None` stands for the block's outputs."""
        readers = collections.defaultdict[Value, list[Node | None]](list)
        for node in self.nodes:
            for value in node.reads():
                readers[value].append(node)
        for value in self.outputs:
            readers[value].append(None)
        return readers


def dtype_attr(dtype: DType) -> Any:
    return AttrValue(type=dtype.as_datatype_enum)


def conditional(predicate: Value, yes: Block, no: Block, like: Sequence[Value]) -> Node:
    return Node("If", [predicate], branches=[yes, no]).returning(like)


def fast_or_plain(check: Node, fast: Block, plain: Block) -> Block:
    """What gives the outputs of `fast` if `check` holds, and else those of `plain`."""
    like, plain = plain.outputs, plain.copy({})
    plain.is_rare = True
    choice = conditional(check.outputs[0], fast, plain, like)
    return Block([check, choice], choice.outputs)


def group(
    block: Block,
    is_member: Callable[[Node], bool],
    replace: Callable[[Block], Block | None],
) -> None:
    """Offers `replace` the largest runs of members that can each become one node.

    No path leaves a run and returns to it. Each member goes in the last run that
    it can, so that an early cast is not cut off from its users by the random
    draws that they wait for.
    """
    members = {node for node in block.nodes if is_member(node)}
    depth = dict.fromkeys(block.nodes, 0)
    last_kept = 0
    for node in reversed(block.nodes):
        if node.kept:  # TensorFlow runs these in order, so each is on a path.
            depth[node] = last_kept = max(depth[node], last_kept)
        for value in node.reads():
            if (producer := value.node) is not None and producer in depth:
                crosses = producer in members and node not in members
                depth[producer] = max(depth[producer], depth[node] + crosses)
    levels = collections.defaultdict(list)
    for node in block.nodes:
        levels[depth[node]].append(node)
    readers, nodes, new = block.readers(), [], dict[Value, Value]()
    for _, level in sorted(levels.items(), reverse=True):
        # At one depth, members may read other nodes, but not the other way round.
        nodes += [node for node in level if node not in members]
        for run in _connected([node for node in level if node in members]):
            inside = set(run)
            outputs = [
                value
                for node in run
                for value in node.outputs
                if not inside.issuperset(readers[value])
            ]
            result = replace(Block(run, outputs)) or Block(run, outputs)
            nodes += result.nodes
            new.update(zip(outputs, result.outputs, strict=True))
    block.nodes = nodes
    block.replace({old: value for old, value in new.items() if old is not value})


def _connected(nodes: list[Node]) -> Iterable[list[Node]]:
    leaders = {node: node for node in nodes}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = node = leaders[leaders[node]]
        return node

    for node in nodes:
        for value in node.reads():
            if value.node is not None and value.node in leaders:
                leaders[leader(value.node)] = leader(node)
    parts = collections.defaultdict(list)
    for node in nodes:
        parts[leader(node)].append(node)
    return parts.values()
