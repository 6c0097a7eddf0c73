"""A result depends neither on a coincidence, nor on how its layer was made."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, collect, foreign_only, mapped
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

from keras_tfdata_patch import compute_output_spec

pytestmark = pytest.mark.core
RAMP = np.arange(256, dtype="float32").reshape(16, 16, 1)


def results(fn, element, count=30):
    return collect(Dataset.from_tensors(element).repeat(count).map(fn))


@pytest.mark.parametrize("count", [2, 3])
def test_entry_has_a_row_for_each_box_only_by_its_name(count):
    layer = layers.MaxNumBoundingBoxes(4, bounding_box_format="xyxy")
    boxes = {
        "boxes": np.float32([[0, 0, 2, 2]] * count),
        "labels": np.ones(count, "int32"),
    }
    boxes |= {"box_weight": np.ones(count), "image_id": np.int64(7)}
    out = mapped(layer, {"images": RAMP, "bounding_boxes": boxes})["bounding_boxes"]
    assert (out["box_weight"].shape, out["image_id"]) == ((4,), 7)
    boxes["image_size"] = np.int32([16, 16])
    with pytest.raises(ValueError, match="whether 'image_size' has a row for each box"):
        mapped(layer, {"images": RAMP, "bounding_boxes": boxes})


def test_dtype_depends_on_no_name_scope():
    def halved(x):
        with tf.name_scope("half"):
            half = x / 2
        return ops.add(half, np.float32(1)), ops.add(x / 2, np.float32(1))

    scoped, plain = mapped(halved, np.int32([3]))
    assert_array_equal(scoped, plain, strict=True)


class Contrast(layers.RandomContrast):
    def __init__(self, amount=0.5, **kwargs):
        super().__init__(amount, **kwargs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: copy.deepcopy(layers.RandomContrast(0.5, seed=1)),
        lambda: layers.RandomContrast.from_config(
            layers.RandomContrast(0.5, seed=1).get_config()
        ),
        lambda: Contrast(seed=1),
    ],
)
def test_single_factor_means_the_same_however_the_layer_was_made(make):
    expected = results(layers.RandomContrast(0.5, seed=1), RAMP)
    assert expected.std((1, 2, 3)).min() < 0.7 * RAMP.std()
    assert_array_equal(results(make(), RAMP), expected)


def test_pair_of_factors_stays_a_pair():
    layer = copy.deepcopy(layers.RandomContrast((0, 0.5), seed=1))
    assert results(layer, RAMP).std((1, 2, 3)).min() >= RAMP.std()


def test_subclass_decides_about_flips_and_crops():
    class Never(layers.RandomFlip):
        def get_random_transformation(self, data, training=True, seed=None):
            drawn = super().get_random_transformation(data, training, seed)
            return drawn | {"flips": ops.logical_and(drawn["flips"], False)}

    class Corner(layers.RandomCrop):
        def get_random_transformation(self, data, training=True, seed=None):
            return 1, ops.convert_to_tensor(2)

    assert (results(Never("horizontal_and_vertical"), RAMP) == RAMP).all()
    boxes = {"boxes": np.float32([[2, 1, 4, 4]]), "labels": np.int32([1])}
    crop = Corner(4, 4, bounding_box_format="xyxy")
    out = mapped(crop, {"images": RAMP, "bounding_boxes": boxes})
    assert_array_equal(out["images"], RAMP[1:5, 2:6])
    assert_allclose(out["bounding_boxes"]["boxes"], [[0, 0, 2, 3]], atol=1e-5)


# On TensorFlow, `x.shape` has `None` for an unknown size, as it has in plain Keras.
@pytest.mark.parametrize(
    "through_shape", [ops.shape, pytest.param(lambda x: x.shape, marks=foreign_only)]
)
def test_number_that_comes_of_an_unknown_size_is_unknown(through_shape):
    def sizes(x):
        height = through_shape(x)[1]
        return x, (7 - height % 7) % 7, height // 10_000

    _, *numbers = compute_output_spec(sizes, keras.Input((None, 3)))
    assert all(isinstance(x, keras.KerasTensor) for x in numbers)
    assert compute_output_spec(sizes, keras.Input((8, 3)))[1:] == (6, 0)


def test_predict_gives_a_tensor_where_it_once_gave_none():
    class Maybe(keras.Model):
        def call(self, x):
            return x, ops.argmax(x, axis=-1) if x.shape[-1] == 2 else None

    model = Maybe()
    for width in (1, 2, 1, 2):
        model.compile()
        got = model.predict(np.eye(2, width, dtype="float32"), verbose=0)[1]
        assert got is None if width == 1 else got.tolist() == [0, 1]
