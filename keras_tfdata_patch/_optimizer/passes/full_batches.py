"""Gives full batches a copy of the function in which every shape is static."""

import tensorflow as tf

from keras_tfdata_patch._compat import graph_internals
from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._optimizer import ir
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Block, Node, Value, dtype_attr


def lacks_only_batch_size(shape: tf.TensorShape) -> bool:
    return bool(shape.rank) and shape[0] is None and shape[1:].is_fully_defined()


def specialise(block: Block, editor: Editor, batch_size: int) -> None:
    """A shorter last batch takes the other branch, so nothing is compiled for it."""

    def split(general: Block) -> Block | None:
        batches = [x for x in general.free_values() if lacks_only_batch_size(x.shape)]
        if not batches:
            return None
        promises = [_promise(value, batch_size) for value in batches]
        static = {node.inputs[0]: node.outputs[0] for node in promises}
        try:
            full = editor.copy(general, static)
        except ValueError:
            return None  # These tensors are not batches of that size after all.
        if not any(node.is_large for node in full.walk()):
            return None
        full.nodes[:0] = promises
        check = editor.trace(_are_full, *batches, size=batch_size)
        short = editor.copy(general, {})
        short.is_rare = True
        choice = ir.conditional(check.outputs[0], full, short, general.outputs)
        return Block([*check.nodes, choice], choice.outputs)

    ir.group(block, _may_move, split)


def _may_move(node: Node) -> bool:
    """Grappler must still see the constants that the ops which stay are given."""
    return not node.pinned and node.type != "Const"


def _are_full(*batches: Tensor, size: int) -> Tensor:
    return tf.reduce_all(tf.equal([tf.shape(batch)[0] for batch in batches], size))


def _promise(value: Value, batch_size: int) -> Node:
    shape = tf.TensorShape([batch_size]).concatenate(value.shape[1:])
    attrs = {
        "shape": graph_internals.AttrValue(shape=shape.as_proto()),
        "T": dtype_attr(value.dtype),
    }
    return Node("EnsureShape", [value], attrs).returning([Value(value.dtype, shape)])
