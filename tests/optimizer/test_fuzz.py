"""Random programs give the bits that TensorFlow gives eagerly, one op at a time."""

import platform
import random

import numpy as np
import pytest
import tensorflow as tf
from comparing import assert_same_bits, quick, traced
from helpers import Dataset
from keras import ops

from keras_tfdata_patch import tensorflow_scope
from keras_tfdata_patch._optimizer import ir
from keras_tfdata_patch._optimizer.passes import samples

pytestmark = pytest.mark.once
IS_X86 = platform.machine() == "x86_64"

# The last leaves values over after the last whole vector.
SHAPES = [(48, 64, 3), (48, 64, 3), (47, 63, 3)]
LARGE_SHAPE = (97, 113, 3)
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 41.0, 255.0, 127.5, 1e-8, 1.2e-38, 1e-40]
EDGES += [3e38, -3e38, 2.0**31, np.nan, np.inf, -np.inf]
NUMBERS = [0.0, 1.0, -1.0, 2.0, 0.1, 0.7, 3.0, 41.0, 127.5, 255.0, 1e-8]


def source_of(rng, kind=None):
    """Full batches, or a short one last, or batches whose size is unknown."""
    arrays = np.random.default_rng(rng.getrandbits(32))
    kind = rng.randrange(4) if kind is None else kind
    shape = (10, *(LARGE_SHAPE if kind == 3 else rng.choice(SHAPES)))
    noise = arrays.normal(0, 50, shape)
    floats = np.where(arrays.random(shape) < 0.2, arrays.choice(EDGES, shape), noise)
    pixels = arrays.integers(0, 256, shape, "uint8")
    pairs = Dataset.from_tensor_slices((pixels, floats.astype("float32")))
    batches = pairs.batch(4, drop_remainder=kind == 0).enumerate()
    if kind == 2:
        return Dataset.from_tensors(0).flat_map(lambda _: batches)
    return batches.map(of_unknown_size) if kind == 3 else batches


def of_unknown_size(index, batch):
    both = tf.concat([tf.cast(batch[0], "float32"), batch[1]], -1)[:, index:, index:]
    return index, (tf.cast(both[..., :3], "uint8"), both[..., 3:])


class Choices(random.Random):
    """Chooses the program, and makes draws that are the same when it runs eagerly."""

    def __new__(cls, seed, index):
        return super().__new__(cls, seed)

    def __init__(self, seed, index):
        super().__init__(seed)
        self.index = index

    def draw(self, shape=(), low=0, high=1, dtype="float32"):
        seed = [self.index, self.getrandbits(30)]
        numbers = tf.random.stateless_uniform(shape, seed)
        return tf.cast(numbers * (high - low) + low, dtype)

    def coin(self):
        return self.draw() < 0.5


def operand(rng, values):
    """An earlier value, or something that broadcasts against one."""
    x = rng.choice(values)
    vector = np.array(rng.choices(NUMBERS, k=3), "float32")
    return rng.choice(
        [
            lambda: x,
            lambda: x,
            lambda: rng.choice(NUMBERS),
            lambda: rng.choice(NUMBERS),
            lambda: vector,
            lambda: x[..., :1],
            lambda: x[:, :1],
            lambda: rng.draw((ops.shape(x)[0], 1, 1, 1), -2, 2),
            lambda: rng.draw(),
            lambda: ops.zeros_like(x),
            lambda: ops.ones_like(x),
        ]
    )()


def through(dtype, function):
    return lambda x, y: ops.cast(function(ops.cast(x, dtype)), "float32")


def whole(x):
    """In the range of every dtype. A cast of anything else is undefined."""
    return ops.where(ops.isnan(x), 0.0, ops.clip(x, 0, 127))


def watched(x, y):
    """Side effects, which must keep their order, in the midst of arithmetic."""
    z = x * y
    first = tf.numpy_function(lambda z: np.float32(z.ndim), [z], tf.float32)
    second = tf.numpy_function(lambda: np.float32(3), [], tf.float32)
    with tf.control_dependencies([first]):
        z = z + tf.ensure_shape(second, ())
    return z * 0.7


