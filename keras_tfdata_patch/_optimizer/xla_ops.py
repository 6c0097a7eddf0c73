"""Which TensorFlow ops may go to XLA.

An op is listed only if XLA gives the same bits on the CPU, raises the same errors,
and gains from fusing it with its neighbours. So `exp`, `sqrt` and their like stay
TensorFlow's, whose kernels for them work on vectors already.
"""

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._optimizer.ir import VECTOR, Node

ELEMENTWISE = """
    Abs Add AddV2 BiasAdd BitwiseAnd BitwiseOr BitwiseXor Cast Ceil ClipByValue Div
    Equal Floor FloorDiv FloorMod Greater GreaterEqual IsFinite IsInf IsNan LeftShift
    Less LessEqual LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul Neg NotEqual
    OnesLike RealDiv Relu Relu6 RightShift Round Select SelectV2 Square Sub ZerosLike
""".split()
#: Elementwise ops that XLA rounds differently, or may on some processors.
ROUNDING = """
    AddN DivNoNan Elu Exp LeakyRelu Log Log1p Pow Reciprocal Rsqrt Sigmoid Sqrt
    SquaredDifference Tanh
""".split()
BROADCASTING = {*ELEMENTWISE, *ROUNDING, "Complex"} - {"Select"}
VIEWS = ("EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient")
_MOVES = ("BroadcastTo", "ReverseV2", "Slice", "StridedSlice", "Tile", "Transpose")

#: The inputs whose values XLA compiles in. It would compile again for each value.
COMPILED_IN: dict[str, slice] = {
    **dict.fromkeys((*ELEMENTWISE, "Pack", "Unpack"), slice(0)),
    **dict.fromkeys(("Bitcast", "Complex", "PreventGradient"), slice(0)),
    **dict.fromkeys((*_MOVES, *VIEWS), slice(1, None)),
    **dict.fromkeys(("Pad", "PadV2"), slice(1, 2)),
    "GatherV2": slice(2, None),
    "ConcatV2": slice(-1, None),
    "Fill": slice(1),
    "Range": slice(None),
    "Split": slice(1),
}
_ONLY_IN_RULES = ("Bitcast", "Complex", "Range")
DIVISIONS = ("Div", "FloorDiv", "FloorMod", "RealDiv")
FASTER_WITH_CONSTANTS = (*DIVISIONS, "GatherV2", "LeftShift", "RightShift")
EXTREMES = ("ClipByValue", "Maximum", "Minimum", "Relu", "Relu6")
_DTYPES = (
    *(tf.bool, tf.uint8, tf.uint16, tf.int8, tf.int16, tf.int32, tf.int64),
    *(tf.float32, tf.float64),
)


def objection(node: Node) -> str | None:
    """Why `node` must stay an ordinary graph op, or `None` if it need not."""
    values = [*node.inputs, *node.outputs]
    if "Random" in node.type:
        return "XLA would draw other numbers"
    if node.type in ROUNDING:
        return "XLA would give other bits than the op that it falls back on"
    if _follows_a_product(node):
        return "TensorFlow merges it into the product before it"
    if node.type not in COMPILED_IN:
        return "XLA lacks it, or does not run it faster"
    if any(x.constant is None for x in node.inputs[COMPILED_IN[node.type]]):
        return "XLA would compile again for each value of an argument"
    if node.trusted and node.type == "GatherV2":
        values = values[1:]  # A rule that makes a table of unknown size pads it.
    if not all(value.size for value in values if value.constant is None):
        return "XLA would compile again for each shape"
    if node.type == "Bitcast" and len({value.dtype.size for value in values}) > 1:
        return "it is free outside XLA, and slow in it"
    if node.trusted:
        return None
    if node.type in _ONLY_IN_RULES:
        return "XLA lacks it, or does not run it faster"
    if any(value.dtype not in _DTYPES for value in values):
        return "XLA lacks its dtype, or is slower in it"
    if _differs_out_of_range(node):
        return "XLA treats values that are out of range differently"
    return None


def _follows_a_product(node: Node) -> bool:
    if node.type in ("Relu", "Relu6"):
        bias = node.inputs[0].made_by("BiasAdd")
        return bias is not None and _follows_a_product(bias)
    return node.type == "BiasAdd" and bool(node.inputs[0].made_by("MatMul"))


def _differs_out_of_range(node: Node) -> bool:
    dtype = node.outputs[0].dtype
    if node.type == "Cast":
        truncates = "Truncate" in node.attrs and node.attrs["Truncate"].b
        return truncates or (node.inputs[0].dtype.is_floating and dtype.is_integer)
    if node.type == "GatherV2":
        params, indices, axis = node.inputs
        if indices.constant is None or axis.constant is None:
            return True
        limit = params.shape[int(axis.constant)]
        return bool(np.any((indices.constant < 0) | (indices.constant >= limit)))
    if node.type == "Slice":
        whole = node.inputs[0].shape
        start, size = (np.asarray(x.constant) for x in node.inputs[1:])
        return bool(np.any((start < 0) | (start + np.maximum(size, 0) > list(whole))))
    if dtype.is_floating:
        return node.type == "FloorMod"
    if node.type in DIVISIONS:
        divisor = node.inputs[1].constant
        return divisor is None or bool(np.any(divisor <= 0))
    return False


def plain_limit(node: Node) -> str | None:
    """What is known of the constant that a `Maximum` or a `Minimum` compares with."""
    if node.type not in ("Maximum", "Minimum"):
        return None
    limit = node.inputs[1].constant
    if limit is None or np.isnan(limit).any():
        return None
    # TensorFlow takes subnormal numbers for zero.
    return "not zero" if np.all(abs(limit) > 1e-37) else "a number"


def is_view(node: Node) -> bool:
    """Whether TensorFlow copies nothing for it, as for `x[None]`."""
    if node.type != "StridedSlice":
        return node.type in (*VIEWS, "PreventGradient")
    steps = node.inputs[3].constant
    is_whole = node.inputs[0].size == node.outputs[0].size
    return is_whole and steps is not None and bool(np.all(steps == 1))


def is_cheap_when_fused(node: Node) -> bool:
    return node.type in ELEMENTWISE and node.outputs[0].size is not None


def cost_without_xla(node: Node) -> float:
    """Estimates the time of `node`, in units of one element that is written."""
    if is_view(node) or node.type == "Bitcast":
        return 0
    written = sum(value.size or 0 for value in node.outputs)
    is_narrow = node.outputs[0].shape[-1:].num_elements() < VECTOR
    if node.type in ("HSVToRGB", "RGBToHSV"):
        return written * 16
    if node.type == "GatherV2":
        return written * (8 if node.trusted else 2)
    if node.type in ("ConcatV2", "Pack") and is_narrow:
        return written * 8
    if node.type not in (*ELEMENTWISE, *ROUNDING) or node.type == "Cast":
        return written * (2 if is_narrow and node.type in _MOVES else 1)
    if any(value.size not in (1, written) for value in node.inputs):
        return written * (4 if is_narrow else 1)  # Broadcasts are not vectorised.
    return written / 2  # TensorFlow mostly runs it in place.
