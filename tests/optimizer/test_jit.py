"""`jit_compile` gives the plain function's results, and compiles what pays."""

import functools
import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
from comparing import traced
from helpers import Dataset, collect, graph_of, mapped, to_numpy
from keras import layers, ops
from numpy.testing import assert_allclose

from keras_tfdata_patch import jit_compile

pytestmark = pytest.mark.once

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 96, 384, 3), "uint8")
STATIC = Dataset.from_tensor_slices(IMAGES).batch(4, drop_remainder=True)
UNKNOWN = Dataset.from_tensor_slices(IMAGES).batch(4)


def compiled_parts(dataset):
    """The input shapes of each function that must go to XLA."""
    return [
        [tensor.shape for tensor in function.graph.inputs]
        for function in graph_of(dataset)._functions.values()
        if function.cached_definition.attr["_XlaMustCompile"].b
    ]


def assert_same_as_plain(make, source, atol=1e-3):
    datasets = [traced(make, source, how) for how in ("jit", "off")]
    assert datasets[0].element_spec == datasets[1].element_spec
    for elements in zip(*datasets, strict=True):
        for got, want in zip(
            *(tf.nest.flatten(e, True) for e in elements), strict=True
        ):
            if want.dtype.is_floating:
                assert_allclose(got, want, atol=atol, rtol=1e-5)
            else:
                assert np.array_equal(got, want)
    parts = compiled_parts(datasets[0])
    assert all(shape.is_fully_defined() for shapes in parts for shape in shapes)
    return len(parts)


def photometric(x):
    x = ops.cast(x, "float32")
    gain = keras.random.uniform((ops.shape(x)[0], 1, 1, 1), 0.5, 1.5)
    x = ops.clip((x - ops.mean(x, (1, 2), keepdims=True)) * gain + 128, 0, 255)
    return ops.where(x > 200, 255 - x, x) / 255


@pytest.mark.parametrize("source", [STATIC, UNKNOWN], ids=["static", "short_last"])
def test_chain_with_draws_is_one_part(source):
    assert assert_same_as_plain(lambda: photometric, source) == 1


@pytest.mark.core
@pytest.mark.parametrize("source", [STATIC, UNKNOWN], ids=["static", "short_last"])
def test_random_crop_splits_a_model_in_two(source):
    def make():
        crop = layers.RandomCrop(80, 320)
        return keras.Sequential(
            [layers.RandomFlip(), crop, layers.RandomContrast(0.2), layers.Rescaling(2)]
        )

    assert assert_same_as_plain(make, source) == 2


def test_decoding_strings_lookups_and_ragged_outputs():
    lookup = layers.StringLookup(vocabulary=["cat"])

    def fn(sample):
        image = ops.cast(tf.io.decode_png(sample["png"], channels=3), "float32")
        image = ops.image.resize(image, (160, 160), interpolation="bicubic")
        words = tf.strings.split([sample["text"]])
        return photometric(image[None]), lookup(words), sample["text"], 3

    samples = {"png": [tf.io.encode_png(IMAGES[0, :n]) for n in (9, 50)]}
    source = Dataset.from_tensor_slices({**samples, "text": ["a cat", "dog"]})
    assert assert_same_as_plain(lambda: fn, source) == 1


def test_varying_shapes_share_one_static_part():
    source = Dataset.range(90, 96).map(lambda n: tf.constant(IMAGES)[:, :n])
    assert assert_same_as_plain(lambda: photometric, source) == 1


def test_steps_of_an_unrolled_loop_share_a_kernel():
    def histogram(x):
        return tf.stack([tf.reduce_sum(tf.cast(x == n, "int32")) for n in range(8)])

    assert assert_same_as_plain(lambda: histogram, STATIC.take(1)) == 1


def test_small_rows_are_not_compiled():
    rows = Dataset.from_tensor_slices(np.ones((3, 32), "float32"))
    assert assert_same_as_plain(lambda: lambda x: ops.log(x + 1) * 2 - 1, rows) == 0


