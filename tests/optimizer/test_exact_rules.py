"""Each rule or pass here fires, and gives the bits of the ops that it replaces."""

import collections
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from comparing import check, compare, in_keras, quick, traced
from helpers import Dataset, graph_of
from keras import layers, ops

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (6, 61, 67, 3), "uint8")
BATCHES = Dataset.from_tensor_slices(PIXELS).batch(4)
EDGES = [0.0, -0.0, 0.5, 1.0, -1.5, 255.0, 2.0**31, -(2.0**31), 3e38, 1e-40]
EDGES = np.array([*EDGES, np.nan, np.inf, -np.inf], "float32")


def floats(x):
    return ops.cast(x, "float32")


def with_edges(*shape):
    noise = RNG.normal(0, 50, shape).astype("float32")
    return np.where(RNG.random(shape) < 0.1, RNG.choice(EDGES, shape), noise)


@pytest.mark.parametrize("is_static", [True, False])
def test_where_on_a_scalar_computes_one_side(is_static):
    def function(x, n):
        x = floats(x if is_static else x[:, : 60 - n])
        return ops.where(n % 2 == 0, ops.flip(ops.tanh(x), 1) * 2, x)

    source = Dataset.zip(BATCHES.repeat(2), Dataset.range(4))
    check(function, source, "lazy_where")


def test_where_that_may_broadcast_stays():
    def function(x, n):
        row = ops.tanh(ops.flip(floats(x[:, : n + 1]), 2)) * 2
        return ops.where(n == 0, row, floats(x[:, : 60 - n]))

    summary = check(function, Dataset.zip(BATCHES, Dataset.range(1)))
    assert "lazy_where" not in summary.fired


@pytest.mark.parametrize("dtype", quick(["int32", "int64", "uint8"]))
def test_sum_of_one_hots_counts(dtype):
    indices = RNG.integers(-3, 70, (2, 3, 200)).astype(dtype)
    source = Dataset.from_tensors(indices)
    check(lambda x: tf.reduce_sum(tf.one_hot(x, 64), -2), source, "count_one_hots")


@pytest.mark.parametrize("size", quick([[25, 30], [50, 67], [70, 33]]))
def test_crop_comes_before_the_cast(size):
    def function(x):
        top = keras.random.randint((), 0, 9)
        return ops.image.resize(floats(x)[:, top : top + 50], size)

    check(function, BATCHES, "cast_late")


@pytest.mark.parametrize("method", quick(["bilinear", "nearest"]))
def test_resize_to_the_same_size_is_dropped(method):
    source = Dataset.from_tensors(with_edges(4, 61, 67, 3))
    check(lambda x: tf.image.resize(x, (61, 67), method), source, "drop_no_op")


@pytest.mark.parametrize("convert", [tf.image.rgb_to_hsv, tf.image.hsv_to_rgb])
def test_hsv(convert):
    edges = np.array([*itertools.product(EDGES, repeat=3)])
    grid = RNG.integers(0, 8, (9999, 3)).astype("float32") / 7
    pixels = np.concatenate([edges, grid, with_edges(9999, 3), edges])
    check(
        convert,
        Dataset.from_tensors(pixels).prefetch(1),
        "convert_on_vectors",
        "SelectV2",
    )


WARPS = itertools.product(
    ("REFLECT", "CONSTANT", "NEAREST", "WRAP"),
    (
        ("BILINEAR", "float32", (33, 41, 3)),
        ("NEAREST", "uint8", (33, 41, 1)),
        ("NEAREST", "float32", (1, 41, 4)),
        ("NEAREST", "int32", (33, 1, 2)),
        ("BILINEAR", "bytes", (33, 41, 3)),
    ),
)


@pytest.mark.parametrize(("mode", "kind"), quick([*WARPS], 2))
def test_warps(mode, kind):
    interpolation, dtype, shape = kind
    images = with_edges(4, *shape)
    if dtype != "float32":
        images = RNG.integers(0, 256, images.shape, dtype.replace("bytes", "uint8"))
    transforms = RNG.normal(size=(8, 4, 8)) * [2, 2, 50, 2, 2, 50, 0.02, 0.02]
    transforms[0] = np.round(transforms[0] * 2) / 2  # Ties, and points on the border.
    transforms[1, :, 6:] = -0.125, 0  # Points at infinity.
    transforms[2] *= [1e4] * 2 + [1] + [1e4] * 2 + [1] * 3
    transforms[3:6, 0, 0] = np.nan, np.inf, 1e30

    def warp(x, transforms):
        return tf.raw_ops.ImageProjectiveTransformV3(
            images=floats(x) if dtype == "bytes" else x,
            transforms=transforms,
            output_shape=(47, 53),
            fill_value=7.0,
            interpolation=interpolation,
            fill_mode=mode,
        )

    source = Dataset.from_tensor_slices(transforms.astype("float32"))
    source = Dataset.zip(Dataset.from_tensors(images).repeat(), source)
    if mode == "WRAP":
        assert "warp_on_vectors" not in check(warp, source).fired
    else:
        check(warp, source, "warp_on_vectors", "GatherV2")


