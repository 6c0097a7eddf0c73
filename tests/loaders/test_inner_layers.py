"""Keras's image layers inside a `DataLayer` give a pipeline's pixels eagerly too."""

import keras
import numpy as np
import pytest
from helpers import count_distinct, mapped, to_numpy
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

from keras_tfdata_patch import DataLayer

pytestmark = pytest.mark.core
IMAGES = np.random.default_rng(0).integers(10, 256, (2, 6, 6, 3), "uint8")
SAMPLE = {"images": IMAGES, "segmentation_masks": IMAGES[..., 0] % 3}


class Holder(DataLayer):
    def __init__(self, inner, training=True):
        super().__init__()
        self.inner, self.training_of_inner = inner, training

    def call(self, sample):
        return self.inner(sample, training=self.training_of_inner)


PIXEL_LAYERS = {
    "brightness": lambda: layers.RandomBrightness((0.2, 0.2)),
    "invert": lambda: layers.RandomInvert((1, 1), value_range=(10, 255)),
    "saturation": lambda: layers.RandomSaturation((0.9, 0.9)),
    "posterization": lambda: layers.RandomPosterization(3),
    "solarization": lambda: layers.Solarization((0.1, 0.1), (0.5, 0.5)),
    "equalization": lambda: layers.Equalization(),
    "small crop": lambda: layers.RandomCrop(8, 4),
    "centre": lambda: layers.CenterCrop(3, 4),
    "resizing": lambda: layers.Resizing(5, 7),
    "rotation": lambda: layers.RandomRotation((0.25, 0.25)),
}


@pytest.mark.parametrize("make", PIXEL_LAYERS.values(), ids=PIXEL_LAYERS)
def test_pixels_are_the_pipelines_eagerly_and_in_a_model(make):
    got, expected = (
        to_numpy(Holder(make())(dict(SAMPLE))),
        mapped(Holder(make()), SAMPLE),
    )
    assert_allclose(got["images"], expected["images"], atol=1e-2, strict=True)
    assert got["segmentation_masks"].shape == expected["segmentation_masks"].shape
    model = keras.Sequential([keras.Input((6, 6, 3)), Holder(make())])
    assert_allclose(model.predict(IMAGES, verbose=0), got["images"], atol=1e-2)


def test_crop_takes_the_largest_window_at_inference():
    crop = Holder(layers.RandomCrop(2, 3), training=False)
    got, expected = to_numpy(crop(dict(SAMPLE))), mapped(crop, SAMPLE)
    assert_allclose(got["images"], expected["images"], atol=1e-2, strict=True)
    assert_array_equal(got["segmentation_masks"], expected["segmentation_masks"])


@pytest.mark.parametrize(
    ("layer", "outcomes"),
    [
        (lambda: layers.RandomCrop(6, 4, seed=1), 3),
        (lambda: layers.RandomFlip(seed=1), 4),
    ],
    ids=["crop", "flip"],
)
def test_every_outcome_is_drawn_and_masks_follow(layer, outcomes):
    holder, sample = Holder(layer()), SAMPLE | {"segmentation_masks": IMAGES[..., 0]}
    results = [to_numpy(holder(dict(sample))) for _ in range(30)]
    assert count_distinct(np.stack([x["images"][0] for x in results])) == outcomes
    for x in results:
        assert_array_equal(x["images"][..., 0], x["segmentation_masks"])


def test_boxes_stay_on_their_pixels_under_a_flip():
    images = np.zeros((20, 6, 6, 1), "uint8")
    images[:, 0, 0] = 1
    boxes = {"boxes": np.float32([[[0, 0, 1, 1]]] * 20), "labels": np.ones((20, 1))}
    flip = Holder(layers.RandomFlip(seed=1, bounding_box_format="yxyx"))
    got = to_numpy(flip({"images": images, "bounding_boxes": boxes}))
    places = np.argwhere(got["images"])[:, 1:3]
    assert places.any()
    assert_allclose(got["bounding_boxes"]["boxes"][:, 0, :2], places, atol=1e-4)


def test_keypoints_are_never_left_behind():
    sample = {"images": IMAGES, "keypoints": np.ones((2, 1, 2), "float32")}
    assert (
        to_numpy(Holder(layers.RandomInvert())(dict(sample))["keypoints"]) == 1
    ).all()
    with pytest.raises(NotImplementedError, match="only in a pipeline"):
        Holder(layers.RandomFlip())(sample)


def test_model_that_holds_one_moves_keypoints_in_a_pipeline():
    shapes = {"images": (6, 6, 3), "keypoints": (1, 2)}
    inputs = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    model = keras.Model(inputs, Holder(layers.Resizing(12, 12))(inputs))
    sample = {"images": IMAGES, "keypoints": np.ones((2, 1, 2), "float32")}
    assert (mapped(model, sample)["keypoints"] == 2).all()
