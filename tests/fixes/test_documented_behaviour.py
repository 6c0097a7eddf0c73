"""Image layers do what Keras's documentation says, also where its code does not."""

import colorsys

import numpy as np
import pytest
import tensorflow as tf
from decoding import decoded, eagerly, laid_out, photo, row
from helpers import Dataset, collect, mapped
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

from keras_tfdata_patch import assert_matches_eager

pytestmark = pytest.mark.core
PHOTO = np.float32(photo(6, 9))
each_size = pytest.mark.parametrize("is_static", [True, False])


def outcomes(fn, image, is_static=True, count=1):
    images = Dataset.from_tensors(image) if is_static else decoded(np.uint8(image))
    return collect(images.repeat(count).map(fn))


@each_size
def test_random_crop_takes_the_largest_window_at_inference(is_static):
    crop = layers.RandomCrop(2, 4)
    crops = outcomes(lambda x: crop(x, training=False), PHOTO, is_static, 3)
    assert_allclose(crops, [tf.image.resize(PHOTO[1:5], (2, 4))] * 3, atol=1e-4)


@each_size
@pytest.mark.parametrize(("height", "width"), [(6, 4), (3, 9), (5, 7), (6, 9)])
def test_random_crop_takes_every_place_that_has_room(height, width, is_static):
    crops = outcomes(layers.RandomCrop(height, width, seed=0), PHOTO, is_static, 100)
    places = np.lib.stride_tricks.sliding_window_view(PHOTO, (height, width, 3))
    expected = {x.tobytes() for x in places.reshape(-1, height, width, 3)}
    assert {x.tobytes() for x in crops} == expected


@each_size
def test_random_crop_enlarges_the_largest_window_of_a_small_image(is_static):
    crops = outcomes(layers.RandomCrop(8, 8), PHOTO, is_static, 3)
    assert_allclose(crops, [tf.image.resize(PHOTO[:, 1:7], (8, 8))] * 3, atol=1e-4)


def test_a_flip_of_both_axes_has_four_equally_likely_outcomes():
    squares = np.tile(np.float32([[1, 2], [3, 4]])[..., None], (1000, 1, 1, 1))
    flipped = mapped(layers.RandomFlip(seed=0), squares)
    assert_allclose(np.unique(flipped, axis=0, return_counts=True)[1], [250] * 4, 0.2)


def equalized(image):
    """By the textbook: each level goes to the share of pixels at or below it."""
    ranks = (image[:, :, None, None] >= image).sum(axis=(2, 3))
    ranks = ranks - ranks.min(axis=(0, 1))
    spread = np.round(ranks * 255 / np.maximum(ranks.max(axis=(0, 1)), 1))
    return np.where(ranks.any(axis=(0, 1)), spread, image)


@pytest.mark.parametrize(
    ("data_format", "low", "high", "training"),
    [("channels_last", 0, 255, True), ("channels_first", 0, 1, False)],
)
def test_each_image_is_equalized_alone(data_format, low, high, training):
    images = np.stack([PHOTO // 3, PHOTO // 2 + 120, PHOTO * np.float32([1, 0, 1]) + 2])
    layer = layers.Equalization((low, high), data_format=data_format)
    given = laid_out(images / 255 * high, data_format)
    actual = mapped(lambda x: layer(x, training=training), given)
    expected = np.stack(list(map(equalized, images))) / 255 * high
    assert_allclose(actual, laid_out(expected, data_format), atol=1e-5)


def test_each_image_of_a_ragged_batch_is_equalized_alone():
    images = [photo(6, 9) // 3, photo(4, 5)]
    batch = decoded(*images).ragged_batch(2).map(layers.Equalization())
    for i, image in enumerate(images):
        assert_array_equal(row(batch.get_single_element(), i)[0], equalized(image))


@pytest.mark.parametrize("mix", [layers.MixUp, layers.CutMix])
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 2, 3)])
def test_float_labels_are_mixed_row_by_row(mix, shape):
    levels = np.arange(4.0)
    sample = {
        "images": np.ones((4, 64, 64, 1), "float32")
        * np.float32(levels)[:, None, None, None],
        "labels": (np.ones(shape).T * levels).T,
    }
    output = mapped(mix(1.0, seed=1), sample)
    shares = output["images"].mean(axis=(1, 2, 3))
    assert np.abs(shares - levels).max() > 0.2
    # A patch's edges are rounded to whole pixels.
    assert_allclose(
        output["labels"], (np.ones(shape).T * shares).T, atol=0.1, strict=True
    )


def test_mix_up_mixes_masks_as_it_does_images():
    masks = np.eye(3, dtype="uint8")[np.random.default_rng(0).integers(0, 3, (4, 2, 2))]
    sample = {"images": masks, "segmentation_masks": masks}
    output = mapped(layers.MixUp(5.0, seed=1), sample)
    assert_allclose(output["segmentation_masks"], output["images"], atol=1e-6)
    assert (output["images"] != masks).any()


