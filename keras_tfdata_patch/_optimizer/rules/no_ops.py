"""Drops ops that do nothing, and puts constants in the place of known sizes."""

from collections.abc import Iterable

from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import Node, Value

_RESIZES = ("ResizeBilinear", "ResizeNearestNeighbor")
# Each gives its first input back, if that already has the shape of its output.
_RESHAPING = ("BroadcastTo", "EnsureShape", "Reshape", "Slice", "Tile", *_RESIZES)


@rule(saves=0)
def fold_constant(node: Node, editor: Editor) -> Outcome:
    if node.type == "Const" or len(node.outputs) != 1:
        return Declined("it is not an op with one result")
    if (constant := node.outputs[0].constant) is None:
        return Declined("its result is not known")
    return [editor.constant(constant, node.outputs[0].dtype)]


@rule("Cast", "Identity", "SelectV2", "StopGradient", "Transpose", *_RESHAPING, saves=1)
def drop_no_op(node: Node, editor: Editor) -> Outcome:
    operand, (result,) = node.inputs[0], node.outputs
    if node.type == "SelectV2":
        if (mask := operand.constant) is None or mask.any() != mask.all():
            return Declined("it may pick from either side")
        operand = node.inputs[1 if mask.all() else 2]
    if operand.dtype != result.dtype or operand.shape != result.shape:
        return Declined("it changes the dtype or the shape")
    if node.type in ("SelectV2", *_RESHAPING) and result.size is None:
        return Declined("it may change the shape")
    if node.type == "Slice" and not _is(node.inputs[1], [0] * result.shape.rank):
        return Declined("a start other than 0 is an error, which must be raised")
    if node.type == "Transpose" and not _is(
        node.inputs[1], range(result.shape.rank or 0)
    ):
        return Declined("it may move axes")
    return [operand]


def _is(value: Value, numbers: Iterable[int]) -> bool:
    return value.constant is not None and value.constant.tolist() == list(numbers)


@rule("Case", "If", saves=0)
def take_known_branch(node: Node, editor: Editor) -> Outcome:
    if (choice := node.inputs[0].constant) is None:
        return Declined("the branch is chosen as it runs")
    index = int(not choice if node.type == "If" else choice)
    branch = node.branches[index if 0 <= index < len(node.branches) else -1]
    editor.append(*branch.nodes)
    return branch.outputs
