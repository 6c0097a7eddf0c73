"""Each lowering of `jit_compile`, against the op that it replaces."""

import io
import itertools

import numpy as np
import PIL.Image
import pytest
import tensorflow as tf
from comparing import arrays_of, compare, quick, report_of, traced
from helpers import Dataset
from keras import ops

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (4, 61, 67, 4), "uint8")
GAUSSIAN = np.exp(-(np.linspace(-2, 2, 7) ** 2))


def check(function, source, rewrite, **tolerances):
    report = compare(lambda: function, source, "jit", **tolerances)
    assert any(rewrite in each for each in report.rewrites), report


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
    check(function, source, "lowered Depthwise", atol=255 * 2e-6)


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
    check(product, source, "product over channels", atol=255 * 1e-6)


@pytest.mark.parametrize("shape", quick([[4, 128, 128], [70_001], [3, 151, 151]]))
def test_normal_draws_are_the_same_numbers(shape):
    def draw(seed):
        return tf.random.stateless_normal(shape, [seed, 7])

    check(draw, Dataset.range(2), "lowered StatelessRandomNormal", atol=1e-5)


def test_counter_of_normal_draws_carries():
    def draw(counter):
        key = tf.constant([2**63 + 5], tf.uint64)
        return tf.raw_ops.StatelessRandomNormalV2(
            shape=[70_000], key=key, counter=counter, alg=1
        )

    counters = np.array([[2**32 - 9, 1], [2**64 - 9, 2**32 - 1]], "uint64")
    check(draw, Dataset.from_tensor_slices(counters), "lowered Stateless", atol=1e-5)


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
    assert "over long rows first" in str(report_of(dataset))
    for got, (axes, keep) in zip(arrays_of(dataset), cases, strict=True):
        want = getattr(np, name)(values.astype("float64"), axes, keepdims=keep)
        np.testing.assert_allclose(got, want.astype("float32"), 1e-5, strict=True)


def encoded(mode="RGB", file_format="JPEG", **options):
    file, image = io.BytesIO(), PIL.Image.fromarray(PIXELS[0, ..., :3])
    image.resize((131, 97)).convert(mode).save(file, file_format, **options)
    return file.getvalue()


FILES = [
    *(encoded(subsampling=n) for n in range(3)),
    encoded(progressive=True),
    encoded("L"),
    encoded("CMYK"),
    encoded(file_format="PNG"),
]
WINDOWS = [(0, 0, 97, 131), (16, 32, 17, 33), (96, 130, 97, 131), (5, 9, 5, 40)]
WINDOWS += [(y, x, y + 31, x + 22) for y, x in RNG.integers(0, 60, (12, 2))]
CROPS = [
    lambda x, w: x[w[0] : w[2], w[1] : w[3]],
    lambda x, w: x[w[0] - 97 : w[2] + 50, : w[3], :1],
    lambda x, w: tf.expand_dims(x, 0)[..., w[0] : w[2], w[1] : w[3], :],
    lambda x, w: tf.slice(x, [w[0], w[1], 0], [w[2] - w[0], -1, -1]),
]


@pytest.mark.parametrize(
    ("options", "crop"),
    quick(
        [({"channels": 3}, crop) for crop in CROPS]
        + [({"channels": 3, "fancy_upscaling": False}, CROPS[0])]
        + [({"channels": 3, "dct_method": "INTEGER_ACCURATE"}, CROPS[0])]
        + [({"channels": 1}, CROPS[0])]
    ),
)
def test_window_of_a_jpeg_has_the_same_pixels(options, crop):
    def function(data, window):
        image = tf.io.decode_jpeg(data, **options)
        return crop(image, window), tf.shape(image)

    files = [x for x in FILES if options["channels"] == 3 or x != FILES[5]]
    data, windows = zip(*itertools.product(files, WINDOWS), strict=True)
    source = Dataset.from_tensor_slices(([*data], np.int32(windows)))
    check(function, source, "cropped window")


def test_broken_jpeg_is_still_an_error():
    def function(data):
        return tf.io.decode_jpeg(data, channels=3)[80:90, 5:50]

    source = Dataset.from_tensors(FILES[0][:400])
    dataset = traced(lambda: function, source, "jit")
    assert "cropped window" in str(report_of(dataset))
    with pytest.raises(tf.errors.InvalidArgumentError):
        list(dataset)