def twice(x, y):
    """Equal conditionals with other constants, long enough to share a function."""
    for number in (0.7, 0.1):

        def long(x=x, number=number):
            for _ in range(17):
                x = x * number - 3
            return x

        x = ops.cond(x[0, 0, 0, 0] > 9, long, lambda x=x: -x)
    return x


WEIGHTS = np.random.default_rng(0).normal(size=(3, 3, 3, 3)).astype("float32")
BIAS = WEIGHTS[0, 0, 0]
ARITHMETIC = [
    lambda x, y: x + y,
    lambda x, y: y + x,
    lambda x, y: x - y,
    lambda x, y: y - x,
    lambda x, y: x * y,
    lambda x, y: y * x,
    lambda x, y: x / y,
    lambda x, y: y / x,
    lambda x, y: ops.floor_divide(x, y),
    lambda x, y: x * y + x * 0.5,
    lambda x, y: ops.add(x, y),
    lambda x, y: ops.zeros_like(x) + x * y + x * 0.3,
    lambda x, y: ops.ones(ops.shape(x)) * (x * y) - x,
    lambda x, y: ops.repeat(x[..., :1], 3, -1) / y,
    lambda x, y: ops.floor_divide(ops.tile(x[..., 1:2], (1, 1, 1, 3)), y),
    lambda x, y: ops.broadcast_to(x[:, :1], ops.shape(x)) / y,
    lambda x, y: ops.broadcast_to(x[0, 0, 0, 0], ops.shape(x)) / y + x,
]
SELECTIONS = [
    lambda x, y: ops.maximum(x, y),
    lambda x, y: ops.minimum(y, x),
    lambda x, y: ops.clip(x, 0, 255),
    lambda x, y: ops.where(x > y, x, y),
    lambda x, y: ops.where(ops.logical_not(x <= y), -x, y),
    lambda x, y: ops.where(ops.isfinite(x), y, x),
    lambda x, y: ops.relu(x),
    lambda x, y: ops.relu6(x),
    lambda x, y: ops.abs(x),
    lambda x, y: -x,
    lambda x, y: ops.square(x),
    lambda x, y: ops.floor(x),
    lambda x, y: ops.ceil(x),
    lambda x, y: ops.round(x),
    lambda x, y: ops.sign(x),
    lambda x, y: x % y,
    lambda x, y: ops.flip(x, 2),
    lambda x, y: ops.stack(ops.unstack(x, axis=-1)[::-1], -1),
    lambda x, y: ops.concatenate([x[:, 8:], x[:, :8] * 0.7], 1),
    lambda x, y: ops.take(x, tf.range(ops.shape(x)[2]) // 2, axis=2),
    lambda x, y: ops.take(tf.range(128.0) / 7, ops.cast(whole(x), "int32")),
    lambda x, y: ops.image.resize(x, ops.shape(x)[1:3]),
    lambda x, y: ops.reshape(ops.reshape(x * y, (-1, 3)) * 0.7, ops.shape(x)),
    lambda x, y: tf.function(lambda z: z * 0.1, autograph=False)(x * y),
    lambda x, y: ops.pad(x * y, ((0, 0), (1, 0), (0, 0), (0, 0)))[:, :-1] + x,
    twice,
    lambda x, y: (
        ops.stack([x[..., 2], x[..., 0] * 0.7, x[..., 1]], -1)[..., 1, None] + x
    ),
    lambda x, y: ops.cast(ops.cast(ops.clip(x, 0, 255), "uint8"), "float32"),
    through("int32", lambda n: n),
    through("float64", lambda x: x * np.float64(0.1) / 3 + 1),
    lambda x, y: through("int32", lambda n: (n * 77 - 999) // 7 % 50)(whole(x), y),
    lambda x, y: through("uint8", lambda n: ops.right_shift(n * 3, 2))(whole(x), y),
]
SELECTIONS += [
    lambda x, y: ops.sqrt(ops.abs(x)),
    lambda x, y: y / ops.sqrt(ops.abs(x)),
    lambda x, y: ops.log(1 + ops.abs(x)),
    lambda x, y: ops.exp(ops.clip(x, 1.0, 5.0)) - 1,
    lambda x, y: ops.tanh(x),
    lambda x, y: ops.maximum(ops.max(whole(x), (1, 2), keepdims=True), x),
]
TURN = np.float32([[0.9, 0.3, -2, -0.3, 0.9, 7, 0.001, 0]])
# Elsewhere, TensorFlow's kernels for these are built with fused multiply-adds.
SELECTIONS += [
    lambda x, y: tf.image.rgb_to_hsv(x),
    lambda x, y: tf.image.hsv_to_rgb(x),
    lambda x, y: ops.image.affine_transform(x, TURN, fill_mode="reflect"),
] * IS_X86


def step(rng, values, depth):
    def side():
        seed = rng.getrandbits(32)
        return lambda: run(Choices(seed, rng.index), values, 3, depth + 1)[-1]

    kind = rng.random() if depth < 2 else 1
    if kind < 0.06:
        return ops.where(
            rng.coin(), side()(), rng.choice([side(), lambda: values[-1]])()
        )
    if kind < 0.09:
        return ops.cond(rng.coin(), side(), side())
    if kind < 0.11:
        return ops.switch(rng.draw((), 0, 3, "int32"), [side(), side(), side()])
    if kind < 0.12:
        return ops.fori_loop(0, 2, lambda _, x: x * 0.7 + 1, values[-1])
    function = rng.choice(rng.choice([ARITHMETIC, SELECTIONS]))
    if kind < 0.14 and depth == 0:  # A branch with side effects is left to Grappler.
        function = watched
    return function(values[-1], operand(rng, values))


def run(rng, values, count, depth=0):
    values = list(values)
    for _ in range(count):
        values.append(step(rng, values, depth))
    return values


def program(seed):
    def function(index, batch):
        rng = Choices(seed, index)
        start = rng.sample([ops.cast(batch[0], "float32"), batch[1]], 2)
        values = run(rng, start, rng.randint(4, 12))
        return values[-1], rng.choice(values)

    return tf.autograph.experimental.do_not_convert(function)


@pytest.mark.parametrize("seed", quick(range(100), 2))
def test_no_bit_changes(seed):
    how = "no room" if seed % 5 == 3 else "default"
    assert_no_bit_changes(program(seed), source_of(random.Random(seed)), how)


@pytest.mark.skipif(not IS_X86, reason="TensorFlow's HSV kernels fuse multiply-adds")
@pytest.mark.parametrize("seed", quick(range(100, 130)))
def test_no_bit_changes_sample_by_sample(seed, monkeypatch):
    monkeypatch.setattr(samples, "_FEWEST_VALUES", 2 * ir.LARGE)
    monkeypatch.setattr(ir, "PIECE", ir.LARGE * (1 + seed % 2))

    @tf.autograph.experimental.do_not_convert
    def function(index, batch):
        hsv = tf.image.rgb_to_hsv(batch[1])
        last, other = program(seed)(index, (batch[0], hsv))
        return tf.image.hsv_to_rgb(last), other, hsv

    rng = random.Random(seed)
    summary = assert_no_bit_changes(function, source_of(rng, rng.randrange(2)))
    assert "samples" in summary.fired, summary


def assert_no_bit_changes(function, source, how="default"):
    dataset = traced(lambda: function, source, how)
    for element, results in zip(source, dataset, strict=True):
        with tensorflow_scope():
            expected = function(*element)
        for got, want in zip(results, expected, strict=True):
            assert_same_bits(got.numpy(), want.numpy())
    return dataset.summary


@pytest.mark.slow
def test_most_programs_are_compiled():
    """Otherwise the test above could not fail."""
    datasets = (
        traced(lambda n=n: program(n), source_of(random.Random(n))) for n in range(8)
    )
    assert sum(bool(dataset.summary.compiled) for dataset in datasets) >= 6
