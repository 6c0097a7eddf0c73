"""Ops in a Functional model take sizes that are known only at run time."""

import keras
import numpy as np
import pytest
from helpers import NATIVE, mapped, to_numpy
from keras import ops
from numpy.testing import assert_allclose

from keras_tfdata_patch._values.sizes import WithSettings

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