TABLE = RNG.normal(size=(4, 256, 2)).astype("float32")
GATHERS = [
    lambda n: tf.gather(TABLE[0, :, 0], n),
    lambda n: tf.gather(TABLE, n[0], axis=1),
    lambda n: tf.gather(TABLE, n, axis=1, batch_dims=1),
]


@pytest.mark.parametrize("gather", quick(GATHERS))
def test_gathers_are_compiled_and_still_check(gather):
    indices = PIXELS[:4].astype("int32")
    check(gather, Dataset.from_tensors(indices), compiled="GatherV2")
    for bad in (-1, 256):
        indices[0, 5, 5, 0] = bad
        dataset = traced(
            lambda: in_keras(gather), Dataset.from_tensors(indices), "default"
        )
        with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
            list(dataset)


@pytest.mark.parametrize(
    "pick",
    quick(
        [
            lambda x: x[..., 1],
            lambda x: x[:, :, :, -1],
            lambda x: x[:, 1],
            lambda x: x[:, ::-1, :, 1],
            lambda x: tf.unstack(x, axis=1)[2],
            lambda x: tf.unstack(x, axis=-1)[2],
        ]
    ),
)
def test_channel_of_a_stack(pick):
    """The other axes have three entries too, so that a wrong one would fit."""
    source = Dataset.from_tensors(with_edges(9999, 3, 3))
    check(lambda x: pick(tf.stack([x, x * 2, x - 1], -1)) * 3 / 7, source)


def test_long_chain_is_compiled():
    def function(x):
        x = floats(x)
        for n in range(12):
            x = ops.clip(x * np.float32([0.9, 1.1, 1]) - n, 0, 255)
        return x

    check(function, BATCHES, compiled="Mul")


def test_equal_conditionals_share_a_function():
    def function(x):
        def darken(x, step):
            for _ in range(17):
                x = ops.tanh(x / step) * 0.9
            return x

        x = floats(x) / 255
        for step in (3.0, 0.7):
            x = ops.where(keras.random.uniform(()) < 0.7, darken(x, step) - x, x)
        return x

    source = Dataset.from_tensors(PIXELS).repeat(4)
    check(function, source, "lazy_where")
    graph = graph_of(traced(lambda: function, source, "default"))
    bodies = {name: x.cached_definition for name, x in graph._functions.items()}
    nodes = (node for body in bodies.values() for node in body.node_def)
    called = collections.Counter(
        node.attr["f"].func.name for node in nodes if "f" in node.attr
    )
    (shared,) = (name for name in called if "shared" in name and called[name] == 2)
    assert all(
        "CPU" in node.device for node in bodies[shared].node_def if "If" in node.op
    )


def network(*steps):
    return lambda: keras.Sequential([layers.Rescaling(0.01, -1), *(s() for s in steps)])


NETWORKS = [
    network(lambda: layers.Conv2D(8, 3, activation="gelu", bias_initializer="ones")),
    network(lambda: layers.DepthwiseConv2D(3), layers.BatchNormalization),
    network(lambda: layers.Dense(8, "silu", bias_initializer="ones")),
    network(layers.LayerNormalization, lambda: layers.Activation("mish")),
    network(lambda: layers.GroupNormalization(3), layers.LeakyReLU),
]


@pytest.mark.parametrize("make", quick(NETWORKS))
def test_networks(make):
    compare(make, BATCHES, atol=1e-5, rtol=1e-5)


IMAGE_LAYERS = {
    "AugMix": {"num_chains": 1, "chain_depth": 2},
    "AutoContrast": {},
    "CutMix": {},
    "MixUp": {},
    "RandAugment": {},
    "RandomColorDegeneration": {"factor": 0.5},
    "RandomColorJitter": dict.fromkeys(
        ("brightness_factor", "contrast_factor", "saturation_factor", "hue_factor"), 0.4
    ),
    "RandomCrop": {"height": 50, "width": 60},
    "RandomElasticTransform": {},
    "RandomErasing": {},
    "RandomGaussianBlur": {},
    "RandomGrayscale": {},
    "RandomPerspective": {},
    "RandomPosterization": {"factor": 4},
    "RandomRotation": {"factor": 0.3},
    "RandomSharpness": {"factor": 1.0},
    "RandomZoom": {"height_factor": 0.5},
    "Solarization": {"addition_factor": 0.2, "threshold_factor": 0.5},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_image_layers(name):
    def make():
        return getattr(layers, name)(**IMAGE_LAYERS[name])

    assert not compare(make, BATCHES.repeat(12), atol=2e-3).skipped


@pytest.mark.parametrize("dtype", quick(["uint8", "int32"]))
def test_bytes_are_cast_once(dtype):
    check(lambda x: tf.cast(floats(x), dtype) + 1, BATCHES, "cast_once")
