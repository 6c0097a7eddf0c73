"""Which TensorFlow ops may go to XLA.

An op is listed only if XLA computes the same result on the CPU, raises the same
errors, and gains from fusing it with its neighbours.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._graph_editing import Constants, copy_op, size_of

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
#: These cost nothing without XLA.
VIEWS = ("EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient")

# The inputs whose values XLA compiles in. It would compile again for each value.
_COMPILED_IN: dict[str, slice] = {
    **dict.fromkeys(_ELEMENTWISE, slice(0)),
    **dict.fromkeys((*_REDUCTIONS, *_MOVES, *VIEWS, "GatherV2"), slice(1, None)),
    "ConcatV2": slice(-1, None),
    "Fill": slice(1),
    "Split": slice(1),
}
_FLOATS_ONLY = ("Div", "FloorDiv", "FloorMod", "Mean", "Pow", "RealDiv")
_DTYPES = (
    *(tf.bool, tf.uint8, tf.uint16, tf.int8, tf.int16, tf.int32, tf.int64),
    *(tf.float16, tf.bfloat16, tf.float32, tf.float64),
)


def objection(op: Any, constants: Constants) -> str | None:
    """Why `op` must stay an ordinary graph op, or `None` if it need not."""
    tensors = [*op.inputs, *op.outputs]
    if "Random" in op.type:
        return "XLA would draw other numbers"
    if op.type == "BiasAdd" or _is_activation_of_bias(op):
        return "TensorFlow fuses it with the convolution or product before it"
    if op.type not in _COMPILED_IN or op.control_inputs:
        return "XLA lacks it, or does not run it faster"
    if any(tensor.dtype not in _DTYPES for tensor in tensors):
        return "XLA lacks its dtype"
    if any(constants.get(x) is None for x in op.inputs[_COMPILED_IN[op.type]]):
        return "XLA would compile again for each value of an argument"
    if not all(size_of(tensor) for tensor in tensors if constants.get(tensor) is None):
        return "XLA would compile again for each shape"
    if _differs_in_xla(op, constants):
        return "XLA treats values that are out of range differently"
    return None


def _is_activation_of_bias(op: Any) -> bool:
    return op.type.endswith(("Elu", "Relu", "Relu6")) and (
        op.inputs[0].op.type == "BiasAdd"
    )


def _differs_in_xla(op: Any, constants: Constants) -> bool:
    dtype = op.outputs[0].dtype
    if op.type == "Cast":
        return bool(op.inputs[0].dtype.is_floating and dtype.is_integer)
    if op.type == "GatherV2":
        indices, axis = (constants.get(tensor) for tensor in op.inputs[1:])
        return bool(np.any((indices < 0) | (indices >= op.inputs[0].shape[int(axis)])))
    if op.type in ("Max", "Min"):
        return bool(dtype.is_floating)  # XLA would pass over a NaN.
    return op.type in _FLOATS_ONLY and not dtype.is_floating


def copy_for_xla(op: Any, inputs: list[Any]) -> list[Any]:
    """Copies `op`, so that under XLA it gives what it gives without."""
    outputs = copy_op(op, inputs)
    if op.type in ("Maximum", "Minimum") and inputs[1].dtype.is_floating:
        # XLA passes on a NaN in the first operand only.
        return [tf.where(tf.math.is_nan(inputs[1]), inputs[1], outputs[0])]
    return outputs
