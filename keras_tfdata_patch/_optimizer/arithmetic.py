"""Writes ops for XLA so that they give the bits that TensorFlow's kernels give.

Left alone, XLA divides by reciprocals, merges constants and fuses multiply-adds.
Then `41.0 // 41.0` is 0, and `log(1 - x / 255 + 1e-8)` is NaN. Optimisation
barriers do not stop that. So each kernel takes an integer zero as an argument,
and the bits of each result are xored with it. The compiler cannot know that this
changes nothing, and it costs one instruction for a whole vector.
"""

from collections.abc import Callable

import tensorflow as tf

from keras_tfdata_patch._compat import graph_internals
from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._optimizer import xla_ops
from keras_tfdata_patch._optimizer.ir import Node

_FEW_CHANNELS = 4
_GUARDED = {"Add", "AddV2", "Cast", "Mul", "Sub", *xla_ops.ROUNDING}


class Arithmetic:
    """Writes the nodes of one kernel."""

    def __init__(self, zero: Tensor) -> None:
        self._zeros = {tf.float32: zero, tf.float64: tf.cast(zero, tf.int64)}
        self._for_floats: dict[str, Callable[..., Tensor]] = {
            "AddN": self._add_all,
            "ClipByValue": lambda x, low, high: _maximum(_minimum(x, high), low),
            "Div": self._divide,
            "FloorDiv": lambda x, y: tf.floor(self._divide(x, y)),
            "Maximum": _maximum,
            "Minimum": _minimum,
            "RealDiv": self._divide,
            "Relu": lambda x: _maximum(x, tf.zeros((), x.dtype)),
            "Relu6": _relu6,
            "Square": lambda x: self._guard(x * x),
        }

    def write(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        is_float = node.outputs[0].dtype.is_floating
        if is_float and (limit := xla_ops.plain_limit(node)):
            return [_limited(node.type, limit, *inputs)]
        if is_float and node.type in self._for_floats:
            return [self._for_floats[node.type](*inputs)]
        if node.type in ("ConcatV2", "Pack") and (parts := _channels(node, inputs)):
            return [_interleave(parts)]
        if node.type in ("LeftShift", "RightShift"):
            widest = 8 * inputs[1].dtype.size - 1  # TensorFlow shifts no further.
            inputs = [inputs[0], tf.clip_by_value(inputs[1], 0, widest)]
        outputs = graph_internals.add_op(node.type, inputs, node.attrs)
        if is_float and (node.type in _GUARDED or node.type == "BiasAdd"):
            return [self._guard(*outputs)]
        return outputs

    def _bits(self, x: Tensor) -> Tensor:
        return tf.bitcast(x, self._zeros[x.dtype].dtype)

    def _guard(self, x: Tensor) -> Tensor:
        return tf.bitcast(self._bits(x) ^ self._zeros[x.dtype], x.dtype)

    def _divide(self, x: Tensor, y: Tensor) -> Tensor:
        # A divisor that seems to differ per element has no reciprocal to reuse.
        zeros = self._bits(x) & self._zeros[x.dtype]
        return self._guard(x / tf.bitcast(self._bits(y) ^ zeros, y.dtype))

    def _add_all(self, total: Tensor, *terms: Tensor) -> Tensor:
        for term in terms:
            total = self._guard(total + term)
        return total


def _channels(node: Node, inputs: list[Tensor]) -> list[Tensor]:
    """The parts, if `node` joins a few single channels."""
    shape = node.outputs[0].shape
    if not 1 < shape[-1] <= _FEW_CHANNELS:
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


def _maximum(x: Tensor, y: Tensor) -> Tensor:
    """As in TensorFlow: either NaN is passed on, and `y` wins between two zeros."""
    return tf.where((x > y) | tf.math.is_nan(x), x, y)


def _minimum(x: Tensor, y: Tensor) -> Tensor:
    return tf.where((x < y) | tf.math.is_nan(x), x, y)


def _limited(op_type: str, limit: str, x: Tensor, y: Tensor) -> Tensor:
    """The same in one instruction or two, where four are needed for any `y`."""
    low, high = (x, y) if op_type == "Maximum" else (y, x)
    return tf.where(low < high if limit == "not zero" else low <= high, y, x)


def _relu6(x: Tensor) -> Tensor:
    return _minimum(_maximum(x, tf.zeros((), x.dtype)), tf.constant(6, x.dtype))
