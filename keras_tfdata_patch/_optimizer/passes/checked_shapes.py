"""Checks static shapes as the graph runs, before anything relies on them.

TensorFlow believes `set_shape`, and so the shapes of a function's inputs, without
looking. So each run of ops is written twice, behind a check of the shapes that it
is given. In the fast copy, every shape is inferred from those. The other copy has
the ops as they were traced. It also serves a short last batch, since the fast one
takes the batch size for granted.
"""

import re
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer import ir, writing
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Block, Node, Value
from keras_tfdata_patch._optimizer.shape_inference import Inference

#: What the check and the branch cost at each call, in units of one element written.
COST = 2**19
#: Runs end at these. A decoder gives a rank of 4 for a WebP or a GIF, whatever its
#: static shape says. No rule speeds up the others, so a copy of them only costs.
_ENDS = re.compile(r"Decode\w+|Conv[23]D|I?R?FFT(2D)?")
_MERGED = ("BiasAdd", "Relu", "Relu6")


def lacks_only_batch_size(shape: tf.TensorShape) -> bool:
    return bool(shape.rank) and shape[0] is None and shape[1:].is_fully_defined()


def where_shapes_hold(
    block: Block,
    editor: Editor,
    batch_size: int | None,
    speed_up: Callable[[Block], None],
) -> None:
    """Has `speed_up` change the fast copy of each run."""
    expected = _Expected(block, editor.inference, batch_size)

    def split(plain: Block) -> Block | None:
        shapes = {
            x: expected.of(x).shape
            for x in plain.free_values()
            if not x.made_by("Const")
        }
        if not any(expected.may_be_large(node) for node in plain.walk()):
            return None
        promises = [_promise(value, shape) for value, shape in shapes.items()]
        fast = editor.copy(plain, {x.inputs[0]: x.outputs[0] for x in promises})
        fast.nodes[:0] = promises
        gains, summary = editor.gains, editor.summary
        fired, compiled = len(summary.fired), len(summary.compiled)
        speed_up(fast)
        if editor.gains - gains <= COST:
            editor.decline("a run", "it gains less than checking its shapes costs")
            editor.gains = gains
            del summary.fired[fired:], summary.compiled[compiled:]
            return None
        checked = {x: shape for x, shape in shapes.items() if shape.rank is not None}
        check = Node("Check", [*checked], function=_checker([*checked.values()]))
        check.returning([Value(tf.bool, tf.TensorShape([]))])
        return ir.fast_or_plain(check, fast, plain)

    def visit(block: Block) -> None:
        for node in filter(expected.doubtful.__contains__, block.nodes):
            for branch in node.branches:
                visit(branch)
        ir.group(block, may_move, split)

    def may_move(node: Node) -> bool:
        return not (node.kept or node.type == "Const" or node in expected.doubtful)

    visit(block)


class _Expected:
    """What each value is like if the batch is full and `set_shape` was right."""

    def __init__(self, block: Block, inference: Inference, batch_size: int | None):
        self._inference, self._batch_size = inference, batch_size
        self._values: dict[Value, Value] = {}
        #: The nodes whose shapes say more than their inputs prove. Runs end at them.
        self.doubtful: set[Node] = set()
        for node in block.walk():
            if node.type == "Const" and not node.kept:
                inference.refine(node)
            elif not node.kept:
                self._follow(node)

    def of(self, value: Value) -> Value:
        if value in self._values:
            return self._values[value]
        shape = value.shape
        # The rows of a ragged tensor, which an op unpacks, are not a batch.
        if lacks_only_batch_size(shape) and (value.node is None or shape.rank > 2):
            shape = tf.TensorShape([self._batch_size]).concatenate(shape[1:])
        return Value(value.dtype, shape, constant=value.constant)

    def may_be_large(self, node: Node) -> bool:
        return any(self.of(x).may_be_large for x in (*node.inputs, *node.outputs))

    def _follow(self, node: Node) -> None:
        holds_one = any(not self.doubtful.isdisjoint(x.nodes) for x in node.branches)
        # TensorFlow merges these into the convolution before them.
        is_merged = node.type in _MERGED and node.inputs[0].node in self.doubtful
        if holds_one or is_merged or _ENDS.fullmatch(node.type):
            self.doubtful.add(node)
        try:
            answers = self._inference.outputs(node, self.of)
            for value, answer in zip(node.outputs, answers, strict=True):
                if not answer.shape.is_subtype_of(value.shape):
                    self.doubtful.add(node)
                    answer.shape = answer.shape.merge_with(value.shape)
                self._values[value] = answer
        except ValueError:  # It fails as it runs, or these are not batches after all.
            self.doubtful.add(node)


def _promise(value: Value, shape: tf.TensorShape) -> Node:
    """Gives `value` its checked shape, and hides from rules the op that made it."""
    node = Node("Promise", [value], function=_detached)
    return node.returning([Value(value.dtype, shape)])


def _detached(x: Tensor) -> list[Tensor]:
    """Keeps Grappler from applying the fast copy's shapes to the plain copy too."""
    return [tf.reshape(x, writing.opaque(tf.shape(x, tf.int64), tf.TensorShape(None)))]


def _checker(shapes: list[tf.TensorShape]) -> Callable[..., list[Tensor]]:
    ranks = [shape.rank for shape in shapes]
    sizes = [-1 if size is None else size for shape in shapes for size in shape]
    wanted = np.array(ranks + sizes, "int64")

    def check(*tensors: Tensor) -> list[Tensor]:
        if not tensors:
            return [tf.constant(True)]
        unknown = (writing.opaque(x, tf.TensorShape(None)) for x in tensors)
        found = [tf.shape(x, tf.int64) for x in unknown]
        lengths = tf.shape_n(found, tf.int64)
        # Padded, since a lower rank would make it too short to compare.
        found = tf.concat([*lengths, *found, wanted], 0)[: wanted.size]
        return [tf.reduce_all(tf.equal(found, wanted) | (wanted < 0))]

    return check
