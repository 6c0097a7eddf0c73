"""Finds the ops that TensorFlow merges into one kernel, which rounds differently.

Its remapper, more so with oneDNN, replaces a convolution with its bias and its
activation, a normalisation, and some activations. Whether it does hangs on the
shapes that it knows and on the ops around them, so a pass must change neither.
"""

import collections
from collections.abc import Sequence

from keras_tfdata_patch._core.aliases import Op, Tensor

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_PRODUCTS = ("BatchMatMul", "BatchMatMulV2", "MatMul")
_SUMS = ("Add", "AddV2", "BiasAdd")
_ALWAYS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
#: The first op of each pattern, and the ops that may follow it there.
_STARTS = {
    **dict.fromkeys(_CONVOLUTIONS, (*_SUMS, *_ALWAYS)),
    **dict.fromkeys(_PRODUCTS, (*_SUMS, "Mul")),
    "Mean": ("SquaredDifference",),
    "Mul": ("Maximum",),
    "Sigmoid": ("Mul",),
    "Softplus": ("Tanh",),
}
_VIEWS = ("Identity", "Reshape", "Squeeze", "StopGradient")


def claimed(ops: Sequence[Op], exact: bool) -> set[Op]:
    """The ops to leave as they are. `ops` must have sources first."""
    readers = collections.defaultdict[Op, list[Op]](list)
    for op in reversed(ops):
        for tensor in op.inputs:
            readers[tensor.op] += readers[op] if op.type in _VIEWS else [op]
    found: set[Op] = set()
    for op in ops:
        sources = [tensor.op for tensor in op.inputs if tensor.op in found]
        if exact:  # A pattern may go on for long, so all that follows stays.
            is_claimed = bool(sources) or op.type in _ALWAYS
        else:  # Here only speed counts.
            is_claimed = bool(sources) and op.type in ("BiasAdd", "Relu", "Relu6")
        if exact or op.type in (*_CONVOLUTIONS, *_PRODUCTS):
            is_claimed |= any(_starts_a_pattern(op, each) for each in readers[op])
        if is_claimed:
            found.add(op)
    return found


def _starts_a_pattern(op: Op, reader: Op) -> bool:
    if reader.type not in _STARTS.get(op.type, ()):
        return False
    if op.type in ("Mul", "Sigmoid"):  # `maximum(x, x * a)` and `x * sigmoid(x)`
        return any(_origin(x) is _origin(y) for x in op.inputs for y in reader.inputs)
    if op.type in (*_CONVOLUTIONS, "MatMul") and reader.type != "BiasAdd":
        others = (x for x in reader.inputs if _origin(x).op is not op)
        return reader.type != "Mul" and any(map(_may_be_a_bias, others))
    return True


def _origin(tensor: Tensor) -> Tensor:
    while tensor.op.type in _VIEWS:
        tensor = tensor.op.inputs[0]
    return tensor


def _may_be_a_bias(tensor: Tensor) -> bool:
    shape = tensor.shape
    if shape.rank is None:
        return True
    return shape.rank > 0 and all(size in (1, None) for size in shape[:-1])
