"""Proves that tensors of unknown size have the same shape.

Each unknown size is given a prime of its own, and TensorFlow's shape functions
carry these through the ops that only pass sizes on. Any other result is a new
unknown size.
"""

import contextlib
import itertools
import math

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._optimizer import xla_ops
from keras_tfdata_patch._optimizer.ir import Block, Node, Value
from keras_tfdata_patch._optimizer.shape_inference import Inference

#: They may move the sizes that `Shape` gives, and compute nothing from them.
_MOVE_SIZES = ("ConcatV2", "GatherV2", "Pack", "Shape", "StridedSlice", "Unpack")
_PASS_SIZES_ON = {
    *xla_ops.ELEMENTWISE,
    *xla_ops.ROUNDING,
    *xla_ops.VIEWS,
    *_MOVE_SIZES,
    *("All", "Any", "Max", "Mean", "Min", "Sum", "BroadcastTo", "Fill", "ReverseV2"),
    *("DepthwiseConv2dNative", "HSVToRGB", "ImageProjectiveTransformV3", "RGBToHSV"),
    *("StatelessRandomNormalV2", "StatelessRandomUniformV2", "Transpose"),
}
# The primes are further apart than any slice that is followed can bridge.
_GAP = 200


class EqualShapes:
    """Looks at the block as it is when the first question is asked."""

    def __init__(self, block: Block, inference: Inference) -> None:
        self._block, self._inference = block, inference
        self._stand_ins: dict[Value, Value] = {}
        self._prime = 1000

    def are_equal(self, first: Value, second: Value) -> bool:
        if not self._stand_ins:
            for node in self._block.walk():
                self._follow(node)
        if first.shape.rank is None or first.shape != second.shape:
            return False
        return bool(self._stand_in(first).shape == self._stand_in(second).shape)

    def _new_size(self) -> int:
        self._prime = next(
            n
            for n in itertools.count(self._prime + _GAP)
            if all(n % factor for factor in range(2, math.isqrt(n) + 1))
        )
        return self._prime

    def _stand_in(self, value: Value) -> Value:
        if value not in self._stand_ins:
            self._record(value, tf.TensorShape(None), set())
        return self._stand_ins[value]

    def _record(self, value: Value, found: tf.TensorShape, trusted: set[int]) -> None:
        shape = value.shape
        if shape.rank is not None and value.size is None:
            found = found if found.rank == shape.rank else [None] * shape.rank
            shape = tf.TensorShape(
                [
                    known
                    if known is not None
                    else n
                    if n in trusted
                    else self._new_size()
                    for known, n in zip(shape, found, strict=True)
                ]
            )
        self._stand_ins[value] = Value(value.dtype, shape, constant=value.constant)

    def _follow(self, node: Node) -> None:
        for index, value in enumerate(node.outputs if node.branches else ()):
            shape, *others = (
                self._stand_in(b.outputs[index]).shape for b in node.branches
            )
            if shape.rank and all(other == shape for other in others):
                self._record(value, shape, set(shape))
        if not (_may_teach(node) and _passes_sizes_on(node)):
            return
        inputs = list(map(self._stand_in, node.inputs))
        # Only the primes among these matter, since other sizes are static.
        trusted = set()
        for real, stand_in in zip(node.inputs, inputs, strict=True):
            if real.shape.rank is not None:
                trusted |= set(stand_in.shape) - set(real.shape)
            if real.constant is None and stand_in.constant is not None:
                trusted |= {n for n in stand_in.constant.ravel().tolist() if n > 1000}
        with contextlib.suppress(ValueError):  # Two sizes may or may not be equal.
            answers = self._inference.outputs(node, self._stand_in)
            for value, answer in zip(node.outputs, answers, strict=True):
                self._record(value, answer.shape, trusted)
                if node.type in _MOVE_SIZES and value.dtype == tf.int32:
                    self._stand_ins[value].constant = answer.constant


def _may_teach(node: Node) -> bool:
    return any(
        value.size is None
        or (
            node.type in _MOVE_SIZES
            and value.dtype == tf.int32
            and value.constant is None
        )
        for value in node.outputs
    )


def _passes_sizes_on(node: Node) -> bool:
    if node.type == "StridedSlice":
        *limits, strides = (value.constant for value in node.inputs[1:])
        are_near = (x is not None and np.all(abs(x) < _GAP // 2) for x in limits)
        return all(are_near) and bool(np.all(strides == 1))
    if node.type == "DepthwiseConv2dNative":
        return bool(node.attrs["padding"].s == b"SAME")
    if node.type == "ConcatV2":
        return node.outputs[0].size is not None
    return node.type in _PASS_SIZES_ON
