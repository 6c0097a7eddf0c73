"""Crops, flips and picks bytes first, and widens them afterwards."""

import tensorflow as tf

from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import Node, Value, dtype_attr

#: Ops that only move values, with the inputs whose values they move.
_MOVES = {
    **dict.fromkeys(("EnsureShape", "ExpandDims", "Reshape", "Squeeze"), (0,)),
    **dict.fromkeys(("GatherV2", "ReverseV2", "Slice", "StridedSlice"), (0,)),
    **dict.fromkeys(("ResizeNearestNeighbor", "Transpose", "Shape"), (0,)),
    "SelectV2": (1, 2),
}
_HOLD_A_BYTE = (tf.float32, tf.float64, tf.int32, tf.int64)


def bytes_of(value: Value) -> Value | None:
    """The `uint8` tensor that `value` is a cast of."""
    cast = value.made_by("Cast")
    return cast.inputs[0] if cast and cast.inputs[0].dtype.name == "uint8" else None


@rule(*_MOVES, saves=1)
def cast_late(node: Node, editor: Editor) -> Outcome:
    inputs = list(node.inputs)
    for position in _MOVES[node.type]:
        wide = inputs[position]
        if (narrow := bytes_of(wide)) is None or not wide.may_be_large:
            return Declined("it does not read a large cast of bytes")
        inputs[position] = narrow
    dtype = dtype_attr(inputs[position].dtype)
    name = "Tparams" if node.type == "GatherV2" else "T"
    moved = editor.add(node.type, inputs, {**node.attrs, name: dtype})
    if node.type == "Shape":
        return [moved]
    assert wide.node is not None
    moved.shape = moved.shape.merge_with(node.outputs[0].shape)
    return [editor.add("Cast", [moved], wide.node.attrs)]


@rule("Cast", saves=1)
def cast_once(node: Node, editor: Editor) -> Outcome:
    (wide,), (result,) = node.inputs, node.outputs
    if (narrow := bytes_of(wide)) is None or wide.dtype not in _HOLD_A_BYTE:
        return Declined("it does not read a cast of bytes that loses nothing")
    if result.dtype == tf.uint8:
        return [narrow]
    if result.dtype not in _HOLD_A_BYTE:
        return Declined("a byte may be out of its range")
    return [editor.add("Cast", [narrow], {**node.attrs, "SrcT": dtype_attr(tf.uint8)})]