@pytest.mark.parametrize("source", [STATIC, UNKNOWN], ids=["static", "short_last"])
def test_control_flow_and_side_effects(source):
    calls = []

    def fn(x):
        x = photometric(x)
        if ops.mean(x) > 0.4:
            x = -x
        tf.numpy_function(lambda: calls.append(1), [], [])
        return ops.fori_loop(0, 2, lambda _, y: y + 1, x)

    assert assert_same_as_plain(lambda: fn, source) >= 1
    assert len(calls) == 2 * len(source)


def test_control_flow_inside_the_full_batch_copy():
    def fn(x):
        x = photometric(x)
        return ops.cond(ops.mean(x) > 0.4, lambda: ops.map(ops.tanh, x), lambda: x)

    assert assert_same_as_plain(lambda: fn, UNKNOWN) == 1


def test_overflowing_cast_matches():
    def fn(x):
        return ops.cast(ops.cast(x, "float32") * 2 + 3 - 1, "uint8")

    assert assert_same_as_plain(lambda: fn, STATIC) == 1


@pytest.mark.parametrize(
    "select",
    [
        lambda x: ops.maximum(x, 4.0) + ops.relu(x),
        lambda x: ops.minimum(4.0, x),
        lambda x: ops.maximum(x[..., :1], x),
        lambda x: ops.max(x * 2, axis=-1),
    ],
)
def test_nan_is_not_hidden(select):
    def fn(x):
        return select(ops.log(ops.cast(x, "float32") - 99.5))

    assert assert_same_as_plain(lambda: fn, STATIC) >= 1


def test_weighted_layers_keep_the_fusion_of_tensorflow():
    def make():
        convolution = layers.Conv2D(8, 3, activation="relu")
        return keras.Sequential([layers.Rescaling(0.1, 1), convolution])

    assert assert_same_as_plain(make, UNKNOWN) == 1
    assert traced(make, UNKNOWN).summary.compiled == [["Cast", "Mul", "AddV2"]]


def test_index_out_of_range_is_still_an_error():
    def fn(x):
        return tf.gather(photometric(x), ops.cast(x[0, 0, 0] * 0 + 9, "int32")) * 2 + 1

    dataset = STATIC.map(jit_compile(fn))
    assert compiled_parts(dataset)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
        list(dataset)


@pytest.mark.parametrize("source", [STATIC, UNKNOWN], ids=["static", "short_last"])
def test_weights_are_followed(source):
    scale = keras.Variable(1.0)
    dataset = source.map(
        jit_compile(lambda x: (ops.cast(x, "float32") + 1) * scale - 1)
    )
    assert compiled_parts(dataset)
    scale.assign(0.0)
    assert np.all(collect(dataset.unbatch()) == -1)


def test_native_call_and_decorated_method():
    class Double(layers.Layer):
        @jit_compile
        def call(self, x, training=False):
            return x * 2 if training else x

    assert to_numpy(jit_compile(Double())(ops.ones(()), training=True)) == 2
    assert mapped(lambda x: Double()(x, training=True), 1.0) == 2
    with pytest.raises(TypeError, match="function, a layer or a model"):
        jit_compile(3)


def test_autograph_has_nothing_to_warn_of(caplog):
    assert mapped(jit_compile(lambda x: x + 1), 1) == 2
    assert mapped(jit_compile(functools.partial(ops.add, 1)), 1) == 2
    assert "AutoGraph could not" not in caplog.text


def test_log_says_what_was_compiled_and_why_not(caplog):
    with caplog.at_level(logging.INFO, "keras_tfdata_patch"):
        STATIC.map(jit_compile(photometric))
    assert "jit_compile(photometric): 1 part(s) compiled" in caplog.text
    assert "compiled: (Sub" in caplog.text
    assert "declined: compiling Mean, because XLA lacks it" in caplog.text
