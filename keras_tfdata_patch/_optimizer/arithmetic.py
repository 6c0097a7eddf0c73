"""Writes the ops of a kernel so that each rounds once, in the order written.

Left alone, XLA divides by reciprocals, merges constants and fuses multiply-adds.
Then `41.0 // 41.0` is 0, and `log(1 - x / 255 + 1e-8)` is NaN. Optimisation
barriers do not stop that. So each kernel takes an integer zero as an argument,
which is or-ed into the bits of each result. The compiler cannot know that this
changes nothing, and it costs one instruction for a whole vector. An xor would not
do, since two of them cancel where they meet.
"""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer import internals, writing, xla_ops
from keras_tfdata_patch._optimizer.ir import FEW_CHANNELS, VECTOR, Node

#: Those that round, and those that make constants, with which XLA would simplify.
_GUARDED = """
    Add AddV2 BiasAdd Cast Fill Mul OnesLike Pad PadV2 Square Sub ZerosLike
""".split()


class Arithmetic:
    """Writes the nodes of one kernel as ordinary ops."""

    def write(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        if node.outputs[0].dtype.is_floating:
            if node.type in xla_ops.DIVISIONS:
                quotient = self._guard(self._divide(*inputs))
                return [tf.floor(quotient) if node.type == "FloorDiv" else quotient]
            if node.type in xla_ops.EXTREMES and self._spells_out(node):
                return [_extreme(node, inputs)]
            if node.type in _GUARDED:
                return [self._guard(*self._write_other(node, inputs))]
        return self._write_other(node, inputs)

    def _write_other(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        if node.type == "LogicalNot":  # Grappler would turn the comparison round.
            inputs = [writing.opaque(*inputs)]
        return internals.add_op(node.type, inputs, node.attrs)

    def _guard(self, x: Tensor) -> Tensor:
        return writing.opaque(x)

    def _divide(self, x: Tensor, y: Tensor) -> Tensor:
        return tf.raw_ops.RealDiv(x=x, y=y)

    def _spells_out(self, node: Node) -> bool:
        """Between 0.0 and -0.0, TensorFlow picks otherwise after the last vector."""
        has_tail = bool((node.outputs[0].size or 0) % VECTOR)
        return has_tail or node.type not in ("Maximum", "Minimum")


class XlaArithmetic(Arithmetic):
    """Writes them for XLA."""

    def __init__(self, zero: Tensor) -> None:
        self._zeros = {tf.float32: zero, tf.float64: tf.cast(zero, tf.int64)}

    def _write_other(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        if node.type == "PreventGradient":
            return internals.optimization_barrier(inputs)
        if node.type in ("ConcatV2", "Pack") and (parts := _channels(node, inputs)):
            return [_interleave(parts)]
        if node.type in ("LeftShift", "RightShift"):
            widest = 8 * inputs[1].dtype.size - 1  # TensorFlow shifts no further.
            inputs = [inputs[0], tf.clip_by_value(inputs[1], 0, widest)]
        return internals.add_op(node.type, inputs, node.attrs)

    def _guard(self, x: Tensor, zeros: Tensor | None = None) -> Tensor:
        zeros = self._zeros[x.dtype] if zeros is None else zeros
        return tf.bitcast(tf.bitcast(x, zeros.dtype) | zeros, x.dtype)

    def _divide(self, x: Tensor, y: Tensor) -> Tensor:
        # XLA takes the reciprocal of a divisor that it knows to be a broadcast. So
        # this zero has the whole shape, and seems to depend on the position.
        shape = tf.broadcast_static_shape(x.shape, y.shape).as_list() or [1]
        axis, zero = int(np.argmax(shape)), self._zeros[x.dtype]
        nowhere = tf.broadcast_to(zero - 1, shape[:axis] + shape[axis + 1 :])
        zeros = tf.one_hot(nowhere, shape[axis], axis=axis, dtype=zero.dtype)
        return super()._divide(x, self._guard(y, zeros))

    def _spells_out(self, node: Node) -> bool:
        return True


def _channels(node: Node, inputs: list[Tensor]) -> list[Tensor]:
    """The parts, if `node` joins a few single channels."""
    shape = node.outputs[0].shape
    if not 1 < shape[-1] <= FEW_CHANNELS:
        return []
    if node.type == "Pack":
        is_last = node.attrs["axis"].i in (-1, shape.rank - 1)
        return [x[..., None] for x in inputs] if is_last else []
    parts = inputs[:-1]
    return parts if all(x.shape[-1] == 1 for x in parts) else []


def _interleave(parts: list[Tensor]) -> Tensor:
    """XLA vectorises a choice between channels, and not their concatenation."""
    result = parts[0]
    for index, part in enumerate(parts[1:], 1):
        result = tf.where(tf.range(len(parts)) == index, part, result)
    return result


def _extreme(node: Node, inputs: list[Tensor]) -> Tensor:
    if limit := xla_ops.plain_limit(node):
        # One instruction or two, where four are needed for any `y`.
        x, y = inputs
        low, high = (x, y) if node.type == "Maximum" else (y, x)
        return tf.where(low < high if limit == "not zero" else low <= high, y, x)
    constant = functools.partial(tf.constant, dtype=inputs[0].dtype)
    steps: dict[str, Callable[..., Tensor]] = {
        "ClipByValue": lambda x, low, high: _maximum(_minimum(x, high), low),
        "Maximum": _maximum,
        "Minimum": _minimum,
        "Relu": lambda x: _maximum(x, constant(0)),
        "Relu6": lambda x: _minimum(_maximum(x, constant(0)), constant(6)),
    }
    return steps[node.type](*inputs)


def _maximum(x: Tensor, y: Tensor) -> Tensor:
    """As in TensorFlow: either NaN is passed on, and `y` wins between two zeros."""
    return tf.where((x > y) | tf.math.is_nan(x), x, y)


def _minimum(x: Tensor, y: Tensor) -> Tensor:
    return tf.where((x < y) | tf.math.is_nan(x), x, y)
