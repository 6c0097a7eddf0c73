"""Random programs give the same bits with the passes on as with them off."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from comparing import compare, quick, report_of, traced
from helpers import Dataset
from keras import ops

pytestmark = pytest.mark.once

# The last leaves values over after the last whole vector.
SHAPES = [(48, 64, 3), (48, 64, 3), (47, 63, 3)]
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 41.0, 255.0, 127.5, 1e-8, 1.2e-38, 1e-40]
EDGES += [3e38, -3e38, 2.0**31, np.nan, np.inf, -np.inf]
NUMBERS = [0.0, 1.0, -1.0, 2.0, 0.1, 0.7, 3.0, 41.0, 127.5, 255.0, 1e-8]


def source_of(rng):
    """Ten samples, so that `batch(4)` ends in a short batch."""
    arrays = np.random.default_rng(rng.getrandbits(32))
    shape = (10, *rng.choice(SHAPES))
    noise = arrays.normal(0, 50, shape)
    floats = np.where(arrays.random(shape) < 0.2, arrays.choice(EDGES, shape), noise)
    pixels = arrays.integers(0, 256, shape, "uint8")
    samples = Dataset.from_tensor_slices((pixels, floats.astype("float32")))
    return samples.batch(4, drop_remainder=rng.random() < 0.5)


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
            lambda: keras.random.uniform((ops.shape(x)[0], 1, 1, 1), -2, 2),
            lambda: keras.random.normal(()),
        ]
    )()


def coin():
    return keras.random.uniform(()) < 0.5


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

        x = ops.cond(coin(), long, lambda x=x: -x)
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
    lambda x, y: x // y,
    lambda x, y: x * y + x * 0.5,
    lambda x, y: ops.add(x, y),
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
    lambda x, y: ops.take(x, np.arange(x.shape[2]) // 2, axis=2),
    lambda x, y: ops.take(ops.arange(128.0) / 7, ops.cast(whole(x), "int32")),
    lambda x, y: ops.image.resize(x, x.shape[1:3]),
    lambda x, y: ops.reshape(ops.reshape(x * y, (-1, 9)) * 0.7, (-1, *x.shape[1:])),
    lambda x, y: tf.function(lambda z: z * 0.1, autograph=False)(x * y),
    lambda x, y: x + tf.random.uniform(tf.shape(x)[:1], seed=1)[:, None, None, None],
    watched,
    twice,
    lambda x, y: (
        ops.stack([x[..., 2], x[..., 0] * 0.7, x[..., 1]], -1)[..., 1, None] + x
    ),
    lambda x, y: ops.cast(ops.cast(ops.clip(x, 0, 255), "uint8"), "float32"),
    through("int32", lambda n: n),
    through("float64", lambda x: x * 0.1 / 3 + 1),
    lambda x, y: through("int32", lambda n: (n * 77 - 999) // 7 % 50)(whole(x), y),
    lambda x, y: through("uint8", lambda n: ops.right_shift(n * 3, 2))(whole(x), y),
]
#: Exact by default. What they become under `jit_compile` has tests of its own.
KERNELS = [
    lambda x, y: ops.image.rgb_to_hsv(x),
    lambda x, y: ops.image.hsv_to_rgb(x),
    lambda x, y: ops.image.affine_transform(x, keras.random.normal((8,), 0, 0.5)[None]),
    lambda x, y: ops.depthwise_conv(x, WEIGHTS[..., :1], padding="same"),
    lambda x, y: ops.relu(ops.conv(x * 0.7, WEIGHTS, padding="same") + BIAS + x),
    lambda x, y: ops.conv(x, WEIGHTS, padding="same") * y,
    lambda x, y: ops.conv(x, WEIGHTS, padding="same") + BIAS,
    lambda x, y: ops.gelu(ops.matmul(x, WEIGHTS[0, 0]) + BIAS),
    # Keras 3.10 has only the layer.
    *[lambda x, y: ops.layer_normalization(x, BIAS, BIAS)]
    * hasattr(ops, "layer_normalization"),
    lambda x, y: ops.silu(x),
    lambda x, y: x * ops.sigmoid(x),
    lambda x, y: ops.maximum(x, x * 0.1),
]
ROUNDED = [
    lambda x, y: ops.sqrt(ops.abs(x)),
    lambda x, y: y / ops.sqrt(ops.abs(x)),
    lambda x, y: ops.log(1 + ops.abs(x)),
    lambda x, y: ops.log(x),
    lambda x, y: ops.exp(ops.minimum(x, 5.0)),
    lambda x, y: ops.tanh(x),
    lambda x, y: ops.sigmoid(x),
    lambda x, y: ops.power(ops.abs(x), 0.7),
    lambda x, y: x**3,
    lambda x, y: x ** np.float32([2, 2, 2]),
    lambda x, y: ops.exp(ops.clip(x, 1.0, 5.0)) - 1,
    lambda x, y: ops.mean(ops.abs(x), (1, 2), keepdims=True) + ops.abs(x),
    lambda x, y: ops.maximum(ops.max(x, (1, 2), keepdims=True), x),
]


def step(rng, values, steps, depth):
    def side():
        seed = rng.getrandbits(32)
        return lambda: run(random.Random(seed), values, steps, 3, depth + 1)[-1]

    kind = rng.random() if depth < 2 else 1
    if kind < 0.06:
        return ops.where(coin(), side()(), rng.choice([side(), lambda: values[-1]])())
    if kind < 0.09:
        return ops.cond(coin(), side(), side())
    if kind < 0.11:
        return ops.switch(keras.random.randint((), 0, 3), [side(), side(), side()])
    if kind < 0.12:
        return ops.fori_loop(0, 2, lambda _, x: x * 0.7 + 1, values[-1])
    function = rng.choice(rng.choice([ARITHMETIC, steps]))
    return function(values[-1], operand(rng, values))


def run(rng, values, steps, count, depth=0):
    values = list(values)
    for _ in range(count):
        values.append(step(rng, values, steps, depth))
    return values


def program(seed, steps, last=None):
    def function(pixels, floats):
        rng = random.Random(seed)
        start = rng.sample([ops.cast(pixels, "float32"), floats], 2)
        values = run(rng, start, steps, rng.randint(4, 12))
        result = last(values[-1], values[-2]) if last else values[-1]
        return result, rng.choice(values)

    return lambda: tf.autograph.experimental.do_not_convert(function)


def compare_if_it_runs(make, source, how):
    """TensorFlow itself breaks a few programs, as docs/errors.md describes."""
    try:
        compare(make, source, how)
    except tf.errors.InternalError:
        with pytest.raises(tf.errors.InternalError, match="No return value"):
            list(traced(make, source, "off"))


@pytest.mark.parametrize("seed", quick(range(300), 4))
def test_default_passes_change_no_bit(seed):
    source = source_of(random.Random(seed))
    compare_if_it_runs(program(seed, SELECTIONS + ROUNDED + KERNELS), source, "default")


@pytest.mark.parametrize("seed", quick(range(100), 1))
def test_jit_compile_changes_no_bit_of_arithmetic(seed):
    compare(program(-1 - seed, SELECTIONS), source_of(random.Random(seed)), "jit")


@pytest.mark.parametrize("seed", quick(range(55), 1))
def test_jit_compile_only_rounds_the_rest(seed):
    """One such op comes last, since a comparison after it could go either way."""
    make = program(1000 + seed, SELECTIONS, ROUNDED[seed % len(ROUNDED)])
    compare(make, source_of(random.Random(seed)), "jit", atol=1e-6, rtol=1e-5)


@pytest.mark.slow
def test_most_programs_are_compiled():
    """Otherwise the tests above could not fail."""
    reports = [
        report_of(
            traced(program(n, SELECTIONS), source_of(random.Random(n)), "default")
        )
        for n in range(8)
    ]
    assert sum(bool(report.compiled) for report in reports) >= 6