@pytest.mark.parametrize(
    ("mix", "key", "ids", "error"),
    [
        (layers.MixUp, "labels", [0, 1], ValueError),
        (layers.CutMix, "labels", [[3], [1]], ValueError),
        (layers.CutMix, "labels", ["cat", "dog"], ValueError),
        (layers.MixUp, "labels", [[3, 0], [1, 2]], tf.errors.InvalidArgumentError),
        (layers.MixUp, "segmentation_masks", np.ones((2, 2, 2), "uint8"), ValueError),
    ],
)
def test_class_ids_are_not_averaged(mix, key, ids, error):
    sample = {"images": np.ones((2, 2, 2, 3), "float32"), key: ids}
    with pytest.raises(error, match=f"{key} of two images.*one_hot"):
        mapped(mix(), sample)


@pytest.mark.parametrize(
    ("name", "options"),
    [("AutoContrast", {}), ("RandomColorJitter", {"contrast_factor": 0.9, "seed": 1})],
)
def test_channels_first_gives_the_same_pixels(name, options):
    last, first = (
        mapped(getattr(layers, name)(data_format=x, **options), laid_out(PHOTO, x))
        for x in ("channels_last", "channels_first")
    )
    assert_allclose(first, laid_out(last, "channels_first"), atol=1e-3)


@pytest.mark.parametrize(("low", "high"), [(0, 255), (-1, 1)])
def test_colours_stay_in_the_value_range(low, high):
    def in_range(fractions):
        return np.float32(low + np.array([[fractions]]) * (high - low))

    colour = (0.8, 0.4, 0.2)
    hue, _, value = colorsys.rgb_to_hsv(*colour)
    for layer, expected in {
        layers.RandomSaturation((0.9, 0.9), (low, high)): colorsys.hsv_to_rgb(
            hue, 1, value
        ),
        layers.RandomInvert((1.0, 1.0), (low, high)): (0.2, 0.6, 0.8),
    }.items():
        assert_allclose(mapped(layer, in_range(colour)), in_range(expected), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "low", "high"),
    [
        ("RandomContrast", {"factor": 0.2}, 0.8, 1.2),
        ("RandomContrast", {"factor": (0, 0.2)}, 1, 1.2),
        ("RandomColorJitter", {"contrast_factor": 0.2}, 0.8, 1.2),
        ("RandomColorDegeneration", {"factor": 0.2}, 0.8, 1),
        ("RandomSaturation", {"factor": 0.2}, 0, 0.25),
    ],
)
def test_a_single_factor_has_its_documented_range(name, options, low, high):
    images = np.tile(np.float32([[[150, 100, 100], [100, 150, 150]]]), (500, 1, 1, 1))
    outputs = mapped(getattr(layers, name)(**options, seed=0), images)
    # Each of these layers scales the gap between red and green.
    scales = (outputs[:, 0, 0, 0] - outputs[:, 0, 0, 1]) / 50
    assert_allclose((scales.min(), scales.max()), (low, high), atol=0.01)
    assert len(np.unique(scales)) > 450


def test_posterization_keeps_the_bits_that_it_is_told_to():
    assert_array_equal(mapped(layers.RandomPosterization(4), PHOTO), PHOTO // 16 * 16)


def test_solarization_takes_both_ends_of_its_factors():
    layer = layers.Solarization((0.1, 0.1), (0.5, 0.5))
    added = np.minimum(PHOTO + 25.5, 255)
    assert_allclose(
        mapped(layer, PHOTO), np.where(added < 127.4, added, 255 - added), atol=1e-3
    )


@pytest.mark.parametrize(
    "name", ["RandomGrayscale", "ContrastLimitedAdaptiveHistogramEqualization"]
)
def test_a_layer_that_moves_no_pixel_passes_annotations_on(name):
    if not hasattr(layers, name):
        pytest.skip("This Keras lacks the layer")
    annotations = {
        "labels": np.int32(3),
        "segmentation_masks": photo(16, 16, 1),
        "bounding_boxes": {
            "boxes": np.float32([[1, 2, 3, 4]]),
            "labels": np.int32([5]),
        },
    }
    layer = getattr(layers, name)(bounding_box_format="xyxy")
    output = mapped(layer, {"images": photo(16, 16), **annotations})
    assert output.pop("images").shape == (16, 16, 3)
    tf.nest.map_structure(assert_array_equal, output, annotations)


def test_the_eager_call_stays_keras_own_and_the_difference_is_named():
    crop = layers.RandomCrop(2, 2)
    with pytest.raises(AssertionError, match=r"`RandomCrop`: .*no window at inference"):
        assert_matches_eager(lambda x: crop(x, training=False), PHOTO[None])
    assert eagerly(lambda x: crop(x, training=False), PHOTO).shape == PHOTO.shape
