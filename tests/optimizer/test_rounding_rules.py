"""Each rule that changes rounding, against the op that it replaces."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from comparing import arrays_of, check, quick, traced
from helpers import Dataset
from keras import ops

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (4, 61, 67, 4), "uint8")
GAUSSIAN = np.exp(-(np.linspace(-2, 2, 7) ** 2))


KERNELS = {
    "separable": np.outer(GAUSSIAN, GAUSSIAN[1:-2]),
    "small": RNG.normal(size=(3, 3)),
    "even": RNG.normal(size=(2, 4)),
    "row": RNG.normal(size=(1, 11)),
    "column": RNG.normal(size=(6, 1)),
    "not separable": RNG.normal(size=(5, 5)),
    "sums to zero": np.outer(GAUSSIAN, [-1, 0, 1]),
}
FILTERS = itertools.product(
    (("SAME", 3, "uint8"), ("VALID", 1, "float32"), ("SAME", 4, "float32")), KERNELS
)


@pytest.mark.parametrize(("kind", "name"), quick([*FILTERS], 2))
def test_filters(kind, name):
    padding, channels, dtype = kind
    kernel = KERNELS[name][..., None, None] * np.arange(1, channels + 1)[:, None]
    kernel = (kernel / np.abs(kernel).sum((0, 1)).max()).astype("float32")

    def function(x):
        return tf.nn.depthwise_conv2d(tf.cast(x, "float32"), kernel, [1] * 4, padding)

    source = Dataset.from_tensors(PIXELS[..., :channels].astype(dtype))
    check(function, source, "add_shifted_rows", atol=255 * 2e-6)


@pytest.mark.parametrize(
    "product",
    quick(
        [
            lambda x: ops.image.rgb_to_grayscale(x[..., :3]),
            lambda x: tf.image.rgb_to_yuv(x[..., :3]),
            lambda x: tf.matmul(x, np.float32([[0.1, 0.2]] * 4)),
        ]
    ),
)
def test_products_over_channels(product):
    source = Dataset.from_tensors(PIXELS.astype("float32"))
    check(product, source, "mix_channels", atol=255 * 1e-6)


@pytest.mark.parametrize("shape", quick([[4, 128, 128], [70_001], [3, 151, 151]]))
def test_normal_draws_are_the_same_numbers(shape):
    def draw(seed):
        return tf.random.stateless_normal(shape, [seed, 7])

    check(draw, Dataset.range(2), "draw_on_vectors", atol=1e-5)


def test_counter_of_normal_draws_carries():
    def draw(counter):
        key = tf.constant([2**63 + 5], tf.uint64)
        return tf.raw_ops.StatelessRandomNormalV2(
            shape=[70_000], key=key, counter=counter, alg=1
        )

    counters = np.array([[2**32 - 9, 1], [2**64 - 9, 2**32 - 1]], "uint64")
    check(draw, Dataset.from_tensor_slices(counters), "draw_on_vectors", atol=1e-5)


@pytest.mark.parametrize("name", ["mean", "sum", "max", "min"])
def test_reductions(name):
    """Held to the true value, from which TensorFlow's own sum is further."""
    values = PIXELS.astype("float32") / 255
    values[0, 0, 0, 0], values[1, 1, 1, 1] = np.nan, np.inf
    cases = [
        *itertools.product((1, -2, (1, 2), (2, 0, 1), (0, 2), None), (False, True))
    ]

    def function(x):
        return [getattr(tf, f"reduce_{name}")(x, *case) for case in cases]

    dataset = traced(lambda: function, Dataset.from_tensors(values), "jit")
    assert "reduce_rows_first" in dataset.summary.fired
    for got, (axes, keep) in zip(arrays_of(dataset), cases, strict=True):
        want = getattr(np, name)(values.astype("float64"), axes, keepdims=keep)
        np.testing.assert_allclose(got, want.astype("float32"), 1e-5, strict=True)


@pytest.mark.parametrize("padding", quick(["SAME", "VALID"]))
def test_filter_of_varying_size(padding):
    kernel = tf.constant(RNG.normal(size=(31, 31, 4, 1)) / 31, "float32")

    def blur(x, n):
        return tf.nn.depthwise_conv2d(
            tf.cast(x, "float32"), kernel[:n, :n], [1] * 4, padding
        )

    source = Dataset.zip(
        Dataset.from_tensors(PIXELS).repeat(), Dataset.range(1, 32, 10)
    )
    check(blur, source, "one_axis_at_a_time", atol=255 * 1e-5)


@pytest.mark.parametrize("name", quick(["mean", "min", "sum", "max"]))
def test_reductions_of_bytes(name):
    pixels = RNG.integers(3, 250, (3, 96, 80, 3), "uint8")

    def function(x):
        reduce = getattr(tf, f"reduce_{name}")
        return [reduce(tf.cast(x, "float32"), axes) for axes in (1, (1, 2), (1, 2, 3))]

    check(
        function, Dataset.from_tensors(pixels), "reduce_rows_first", atol=0, rtol=1e-6
    )
