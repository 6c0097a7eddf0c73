"""Flips of unknown size, in the one form for which TensorFlow has a fast kernel."""

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import Node
from keras_tfdata_patch._optimizer.rules.channels import index_of


@rule("ReverseV2", "StridedSlice")
def reverse_middle_axis(node: Node, editor: Editor) -> Outcome:
    x = node.inputs[0]
    if node.trusted or x.size is not None or not x.may_be_large:
        return Declined("it is not large and of unknown size")
    if not (axes := _reversed_axes(node)):
        return Declined("it does not just reverse known axes")
    return editor.call(_reverse, x, axes=tuple(axes))


def _reversed_axes(node: Node) -> list[int]:
    rank = node.inputs[0].shape.rank
    if node.type == "ReverseV2":
        axes = node.inputs[1].constant
        return [] if axes is None else (axes % rank).tolist()
    index = list(index_of(node))
    forwards, backwards = slice(None, None, 1), slice(None, None, -1)
    if ... in index:
        at = index.index(...)
        index[at : at + 1] = [forwards] * (rank - len(index) + 1)
    if any(entry not in (forwards, backwards) for entry in index):
        return []
    return [axis for axis, entry in enumerate(index) if entry == backwards]


def _reverse(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    shape = tf.shape(x)
    for axis in axes:
        before, after = tf.reduce_prod(shape[:axis]), tf.reduce_prod(shape[axis + 1 :])
        x = tf.reverse(tf.reshape(x, (before, shape[axis], after)), [1])
    return tf.reshape(x, shape)
