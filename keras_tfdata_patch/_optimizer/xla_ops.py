"""Which TensorFlow ops may go to XLA.

An op is listed only if XLA computes the same result on the CPU, raises the same
errors, and gains from fusing it with its neighbours.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core.types import Op
from keras_tfdata_patch._optimizer.graph_editing import Constants, copy_op, size_of

_ELEMENTWISE = """
    Abs Add AddN AddV2 BitwiseAnd BitwiseOr BitwiseXor Cast Ceil ClipByValue
    Div DivNoNan Elu Equal Exp Floor FloorDiv FloorMod Greater GreaterEqual IsFinite
    IsInf IsNan LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mul Neg NotEqual OnesLike Pack Pow RealDiv Reciprocal Relu Relu6
    Round Rsqrt Select SelectV2 Sigmoid Sign Sqrt Square SquaredDifference Sub Tanh
    Unpack ZerosLike
""".split()
_REDUCTIONS = ("All", "Any", "Max", "Mean", "Min", "Sum")
_MOVES = ("BroadcastTo", "ReverseV2", "Slice", "StridedSlice", "Tile")
_VIEWS = ("EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient")

# The inputs whose values XLA compiles in. It would compile again for each value.
_COMPILED_IN: dict[str, slice] = {
    **dict.fromkeys(_ELEMENTWISE, slice(0)),
    **dict.fromkeys((*_REDUCTIONS, *_MOVES, *_VIEWS, "GatherV2"), slice(1, None)),
    "ConcatV2": slice(-1, None),
    "Fill": slice(1),
    "Split": slice(1),
}
_FLOATS_ONLY = ("Div", "FloorDiv", "FloorMod", "Mean", "Pow", "RealDiv")
_ELEMENTS_IN_A_VECTOR = 16
_DTYPES = (
    *(tf.bool, tf.uint8, tf.uint16, tf.int8, tf.int16, tf.int32, tf.int64),
    *(tf.float32, tf.float64),
)


def objection(op: Op, constants: Constants) -> str | None:
    """Why `op` must stay an ordinary graph op, or `None` if it need not."""
    tensors = [*op.inputs, *op.outputs]
    if "Random" in op.type:
        return "XLA would draw other numbers"
    if op.type == "BiasAdd" or _is_activation_of_bias(op):
        return "TensorFlow fuses it with the convolution or product before it"
    if op.type not in _COMPILED_IN or op.control_inputs:
        return "XLA lacks it, or does not run it faster"
    if any(tensor.dtype not in _DTYPES for tensor in tensors):
        return "XLA lacks its dtype, or is slower in it"
    if any(constants.get(x) is None for x in op.inputs[_COMPILED_IN[op.type]]):
        return "XLA would compile again for each value of an argument"
    if not all(size_of(tensor) for tensor in tensors if constants.get(tensor) is None):
        return "XLA would compile again for each shape"
    if _differs_in_xla(op, constants):
        return "XLA treats values that are out of range differently"
    return None


def cost_without_xla(op: Op) -> float:
    """Roughly, in units of one element written to a new tensor."""
    if op.type in _VIEWS:
        return 0
    written = sum(size_of(tensor) or 0 for tensor in op.outputs)
    broadcasts = any(size_of(tensor) not in (1, written) for tensor in op.inputs)
    channels = op.outputs[0].shape[-1:].num_elements()
    is_vectorised = not broadcasts or channels >= _ELEMENTS_IN_A_VECTOR
    if op.type in _ELEMENTWISE and op.type != "Cast" and is_vectorised:
        return written / 4  # TensorFlow mostly runs it in place.
    return written


def _is_activation_of_bias(op: Op) -> bool:
    return op.type.endswith(("Elu", "Relu", "Relu6")) and (
        op.inputs[0].op.type == "BiasAdd"
    )


def _differs_in_xla(op: Op, constants: Constants) -> bool:
    dtype = op.outputs[0].dtype
    if op.type == "Cast":
        return bool(op.inputs[0].dtype.is_floating and dtype.is_integer)
    if op.type == "GatherV2":
        indices, axis = (constants.get(tensor) for tensor in op.inputs[1:])
        return bool(np.any((indices < 0) | (indices >= op.inputs[0].shape[int(axis)])))
    if op.type in ("Max", "Min"):
        return bool(dtype.is_floating)  # XLA would pass over a NaN.
    return op.type in _FLOATS_ONLY and not dtype.is_floating


def copy_for_xla(op: Op, inputs: list[Any]) -> list[Any]:
    """Copies `op`, in the form in which XLA gets it right and runs it fastest."""
    if op.type in ("Mean", "Sum") and (staged := _reduce_in_stages(op, *inputs)):
        return staged
    outputs = copy_op(op, inputs)
    if op.type in ("Maximum", "Minimum") and inputs[1].dtype.is_floating:
        # XLA passes on a NaN in the first operand only.
        return [tf.where(tf.math.is_nan(inputs[1]), inputs[1], outputs[0])]
    return outputs


def _reduce_in_stages(op: Op, x: Any, axes: Any) -> list[Any] | None:
    """Reduces long rows first, since XLA cannot vectorise over a few channels."""
    if not x.shape.rank:
        return None
    axes = np.unique(tf.get_static_value(axes) % x.shape.rank)
    if not axes.size or axes[-1] - axes[0] >= axes.size:
        return None
    before, reduced, channels = map(
        math.prod, np.split(x.shape.as_list(), [axes[0], axes[-1] + 1])
    )
    row = max(n for n in range(1, math.isqrt(reduced) + 1) if reduced % n == 0)
    if not 1 < channels < _ELEMENTS_IN_A_VECTOR <= row * channels:
        return None
    reduce = tf.reduce_mean if op.type == "Mean" else tf.reduce_sum
    rows = reduce(tf.reshape(x, (before, -1, row * channels)), axis=1)
    result = reduce(tf.reshape(rows, (before, row, channels)), axis=1)
    return [tf.reshape(result, op.outputs[0].shape)]
