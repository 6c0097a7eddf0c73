"""Makes a `where` on a scalar compute only the side that it picks.

What only one branch of a `cond` or a `switch` needs moves into it in the same way.
"""

import dataclasses

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer import ir, xla_ops
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.equal_shapes import EqualShapes
from keras_tfdata_patch._optimizer.ir import Block, Node, Value

# Each level of nesting is one more walk over the nodes inside it.
_DEEPEST = 8
# So few elementwise ops are better fused with their neighbours than skipped.
_FEW_OPS = 2


@dataclasses.dataclass(eq=False)
class _Side:
    """The nodes that only one side of a `where` needs, or those of the block."""

    outer: "_Side | None" = None
    depth: int = 0
    nodes: list[Node] = dataclasses.field(default_factory=list)

    def shared_with(self, other: "_Side") -> "_Side":
        side = self
        while side is not other:
            if side.depth < other.depth:
                side, other = other, side
            assert side.outer is not None
            side = side.outer
        return side


def make_lazy(block: Block, editor: Editor) -> None:
    known = block if block.has_unknown_sizes() else Block([], [])
    _make_lazy(block, editor, EqualShapes(known, editor.inference))


def _make_lazy(block: Block, editor: Editor, sizes: EqualShapes) -> None:
    branches = [branch for node in block.nodes for branch in node.branches]
    top, sides = _Side(), dict[Node, list[_Side]]()
    homes: dict[Node | None, _Side] = {value.node: top for value in block.outputs}
    for node in reversed(block.nodes):
        home = homes[node]
        home.nodes.append(node)
        always, choices = node.inputs, [each.free_values() for each in node.branches]
        if home.depth < _DEEPEST and _picks_a_whole_side(node, sizes):
            always, choices = node.inputs[:1], [[x] for x in node.inputs[1:]]
        sides[node] = [_Side(home, home.depth + 1) for _ in choices]
        for values, place in zip((always, *choices), (home, *sides[node]), strict=True):
            for value in values:
                homes[value.node] = homes.get(value.node, place).shared_with(place)

    def assemble(side: _Side) -> list[Node]:
        nodes = []
        for node in reversed(side.nodes):
            inner = [assemble(each) for each in sides[node]]
            if node.branches:
                for branch, part in zip(node.branches, inner, strict=True):
                    branch.nodes[:0] = part
                nodes.append(node)
            elif any(map(_is_worth_skipping, inner)):
                nodes += _branch(node, inner, editor)
            else:
                nodes += [*(each for part in inner for each in part), node]
        return nodes

    block.nodes = assemble(top)
    for branch in branches:
        _make_lazy(branch, editor, sizes)


def _picks_a_whole_side(node: Node, sizes: EqualShapes) -> bool:
    if node.type not in ("Select", "SelectV2"):
        return False
    (condition, *sides), (result,) = node.inputs, node.outputs
    if condition.size != 1 or not result.may_be_large:
        return False
    return result.size is not None or all(sizes.are_equal(x, result) for x in sides)


def _is_worth_skipping(nodes: list[Node]) -> bool:
    work = [
        node
        for node in nodes
        if node.type not in xla_ops.VIEWS
        and any(value.may_be_large for value in (*node.inputs, *node.outputs))
    ]
    return len(work) > _FEW_OPS or not all(map(xla_ops.is_cheap_when_fused, work))


def _branch(where: Node, sides: list[list[Node]], editor: Editor) -> list[Node]:
    """Turns `where` itself into the conditional, so that its readers need no change."""
    (condition, *values), (result,) = where.inputs, where.outputs
    yes, no = (
        _widened(Block(nodes, [value]), result, editor)
        for nodes, value in zip(sides, values, strict=True)
    )
    scalar = editor.trace(_scalar, condition)
    choice = ir.conditional(scalar.outputs[0], yes, no, ())
    choice.outputs, result.node = [result], choice
    editor.fire("lazy_where", where)
    return [*scalar.nodes, choice]


def _widened(side: Block, result: Value, editor: Editor) -> Block:
    if result.size is None or side.outputs[0].shape == result.shape:
        return side
    broadcast = editor.trace(tf.broadcast_to, *side.outputs, shape=tuple(result.shape))
    return Block(side.nodes + broadcast.nodes, broadcast.outputs)


def _scalar(condition: Tensor) -> Tensor:
    return tf.reshape(condition, ()) if condition.shape.rank else condition
