"""Keypoints follow the pixels. The oracle is a bright spot that is drawn at each."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, mapped
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

POINTS = np.float32(
    [[[20.5, 14.5, 2], [25.5, 19.5, 1]], [[27.5, 15.5, 0], [22.5, 17.5, 2]]]
)
BOXED = {"bounding_box_format": "rel_xyxy"}
DARK = {"fill_mode": "constant", "seed": 0, **BOXED}
MOVERS = {
    "flip": lambda: layers.RandomFlip(seed=0, **BOXED),
    "rotation": lambda: layers.RandomRotation(0.4, **DARK),
    "zoom": lambda: layers.RandomZoom((-0.3, 0), (-0.2, 0), **DARK),
    "shear": lambda: layers.RandomShear(0.2, 0.2, **DARK),
    "translation": lambda: layers.RandomTranslation(0.1, 0.1, **DARK),
    "perspective": lambda: layers.RandomPerspective(scale=0.2, seed=0, **BOXED),
    "random crop": lambda: layers.RandomCrop(28, 40, seed=0, **BOXED),
    "center crop": lambda: layers.CenterCrop(40, 40, **BOXED),
    "resizing": lambda: layers.Resizing(64, 60, **BOXED),
    "padding": lambda: layers.Resizing(64, 64, pad_to_aspect_ratio=True, **BOXED),
    "brightness": lambda: layers.RandomBrightness((0, 0), **BOXED),
}


def spots(points, height=32, width=48):
    """An image with a channel for each point."""
    y, x = np.mgrid[:height, :width, :1][:2] + 0.5
    distances = (x - points[:, 0]) ** 2 + (y - points[:, 1]) ** 2
    return np.float32(200 * np.exp(-distances / 4))


def centres(images):
    y, x = np.mgrid[: images.shape[-3], : images.shape[-2], :1][:2] + 0.5
    total = images.sum((-3, -2))
    return np.stack([(images * z).sum((-3, -2)) / total for z in (x, y)], -1)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("rows", [0, slice(None)], ids=["single", "batch"])
@pytest.mark.parametrize("make", MOVERS.values(), ids=MOVERS)
def test_keypoints_stay_on_their_spots(make, rows, training):
    layer, images = make(), np.stack([spots(x) for x in POINTS])
    boxes = {
        "boxes": np.float32([[[0.4, 0.4, 0.6, 0.6]]] * 2),
        "labels": np.ones((2, 1)),
    }
    sample = {"images": images, "keypoints": POINTS}
    sample["bounding_boxes"] = boxes | {"keypoints": POINTS[:, None]}
    sample = tf.nest.map_structure(lambda x: x[rows], sample)
    moved = (
        Dataset.from_tensors(sample)
        .repeat(4)
        .map(lambda x: layer(x, training=training))
    )
    for out in moved.as_numpy_iterator():
        assert_allclose(out["keypoints"][..., :2], centres(out["images"]), atol=0.1)
        assert_array_equal(out["keypoints"][..., 2], POINTS[rows][..., 2])
        assert_array_equal(
            out["bounding_boxes"]["keypoints"][..., 0, :, :], out["keypoints"]
        )


def test_ragged_keypoints_of_ragged_images_under_a_mixed_policy():
    sample = {
        "images": tf.ragged.stack([tf.zeros((2, 3000, 1)), tf.zeros((4, 6, 1))]),
        "keypoints": tf.ragged.constant([[[2501, 1]], []], ragged_rank=1),
    }
    sample["images"] = tf.RaggedTensor.from_nested_row_splits(
        tf.zeros((6024, 1)), sample["images"].nested_row_splits[:2]
    )
    resize = layers.Resizing(4, 3000, dtype="mixed_float16")
    moved = Dataset.from_tensors(sample).map(resize).get_single_element()
    assert moved["keypoints"].to_list() == [[[2501, 2]], []]


@pytest.mark.parametrize(
    "name", ["AugMix", "CutMix", "MixUp", "RandomElasticTransform"]
)
def test_layer_that_cannot_move_them_says_so(name):
    sample = {"images": np.zeros((2, 8, 8, 3), "float32"), "keypoints": POINTS}
    with pytest.raises(NotImplementedError, match="cannot move 'keypoints'"):
        mapped(getattr(keras.layers, name)(), sample)
