"""Draws only the part of a large normal noise that a `where` keeps.

TensorFlow's generator computes each number from its position, so the rest can be
skipped and no number changes.
"""

import functools

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer import xla_ops
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import PIECE, Block, Node, Value
from keras_tfdata_patch._optimizer.rules import normals
from keras_tfdata_patch._optimizer.writing import fence

# So many values in a row are drawn or skipped together.
_STRETCH = 64
_FEWEST_VALUES = 4 * PIECE
#: The condition of a `where`, and whether it keeps the noise where that is true.
_Masks = dict[Value, bool]


def skip_hidden(block: Block, editor: Editor) -> None:
    masks = _find_masks(block)

    @rule("StatelessRandomNormalV2")
    def draw_under_mask(node: Node, editor: Editor) -> Outcome:
        if declined := normals.objection(node):
            return declined
        (_, key, counter, _), (result,) = node.inputs, node.outputs
        if not masks.get(node):
            return Declined("no `where` alone reads it")
        if (result.size or 0) < _FEWEST_VALUES:
            return Declined("it draws too few values for a loop to pay")
        shape, keeps = tuple(result.shape), tuple(masks[node].values())
        return editor.call(_draw, key, counter, *masks[node], keeps=keeps, shape=shape)

    if masks:
        editor.rewrite(block, draw_under_mask)


def _find_masks(block: Block) -> dict[Node, _Masks]:
    """Also moves each draw behind its masks."""
    found: dict[Node, _Masks] = {}
    for branch in block.usual_branches():
        found |= _find_masks(branch)
    draws = [node for node in block.nodes if node.type == "StatelessRandomNormalV2"]
    readers = block.readers() if draws else {}
    moved: set[Node] = set()
    for draw in draws:
        chain, found[draw] = [draw], {}
        while reader := _only_reader(chain[-1].outputs[0], readers):
            if reader in moved:  # It has its place already, behind another draw.
                break
            if reader.type == "SelectV2":
                condition, yes, _ = reader.inputs
                if condition.node in chain or condition.size is None:
                    break
                found[draw].setdefault(condition, yes.node is chain[-1])
            chain.append(reader)
        moved.update(chain)
        # Only the next one reads each of them, so they can wait for the last.
        block.nodes = [
            each
            for node in block.nodes
            for each in (
                chain if node is chain[-1] else [] if node in chain else [node]
            )
        ]
    return found


def _only_reader(value: Value, readers: dict[Value, list[Node | None]]) -> Node | None:
    reader, *others = readers[value]
    if others or reader is None or reader.type not in xla_ops.ELEMENTWISE:
        return None
    result = reader.outputs[0]
    # An op on integers may raise for a number that is there only as a filler.
    is_safe = result.dtype.is_floating or result.dtype.is_bool
    return reader if is_safe and result.shape == value.shape else None


def _draw(
    key: Tensor,
    counter: Tensor,
    *masks: Tensor,
    keeps: tuple[bool, ...],
    shape: tuple[int, ...],
) -> Tensor:
    kept = (x if keep else ~x for x, keep in zip(masks, keeps, strict=True))
    mask = tf.broadcast_to(functools.reduce(tf.logical_and, kept), shape)
    mask = tf.reshape(fence(tf.cast(mask, tf.uint8)), [-1])
    size = mask.shape[0]
    if size % _STRETCH:
        mask = tf.pad(mask, [[0, -size % _STRETCH]])
    # Eight values at a time, as one integer.
    words = tf.bitcast(tf.reshape(mask, (-1, _STRETCH // 8, 8)), tf.int64)
    is_needed = tf.reduce_max(words, 1) > 0

    # Each row of these is one piece, and there is at least one.
    stretches, per_piece = tf.reshape(tf.where(is_needed), [-1]), PIECE // _STRETCH
    stretches = tf.pad(stretches, [[0, per_piece - tf.size(stretches) % per_piece]])
    steps = tf.range(_STRETCH // 4, dtype=tf.int64)
    offsets = tf.reshape(stretches[:, None] * (_STRETCH // 4) + steps, (-1, PIECE // 4))
    drawn = tf.reshape(normals.numbers_at(key, counter, offsets), (-1, _STRETCH))

    # A stretch that nothing reads is filled with the next one that was drawn.
    places = tf.cumsum(tf.cast(is_needed, tf.int32), exclusive=True)
    values = tf.reshape(tf.gather_nd(drawn, places[:, None]), [-1])
    return tf.reshape(values[:size] if size % _STRETCH else values, shape)
