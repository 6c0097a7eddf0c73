"""Products of pixels and a tiny matrix, as in a conversion to grey."""

import tensorflow as tf

from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import FEW_CHANNELS, Node


@rule("BatchMatMulV2", "MatMul")
def mix_channels(node: Node, editor: Editor) -> Outcome:
    pixels, matrix = node.inputs
    flags = ("adj_x", "adj_y", "transpose_a", "transpose_b")
    if any(name in node.attrs and node.attrs[name].b for name in flags):
        return Declined("it transposes")
    if not (pixels.is_large and pixels.dtype == tf.float32):
        return Declined("the pixels are not many, float32 and of static shape")
    if not matrix.size or matrix.shape.rank != 2 or max(matrix.shape) > FEW_CHANNELS:
        return Declined("the matrix is not tiny")
    # `tensordot` flattens the pixels, which would hide their rows from XLA.
    flattening = pixels.made_by("Reshape")
    if flattening and flattening.inputs[0].size:
        if flattening.inputs[0].shape[-1:] == pixels.shape[-1:]:
            pixels = flattening.inputs[0]
    return editor.call(_mix, pixels, matrix, shape=tuple(node.outputs[0].shape))


def _mix(pixels: Tensor, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    terms = [pixels[..., n : n + 1] * row for n, row in enumerate(tf.unstack(matrix))]
    return tf.reshape(sum(terms[1:], terms[0]), shape)
