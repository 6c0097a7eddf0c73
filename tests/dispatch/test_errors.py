"""Code that a graph cannot run gets an error that says what to write."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, foreign_only
from keras import layers, ops

from keras_tfdata_patch import native_scope

pytestmark = pytest.mark.core
ROWS = Dataset.from_tensors(np.ones((1, 2), "float32"))


def assign_item(x):
    x[0] = 1


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (lambda x: x.astype("int32"), r"no `\.astype`.*keras\.ops\.cast"),
        (lambda x: x.sum(), r"no `\.sum`.*`keras\.ops` function"),
        (lambda x: np.tanh(x), r"`keras\.ops` function instead"),
        (assign_item, r"keras\.ops\.slice_update"),
    ],
)
@pytest.mark.parametrize("in_layer", [False, True])
def test_array_idioms(fn, advice, in_layer):
    with pytest.raises(Exception, match=advice):
        ROWS.map(layers.Lambda(fn) if in_layer else fn)


@foreign_only
@pytest.mark.parametrize("in_layer", [False, True])
def test_raw_backend_call(in_layer):
    library = pytest.importorskip({"jax": "jax.numpy", "torch": "torch"}[NATIVE])

    def fn(x):
        return library.tanh(x)

    with pytest.raises(Exception, match=r"`keras\.ops` function instead"):
        ROWS.map(layers.Lambda(fn) if in_layer else fn)


def test_python_if_inside_a_call_that_is_not_converted():
    class Gate(layers.Layer):
        @tf.autograph.experimental.do_not_convert
        def call(self, x):
            return x if keras.ops.sum(x) > 0 else -x

    with pytest.raises(Exception, match=r"keras\.ops\.cond"):
        ROWS.map(Gate())


@foreign_only
def test_wrapped_native_module():
    if NATIVE == "jax":
        layer = layers.JaxLayer(lambda params, inputs: inputs, params={})
    else:
        import torch

        layer = layers.TorchModuleWrapper(torch.nn.Identity())
    with pytest.raises(TypeError, match=r"keras\.ops.*move it into the model"):
        ROWS.map(layer)


def test_unrelated_error_gets_no_advice():
    def fail(x):
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine") as error:
        ROWS.map(layers.Lambda(fail))
    assert "keras_tfdata_patch:" not in str(error.value)


def test_variable_made_from_an_element():
    with pytest.raises(ValueError, match=r"Dataset\.scan"):
        ROWS.map(lambda x: keras.Variable(x) * 2)


def test_seed_of_the_wrong_shape():
    with pytest.raises(ValueError, match="two integers"):
        Dataset.range(2).map(lambda i: keras.random.normal((), seed=i))


PNG = Dataset.from_tensors(tf.io.encode_png(np.ones((6, 8, 3), "uint8")))
IMAGES = PNG.map(lambda png: tf.cast(tf.io.decode_png(png, 3), "float32"))


def advice_on(dataset, fn):
    with pytest.raises(Exception, match="keras_tfdata_patch: ") as error:
        dataset.map(fn)
    _, advice = str(error.value).split("keras_tfdata_patch: ")
    return advice


def as_layer(fn):
    class Custom(layers.Layer):
        @tf.autograph.experimental.do_not_convert
        def call(self, x):
            return fn(x)

    return Custom()


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: ops.image.resize(x, (4, 4)),
        lambda: lambda x: ops.image.crop_images(x, 1, 1, 1, 1),
        lambda: lambda x: ops.image.rgb_to_grayscale(x),
        lambda: lambda x: ops.image.extract_patches(x, 2),
        lambda: lambda x: ops.shape(x)[0],
        lambda: lambda x: layers.RandomFlip()({"images": x}),
        lambda: layers.Resizing(4, 4),
        lambda: layers.RandomCrop(4, 4),
        lambda: layers.CenterCrop(4, 4),
        lambda: layers.Dense(2),
        lambda: layers.Normalization(),
        lambda: keras.Sequential([layers.Rescaling(2), layers.RandomZoom(0.1)]),
        lambda: as_layer(lambda x: x[: len(x.shape)]),
    ],
)
def test_unknown_rank_names_its_sources(make):
    advice = advice_on(PNG.map(tf.io.decode_image), make())
    assert "expand_animations=False" in advice
    assert "tf.ensure_shape" in advice


def test_an_unrelated_error_is_not_blamed_on_the_rank():
    with pytest.raises(ValueError, match="float31") as error:
        PNG.map(lambda x: ops.cast(tf.io.decode_image(x), "float31"))
    assert "keras_tfdata_patch:" not in str(error.value)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: int(ops.shape(x)[0]),
        lambda x: float(ops.shape(x)[0]),
        lambda x: math.ceil(ops.shape(x)[0]),
        lambda x: [x[i] for i in range(ops.shape(x)[0])],
        lambda x: len(x),
    ],
)
def test_a_size_as_a_python_number(fn):
    assert 'ops.cast(x, "int32")` for `int(x)' in advice_on(IMAGES, as_layer(fn))


@pytest.mark.parametrize(
    "fn", [lambda x: x[: x.shape[0] // 2], lambda x: x[: int(x.shape[0])]]
)
@pytest.mark.parametrize("in_layer", [False, True])
def test_a_static_size_that_is_none(fn, in_layer):
    advice = advice_on(IMAGES, as_layer(fn) if in_layer else fn)
    assert "Write `keras.ops.shape(x)`" in advice


def test_none_is_not_blamed_on_sizes_that_are_known():
    with pytest.raises(TypeError, match="NoneType") as error:
        ROWS.map(as_layer(lambda x: x * int(None)))
    assert "keras_tfdata_patch:" not in str(error.value)


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("in_layer", [False, True])
def test_an_if_in_keras_is_not_blamed_on_the_user(in_layer, filtered):
    def fn(x):
        return layers.RandomFlip()(x, training=ops.sum(x) > 0)

    was_filtered = keras.config.is_traceback_filtering_enabled()
    try:
        if not filtered:
            keras.config.disable_traceback_filtering()
        advice = advice_on(IMAGES, as_layer(fn) if in_layer else fn)
    finally:
        if was_filtered:
            keras.config.enable_traceback_filtering()
    assert "Keras's own code (`RandomFlip." in advice
    assert "ops.cond" not in advice


def test_an_if_of_the_user_is_not_blamed_on_keras():
    gate = as_layer(lambda x: x if ops.shape(x)[0] > 4 else -x)
    assert "keras.ops.cond" in advice_on(IMAGES, layers.Pipeline([gate]))


def test_asking_for_an_array_is_not_blamed_on_keras():
    assert "has no value yet" in advice_on(ROWS, lambda x: ops.convert_to_numpy(x))


@foreign_only
def test_a_graph_tensor_in_the_native_scope():
    def fn(x):
        with native_scope():
            return ops.tanh(x)

    assert "out of `native_scope()`" in advice_on(ROWS, fn)


@pytest.mark.parametrize("make", [layers.Normalization, lambda: layers.Dense(2)])
def test_a_layer_that_is_built_for_unknown_channels(make):
    images = PNG.map(lambda png: tf.cast(tf.io.decode_png(png), "float32"))
    assert "may need a size that is unknown here" in advice_on(images, make())
