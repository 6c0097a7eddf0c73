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
    *("Bitcast", "Complex", "PreventGradient"),
}
# The primes are further apart than any slice that is followed can bridge.
_GAP = 200


class EqualShapes:
    """Knows the values of a block, as it was when this was made."""

    def __init__(self, block: Block, inference: Inference) -> None:
        self._inference = inference
        self._stand_ins: dict[Value, Value] = {}
        self._origins: dict[int, tuple[Value, int]] = {}
        self._prime = 1000
        for node in block.walk():
            self._follow(node)

    def symbolic(self, value: Value) -> list[int]:
        """Its shape, with a prime for each unknown size."""
        return self._stand_in(value).shape.as_list()

    def origins(self, value: Value) -> dict[int, tuple[Value, int]]:
        """For each axis of unknown size, the first value and axis that have it."""
        sizes = enumerate(zip(value.shape, self.symbolic(value), strict=True))
        return {axis: self._origins[n] for axis, (size, n) in sizes if size is None}

    def are_equal(self, first: Value, second: Value) -> bool:
        if first.shape.rank is None or first.shape != second.shape:
            return False
        return bool(self._stand_in(first).shape == self._stand_in(second).shape)

    def _new_size(self, value: Value, axis: int) -> int:
        self._prime = next(
            n
            for n in itertools.count(self._prime + _GAP)
            if all(n % factor for factor in range(2, math.isqrt(n) + 1))
        )
        self._origins[self._prime] = value, axis
        return self._prime

    def _stand_in(self, value: Value) -> Value:
        if value not in self._stand_ins:
            self._record(value, tf.TensorShape(None), set())
        return self._stand_ins[value]

    def _record(self, value: Value, found: tf.TensorShape, trusted: set[int]) -> None:
        shape = value.shape
        if shape.rank is not None and value.size is None:
            found = found if found.rank == shape.rank else [None] * shape.rank
            sizes = shape.as_list()
            for axis, n in enumerate(found):
                if sizes[axis] is None:
                    is_known = n in trusted and n in self._origins
                    sizes[axis] = n if is_known else self._new_size(value, axis)
            shape = tf.TensorShape(sizes)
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
        if node.type in ("BroadcastTo", "Reshape") and node.inputs[1].constant is None:
            # Only the second input counts, and the first might seem to clash with it.
            inputs[0] = Value(inputs[0].dtype, tf.TensorShape(None))
        known = dict(zip(node.inputs, inputs, strict=True))
        with contextlib.suppress(ValueError):  # Two sizes may or may not be equal.
            answers = self._inference.outputs(node, known.__getitem__)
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
        axis, shape = node.inputs[-1].constant, node.outputs[0].shape
        return axis is not None and bool(shape.rank) and shape[int(axis)] is not None
    return node.type in _PASS_SIZES_ON
