"""Images of unknown size are optimised too, with one kernel for all sizes."""

import numpy as np
import pytest
import tensorflow as tf
from comparing import check, compare, in_keras, quick
from helpers import Dataset
from keras import layers, ops

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
# Less than a piece, exactly one, some and a rest, and nothing.
SIZES = [(20, 30), (128, 256), (231, 307), (0, 9)]
MEAN = np.float32([1, 2, 3])


def images(*, before=(), channels=3, sizes=SIZES, known=None):
    arrays = [RNG.integers(0, 256, (*before, *x, channels), "uint8") for x in sizes]
    spec = tf.TensorSpec(known or (*before, None, None, channels), "uint8")
    return Dataset.from_generator(lambda: iter(arrays), output_signature=spec)


def floats(x):
    return ops.cast(x, "float32")


def for_each_image(x):
    gains = floats(ops.arange(ops.shape(x)[0]))[:, None, None, None] + 0.3
    return (floats(x) * gains - MEAN) / MEAN


def two_results(x):
    y = (floats(x) - MEAN) / MEAN
    return y > 50, ops.stack([y[..., 2], y[..., 0] * 0.7], -1)


@pytest.mark.parametrize(
    ("function", "source"),
    quick(
        [
            (lambda x: tf.image.rgb_to_hsv(floats(x) / 255), images()),
            (for_each_image, images(before=(3,), known=(None, None, None, 3))),
            (two_results, images()),
            (for_each_image, images(before=(2,))),
            (
                for_each_image,
                images(before=(9,), sizes=[(64, 96)], known=(None, 64, 96, 3)),
            ),
            (
                lambda x: tf.gather(tf.range(256.0), tf.cast(x, "int32")) / MEAN,
                images(),
            ),
            (lambda x: (floats(x) - floats(x[:1])) / MEAN / MEAN, images()),
        ],
        3,
    ),
)
def test_pixels_go_through_a_kernel_in_pieces(function, source):
    assert check(function, source, "pieces").compiled


def test_tensors_that_may_broadcast_are_not_taken_for_equal():
    source = Dataset.zip(
        images(sizes=[(231, 307)] * 2), images(sizes=[(1, 307), (231, 307)])
    )
    check(lambda x, y: (floats(x) / MEAN / MEAN + floats(y)) / MEAN, source, "pieces")


@pytest.mark.parametrize(
    "flip",
    quick(
        [
            lambda x: x[:, ::-1],
            lambda x: x[..., ::-1, :],
            lambda x: tf.reverse(x[None], [1, -2]),
        ]
    ),
)
def test_flips(flip):
    check(lambda x: flip(floats(x)) / MEAN / MEAN, images(), "cast_late")


@pytest.mark.parametrize(
    ("interpolation", "mode", "before"),
    quick(
        [
            ("bilinear", "reflect", ()),
            ("nearest", "constant", ()),
            ("bilinear", "constant", (2,)),
        ]
    ),
)
def test_warps(interpolation, mode, before):
    transform = np.float32([[0.9, 0.3, -2, -0.3, 0.9, 7, 0.001, 0]])

    def warp(x):
        return ops.image.affine_transform(floats(x), transform, interpolation, mode)

    source = images(before=before, sizes=[*SIZES[:3], (1, 50)])
    assert (
        "pieces" in check(warp, source, "warp_on_vectors", "GatherV2", atol=1e-2).fired
    )


@pytest.mark.parametrize(
    ("function", "rule"),
    quick(
        [
            (lambda x: ops.mean(floats(x), (0, 1)), "reduce_rows_first"),
            (lambda x: ops.image.rgb_to_grayscale(floats(x)) / 7, "mix_channels"),
            (
                lambda x: ops.image.gaussian_blur(floats(x), (5, 5)),
                "one_axis_at_a_time",
            ),
        ]
    ),
)
def test_rules_that_round(function, rule):
    check(function, images(sizes=SIZES[:3]), rule, atol=1e-3)


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_bias_along_an_unknown_axis(data_format):
    def function(x):
        bias = floats(tf.range(tf.shape(x)[data_format.index("C")]))
        return (tf.nn.bias_add(floats(x), bias, data_format) * 0.7 - 3) / 7

    compare(lambda: in_keras(function), images(before=(1,), known=[None] * 4))


def test_a_size_that_is_read_between_two_runs_is_that_of_the_whole_image():
    def function(x):
        y = (floats(x) - MEAN) / MEAN
        return y / floats(tf.shape(y)[0]) - MEAN

    check(function, images(), "pieces")


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "make",
    [
        layers.RandomFlip,
        layers.RandomErasing,
        layers.RandomGaussianBlur,
        layers.RandomGrayscale,
        layers.AutoContrast,
        lambda: layers.RandomRotation(0.2),
        lambda: layers.RandomSharpness(1.0),
        lambda: layers.RandomColorJitter((0, 255), 0.2, 0.2),
    ],
)
def test_layers(make, channels):
    compare(make, images(channels=channels, sizes=SIZES[:3] * 2), atol=5e-3)
