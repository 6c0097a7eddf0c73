"""Large draws of normal noise: TensorFlow's own numbers, computed on vectors."""

import math

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Tensor
from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import Node
from keras_tfdata_patch._optimizer.writing import fence

_FEWEST_VALUES = 2**16
# Philox 4x32-10, of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_HALF, _LOW_HALF = np.uint64(32), np.uint64(2**32 - 1)
# On the CPU, TensorFlow's `AUTO_SELECT` is Philox too.
_PHILOX = (tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value)


@rule("StatelessRandomNormalV2")
def draw_on_vectors(node: Node, editor: Editor) -> Outcome:
    (_, key, counter, algorithm), (result,) = node.inputs, node.outputs
    if result.dtype != tf.float32:
        return Declined("it does not draw float32")
    if not _FEWEST_VALUES <= (result.size or 0) < tf.int32.max:
        return Declined("it draws too few values, too many, or an unknown number")
    if algorithm.constant not in _PHILOX or (key.shape, counter.shape) != ((1,), (2,)):
        return Declined("its generator is not Philox")
    return editor.call(_normal, *node.inputs[1:3], shape=tuple(node.outputs[0].shape))


def _normal(key: Tensor, counter: Tensor, shape: tuple[int, ...]) -> Tensor:
    size = math.prod(shape)
    offsets = tf.range(-(-size // 4))[None]  # Each gives four numbers.
    rows = _side_by_side(tf.uint64, *_philox(key, counter, offsets))
    # Box and Muller's transform makes two normal numbers of two uniform ones.
    first, second = (_uniform(tf.cast(half, tf.uint32)) for half in _halves(rows))
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(first, 1e-7)))
    sine, cosine = _sine(second), _sine(tf.where(second < 0.75, 0.25, -0.75) + second)
    numbers = _side_by_side(tf.float32, radius * sine, radius * cosine)
    return tf.reshape(numbers[0, :size] if size % 4 else numbers, shape)


def _side_by_side(dtype: DType, even: Tensor, odd: Tensor) -> Tensor:
    """Interleaves two tensors by way of complex numbers, since `stack` is slow."""
    pairs = tf.bitcast(tf.complex(even, odd), dtype)
    return fence(tf.reshape(pairs, (-1, 2 * even.shape[1])))


def _philox(key: Tensor, counter: Tensor, offsets: Tensor) -> list[Tensor]:
    """128 random bits for each offset, in two float64 tensors."""
    low = counter[0] + tf.cast(offsets, tf.uint64)
    high = counter[1] + tf.cast(low < counter[0], tf.uint64)
    a, b, c, d = *_halves(low), *_halves(high)
    steps = (np.arange(_ROUNDS)[:, None] * _KEY_STEPS).astype("uint32")
    keys = tf.reshape(tf.cast(tf.bitcast(key, tf.uint32) + steps, tf.uint64), [-1])
    keys = tf.unstack(keys)
    for first, second in zip(keys[::2], keys[1::2], strict=True):
        (a_low, a_high), (c_low, c_high) = (
            _halves((word & _LOW_HALF) * np.uint64(multiplier))
            for word, multiplier in zip((a, c), _MULTIPLIERS, strict=True)
        )
        a, b, c, d = c_high ^ b ^ first, c_low, a_high ^ d ^ second, a_low
    return [
        tf.bitcast(tf.bitwise.left_shift(upper, _HALF) | lower, tf.float64)
        for lower, upper in ((a, b), (c, d))
    ]


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x & _LOW_HALF, tf.bitwise.right_shift(x, _HALF)


def _uniform(bits: Tensor) -> Tensor:
    return tf.bitcast(bits & 0x7FFFFF | 0x3F800000, tf.float32) - 1


def _sine(turns: Tensor) -> Tensor:
    """Returns the sine of turns in [0, 1). XLA's own is not vectorised."""
    turns = tf.where(
        turns < 0.25, turns, tf.where(turns < 0.75, 0.5 - turns, turns - 1)
    )
    square, total = turns * turns, 0.0
    for power in range(11, 0, -2):
        term = (-1) ** (power // 2) * (2 * math.pi) ** power / math.factorial(power)
        total = total * square + term
    return total * turns
