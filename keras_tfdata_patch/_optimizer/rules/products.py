"""Products of pixels and a tiny matrix, as in a conversion to grey."""

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import FEW_CHANNELS, Node
from keras_tfdata_patch._optimizer.rules.late_casts import bytes_of


@rule("BatchMatMulV2", "MatMul")
def mix_channels(node: Node, editor: Editor) -> Outcome:
    pixels, matrix = node.inputs
    flags = ("adj_x", "adj_y", "transpose_a", "transpose_b")
    if any(name in node.attrs and node.attrs[name].b for name in flags):
        return Declined("it transposes")
    if not (pixels.dtype == tf.float32 and pixels.shape.rank):
        return Declined("the pixels are not float32")
    if not matrix.size or matrix.shape.rank != 2 or max(matrix.shape) > FEW_CHANNELS:
        return Declined("the matrix is not tiny")
    # `tensordot` flattens the pixels, which would hide their rows from XLA.
    flattening = (bytes_of(pixels) or pixels).made_by("Reshape")
    if flattening and pixels.shape.rank == 2 and flattening.inputs[0].shape.rank:
        if flattening.inputs[0].shape[-1] == matrix.shape[0]:
            pixels = flattening.inputs[0]
    if not pixels.may_be_large or pixels.shape[-1] != matrix.shape[0]:
        return Declined("there are few pixels, or an unknown number of channels")
    return editor.call(_mix, pixels, matrix, is_flat=node.outputs[0].shape.rank == 2)


def _mix(pixels: Tensor, matrix: Tensor, is_flat: bool) -> Tensor:
    pixels = tf.cast(pixels, matrix.dtype)
    terms = [pixels[..., n : n + 1] * row for n, row in enumerate(tf.unstack(matrix))]
    total = sum(terms[1:], terms[0])
    return tf.reshape(total, (-1, matrix.shape[1])) if is_flat else total
