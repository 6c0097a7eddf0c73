"""Products of pixels and a tiny matrix, as in a conversion to grey."""

from collections.abc import Sequence

import tensorflow as tf

from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Node, Value

_FEW_CHANNELS = 4


def lower_channel_product(node: Node, editor: Editor) -> Sequence[Value] | None:
    if node.type not in ("BatchMatMulV2", "MatMul"):
        return None
    pixels, matrix = node.inputs
    flags = ("adj_x", "adj_y", "transpose_a", "transpose_b")
    if (
        any(name in node.attrs and node.attrs[name].b for name in flags)
        or not (pixels.is_large and pixels.dtype == tf.float32)
        or not (matrix.size and matrix.shape.rank == 2)
        or max(matrix.shape) > _FEW_CHANNELS
    ):
        return None
    # `tensordot` flattens the pixels, which would hide their rows from XLA.
    flattening = pixels.made_by("Reshape")
    if flattening and flattening.inputs[0].size:
        if flattening.inputs[0].shape[-1:] == pixels.shape[-1:]:
            pixels = flattening.inputs[0]
    editor.rewrites["lowered a product over channels"] += 1
    return editor.call(_mix, pixels, matrix, shape=tuple(node.outputs[0].shape))


def _mix(pixels: Tensor, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    terms = [pixels[..., n : n + 1] * row for n, row in enumerate(tf.unstack(matrix))]
    return tf.reshape(sum(terms[1:], terms[0]), shape)
