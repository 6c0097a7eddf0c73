"""The fixes in `_fixes.layers` give the right values."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from decoding import decoded, eagerly, photo
from fix_helpers import of_unknown_length
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_time_distributed_runs_every_step(steps):
    videos = np.random.default_rng(0).normal(size=(2, steps, 3)).astype("float32")
    layer = keras.layers.TimeDistributed(keras.layers.Dense(4))
    actual = of_unknown_length(videos).map(layer).get_single_element()
    assert_allclose(actual, videos @ layer.layer.kernel.numpy(), atol=1e-6, strict=True)


def test_time_distributed_hands_on_the_mask_and_draws_for_each_step():
    class Noise(keras.Layer):
        def call(self, x, mask=None):
            return keras.random.uniform((2, 1)) * ops.cast(mask, "float32")[:, None]

    layer, mask = keras.layers.TimeDistributed(Noise()), np.eye(2, 5) == 0
    batch = of_unknown_length(np.ones((2, 5, 1), "float32"))
    actual = batch.map(lambda x: layer(x, mask=tf.constant(mask))).get_single_element()
    assert_array_equal(actual[..., 0] > 0, mask)
    assert len(np.unique(actual)) == mask.sum() + 1


@pytest.mark.parametrize(
    ("name", "options"),
    [("GroupNormalization", {"groups": 2}), ("LayerNormalization", {"axis": (0, 2)})],
)
def test_a_built_normalization_takes_unknown_sizes(name, options):
    layer, image = getattr(keras.layers, name)(**options), photo(5, 6, 4)
    expected = eagerly(layer, np.float32(image))
    outputs = decoded(image, channels=0).map(lambda x: layer(ops.cast(x, "float32")))
    assert_allclose(outputs.get_single_element(), expected, atol=1e-4)
