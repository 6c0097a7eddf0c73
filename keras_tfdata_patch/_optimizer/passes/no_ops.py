"""Drops ops that do nothing, and puts constants in the place of known sizes."""

from collections.abc import Sequence

from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Node, Value

_RESIZES = ("ResizeBilinear", "ResizeNearestNeighbor")
# Each gives its first input back, if that already has the shape of its output.
_RESHAPING = ("BroadcastTo", "EnsureShape", "Reshape", "Slice", "Tile", *_RESIZES)


def fold_constants(node: Node, editor: Editor) -> Sequence[Value] | None:
    """Not floats: Grappler would round differently where it finds new constants."""
    if node.type == "Const" or len(node.outputs) != 1:
        return None
    (value,) = node.outputs
    if value.constant is None or not (value.dtype.is_integer or value.dtype.is_bool):
        return None
    return [editor.constant(value.constant, value.dtype)]


def drop_no_ops(node: Node, editor: Editor) -> Sequence[Value] | None:
    if node.branches:
        return _take_known_branch(node, editor)
    if len(node.outputs) != 1 or (source := _unchanged_input(node)) is None:
        return None
    (result,) = node.outputs
    if source.dtype != result.dtype or source.shape != result.shape:
        return None
    if result.is_large and node.type in (*_RESIZES, "SelectV2"):
        editor.rewrites["dropped a pass that does nothing"] += 1
    return [source]


def _unchanged_input(node: Node) -> Value | None:
    if node.type in ("Cast", "Identity", "StopGradient"):
        return node.inputs[0]
    if node.type == "Transpose" and (order := node.inputs[1].constant) is not None:
        return node.inputs[0] if list(order) == [*range(len(order))] else None
    if node.outputs[0].size is None:
        return None
    if node.type in _RESHAPING:
        return node.inputs[0]
    if node.type == "SelectV2" and (mask := node.inputs[0].constant) is not None:
        return node.inputs[1] if mask.all() else None if mask.any() else node.inputs[2]
    return None


def _take_known_branch(node: Node, editor: Editor) -> Sequence[Value] | None:
    if (choice := node.inputs[0].constant) is None:
        return None
    index = int(not choice if node.type == "If" else choice)
    branch = node.branches[index if 0 <= index < len(node.branches) else -1]
    editor.append(*branch.nodes)
    return branch.outputs
