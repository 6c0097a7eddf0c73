"""Takes each unknown size from the first tensor that has it.

Keras's layers ask for the shape of their input. That would make a tensor be
computed whole, where it could be skipped or fused with the next layer.
"""

import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.equal_shapes import EqualShapes
from keras_tfdata_patch._optimizer.ir import Block, Node, Value


def measure_early(block: Block, editor: Editor) -> None:
    if not block.has_unknown_sizes():
        return
    shapes = EqualShapes(block, editor.inference)

    @rule("Shape", saves=0)
    def measure_source(node: Node, editor: Editor) -> Outcome:
        (x,), (result,) = node.inputs, node.outputs
        if not x.may_be_large or x.size is not None:
            return Declined("it is not large and of unknown size")
        return [measure(x, shapes, editor, result.dtype)]

    @rule("BroadcastTo", "Reshape", saves=0)
    def drop_reshape(node: Node, editor: Editor) -> Outcome:
        x, (result,) = node.inputs[0], node.outputs
        if not (x.may_be_large and shapes.are_equal(x, result)):
            return Declined("it may change the shape")
        return [x]

    # One walk each, since `shapes` does not know a value that has been replaced.
    editor.rewrite(block, measure_source)
    editor.rewrite(block, drop_reshape)


def measure(x: Value, shapes: EqualShapes, editor: Editor, dtype: DType) -> Value:
    """The shape of `x`, which need not be computed for it."""
    origins = shapes.origins(x)
    tensors = list(dict.fromkeys(tensor for tensor, _ in origins.values()))
    sizes = tuple(
        (tensors.index(origins[axis][0]), origins[axis][1]) if size is None else size
        for axis, size in enumerate(x.shape)
    )
    return editor.call(_sizes, *tensors, sizes=sizes, dtype=dtype)[0]


def _sizes(
    *tensors: Tensor, sizes: tuple[int | tuple[int, int], ...], dtype: DType
) -> Tensor:
    """Each size is a number, or says which axis of which tensor has it."""
    shapes = [tf.shape(tensor, dtype) for tensor in tensors]
    return tf.stack([n if isinstance(n, int) else shapes[n[0]][n[1]] for n in sizes])
