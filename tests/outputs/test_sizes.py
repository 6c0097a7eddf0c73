"""Ops in a Functional model take sizes that are known only at run time."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, collect, mapped, to_numpy
from keras import ops
from numpy.testing import assert_allclose

from keras_tfdata_patch._outputs.op_settings import WithSettings

pytestmark = pytest.mark.core
IMAGES = np.random.default_rng(0).random((2, 4, 6, 3), "float32")


@keras.saving.register_keras_serializable("test_sizes")
class Flatten(keras.Layer):
    def call(self, x):
        _, h, w, _ = ops.shape(x)
        return ops.reshape(x, (-1, h * w, 3)), h, w


def model_of(fn):
    inputs = keras.Input((None, None, 3))
    return keras.Model(inputs, fn(*Flatten()(inputs)))


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x, h, w: ops.reshape(x, (-1, w, h, 3)), (None, None, None, 3)),
        (lambda x, h, w: ops.reshape(x, [-1, h * w * 3]), (None, None)),
        (lambda x, h, w: ops.broadcast_to(x[0, 0], (h, w, 3)), (None, None, 3)),
        (lambda x, h, w: ops.pad(x, ((0, 0), (0, h), (0, 0))), (None, None, 3)),
    ],
)
def test_op_takes_unknown_sizes(fn, shape):
    model, expected = model_of(fn), to_numpy(fn(*Flatten()(IMAGES)))
    assert model.output.shape == shape
    assert_allclose(to_numpy(model(IMAGES)), expected, strict=True)
    assert_allclose(mapped(model, IMAGES), expected, strict=True)


@keras.saving.register_keras_serializable("test_sizes")
class Measure(keras.Layer):
    def call(self, x):
        return x, *ops.shape(x)[1:3]


def sliced_by(fn):
    inputs = keras.Input((None, None, 3))
    return keras.Model(inputs, fn(*Measure()(inputs)))


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x, h, w: x[:, : h // 2, w // 3 :], (None, None, None, 3)),
        (lambda x, h, w: x[:, h - 1, -h:, :2], (None, None, 2)),
        (lambda x, h, w: x[..., None, : h // 2], (None, None, None, 1, None)),
        (lambda x, h, w: x[:, :, :: h // 2, 0], (None, None, None)),
        (lambda x, h, w: x[: w - 5], (None, None, None, 3)),
        (lambda x, h, w: x[:, :, : ops.minimum(h, w)], (None, None, None, 3)),
        (lambda x, h, w: x[:, : ops.cast(h * 0.8, "int32")], (None, None, None, 3)),
    ],
)
def test_unknown_sizes_index_a_tensor(fn, shape):
    model, expected = sliced_by(fn), fn(IMAGES, 4, 6)
    assert model.output.shape == shape
    assert_allclose(to_numpy(model(IMAGES)), expected, strict=True)
    assert_allclose(model.predict_on_batch(IMAGES), expected, strict=True)
    spec = tf.TensorSpec((None, None, None, 3))
    batches = Dataset.from_generator(lambda: [IMAGES], output_signature=spec)
    assert_allclose(collect(batches.map(model))[0], expected, strict=True)


def test_model_that_slices_by_a_size_is_saved_and_cloned(tmp_path):
    model = sliced_by(lambda x, h, w: x[..., None, h - 1, 1 : w // 2, :])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for copy in (loaded, keras.models.clone_model(model)):
        assert_allclose(to_numpy(copy(IMAGES)), IMAGES[:, None, 3, 1:3], strict=True)


def test_slice_by_a_fraction_is_refused_when_the_model_is_built():
    with pytest.raises(ValueError, match="only scalar integers"):
        sliced_by(lambda x, h, w: x[:, : h / 2])


def test_file_that_names_the_former_module_opens():
    model = model_of(lambda x, h, w: ops.reshape(x, (-1, w, h, 3)))
    config = model.to_json()
    former = config.replace(WithSettings.__module__, "keras_tfdata_patch._values.sizes")
    assert former != config
    loaded = keras.models.model_from_json(former)
    assert_allclose(to_numpy(loaded(IMAGES)), IMAGES.reshape(2, 6, 4, 3))


def test_such_a_model_trains_saves_and_clones(tmp_path):
    def restore(x, h, w):
        return keras.layers.Conv2D(3, 1)(ops.reshape(x, (-1, h, w, 3)))

    model = model_of(restore)
    model.compile("sgd", "mse", jit_compile=NATIVE != "torch")
    losses = model.fit(IMAGES, IMAGES, epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]

    model.save(tmp_path / "model.keras")
    loaded, other = keras.saving.load_model(tmp_path / "model.keras"), IMAGES[:, :3]
    assert_allclose(to_numpy(loaded(other)), to_numpy(model(other)))
    assert tuple(keras.models.clone_model(model)(other).shape) == other.shape


def test_shape_is_not_guessed_from_the_values_of_a_tensor():
    size = keras.Input(batch_shape=(), dtype="int32")
    with pytest.raises(ValueError, match="depends on the values in a tensor"):
        ops.broadcast_to(keras.Input(batch_shape=(3,)), (size, 3))


@pytest.mark.once
@pytest.mark.parametrize("path", ["os:system", "numpy:np", "function:Function"])
def test_saved_model_can_name_only_an_op(path):
    with pytest.raises(ValueError, match="has no op"):
        WithSettings(path)
