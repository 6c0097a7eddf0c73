"""Every image layer takes what a decoder gives, and answers as the eager call does."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from conformance.pinning import pinned_draws
from decoding import decode, decoded, each_format, eagerly, files, laid_out, photo, row
from helpers import NATIVE, Dataset, count_distinct, mapped, to_numpy
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

from keras_tfdata_patch._compat.keras_internals import ImageLayer
from keras_tfdata_patch._fixes.images.layout import size_in
from keras_tfdata_patch._older_keras import BLENDS_MASKS

CLAHE = "ContrastLimitedAdaptiveHistogramEqualization"
ARGUMENTS = {
    "AugMix": {"num_chains": 1, "chain_depth": 2},
    "AutoContrast": {},
    "CenterCrop": {"height": 12, "width": 14},
    CLAHE: {"tile_grid_size": (2, 2)},
    "CutMix": {},
    "Equalization": {},
    "MaxNumBoundingBoxes": {"max_number": 3},
    "MixUp": {},
    "Mosaic": {},
    "RandAugment": {"num_ops": 1},
    "RandomBrightness": {"factor": 0.3},
    "RandomColorDegeneration": {"factor": (0.1, 0.5)},
    "RandomColorJitter": {"brightness_factor": 0.2, "contrast_factor": (0.3, 0.3)},
    "RandomContrast": {"factor": (0.5, 0.5)},
    "RandomCrop": {"height": 12, "width": 14},
    "RandomElasticTransform": {},
    "RandomErasing": {"factor": (1.0, 1.0)},
    "RandomFlip": {},
    "RandomGaussianBlur": {"factor": (1.0, 1.0), "sigma": (0.5, 1.0)},
    "RandomGrayscale": {"factor": 1.0},
    "RandomHue": {"factor": 0.5},
    "RandomInvert": {"factor": (1.0, 1.0)},
    "RandomPerspective": {"factor": (1.0, 1.0), "scale": 0.3},
    "RandomPosterization": {"factor": (3, 3)},
    "RandomRotation": {"factor": 0.1},
    "RandomSaturation": {"factor": (0.2, 0.4)},
    "RandomSharpness": {"factor": 0.5},
    "RandomShear": {"x_factor": 0.23, "y_factor": 0.13},
    "RandomTranslation": {"height_factor": 0.2, "width_factor": 0.2},
    "RandomZoom": {"height_factor": 0.3},
    "Resizing": {"height": 12, "width": 14},
    "Solarization": {"threshold_factor": 0.5},
}
MIXERS = {"CutMix", "MixUp", "Mosaic"}
#: The entries of a sample that the eager call refuses or gets wrong.
LEFT_OUT = {
    "AugMix": {"segmentation_masks", "bounding_boxes"},
    CLAHE: {"labels", "segmentation_masks", "bounding_boxes"},
    "CutMix": {"segmentation_masks", "bounding_boxes"},
    "MixUp": {"segmentation_masks", "bounding_boxes"},
    "RandomElasticTransform": {"segmentation_masks", "bounding_boxes"},
    "RandomGrayscale": {"images"},
}
#: `test_annotations.py` holds their boxes against the pixels instead.
for name in """CenterCrop Mosaic RandAugment RandomCrop RandomFlip RandomPerspective
    RandomRotation RandomShear RandomTranslation RandomZoom""".split():
    LEFT_OUT[name] = {"bounding_boxes"}
#: These stand for the others in a quick run.
QUICK = {"RandomCrop"}
# Larger than the crops, smaller, and in between.
PHOTOS = [photo(17, 23), photo(9, 13), photo(10, 31)]


def each_layer(leave_out=()):
    cases = [
        pytest.param(
            name, marks=pytest.mark.core if name in QUICK else pytest.mark.slow
        )
        for name in ARGUMENTS
        if name not in leave_out and hasattr(layers, name)
    ]
    return pytest.mark.parametrize("name", cases)


@pytest.fixture
def pinned():
    with pinned_draws():
        yield


def make(name, **options):
    layer = getattr(layers, name)(**ARGUMENTS[name], **options)
    for part in layer._flatten_layers():
        if isinstance(part, layers.Equalization):
            part.bins = 4  # It unrolls a loop over them.
    return layer


def annotations(name, image, count=2):
    """What goes with `image` in a sample, as far as the layer takes it."""
    height, width, _ = image.shape
    boxes = np.float32([[0.11, 0.23, 0.71, 0.83], [0.31, 0.13, 0.53, 0.97]])[:count]
    entries = {
        "labels": np.float32([0.2501, 0.7499]),
        "bounding_boxes": {
            "boxes": boxes * np.float32([width, height] * 2),
            "labels": np.float32([2501, 3])[:count],
        },
    }
    return {key: x for key, x in entries.items() if key not in LEFT_OUT.get(name, ())}


def sample_of(name, image, entries, channel_axis=-1):
    left_out = LEFT_OUT.get(name, ())
    if "images" in left_out:
        return image
    if "segmentation_masks" in left_out or BLENDS_MASKS:
        return {"images": image, **entries}
    mask = image[..., :1] if channel_axis == -1 else image[:1]
    return {"images": image, "segmentation_masks": mask // 128, **entries}


def stacked(*samples):
    return tf.nest.map_structure(lambda *rows: np.stack(rows), *samples)


def expected_of(name, layer, sample):
    """The eager call. Images are floats, as a pipeline casts them first."""
    sample = sample if isinstance(sample, dict) else {"": sample}
    sample = {k: np.float32(x) if k in ("images", "") else x for k, x in sample.items()}
    sample = sample.get("", sample)
    # These eager calls are wrong.
    if NATIVE == "torch" and name in (CLAHE, "RandomPerspective"):
        return mapped(layer, sample)
    images = sample["images"] if isinstance(sample, dict) else sample
    if name == "RandomCrop" and min(size_in(images.shape, layer.data_format)) < 12:
        # Keras documents the window of `CenterCrop` for a small image.
        layer = make("CenterCrop", data_format=layer.data_format)
    if name in ("AutoContrast", "RandomColorJitter") and "first" in layer.data_format:
        last = eagerly(make(name), np.moveaxis(images, -3, -1))
        return sample | {"images": np.moveaxis(last, -1, -3)}
    if name == "Equalization" and images.ndim == 4:
        alone = [eagerly(layer, image) for image in images]
        return eagerly(layer, sample) | {"images": np.stack(alone)}
    return eagerly(layer, sample)


def assert_same(actual, expected, images_within=0.02):
    if not isinstance(actual, dict):
        actual, expected = {"images": actual}, {"images": expected}
    assert actual.keys() == expected.keys()
    for key, value in actual.items():
        if key == "images":
            assert value.shape == expected[key].shape
            assert_allclose(np.float32(value), expected[key], atol=images_within)
        elif key == "bounding_boxes":
            assert_same(value, expected[key])
        else:
            assert_allclose(value, expected[key], 1e-5, 1e-4, err_msg=key, strict=True)


def test_every_image_layer_has_a_case():
    exported = {
        name
        for name, value in vars(layers).items()
        if isinstance(value, type) and issubclass(value, ImageLayer)
    }
    assert exported and exported <= ARGUMENTS.keys()


@each_layer(leave_out=MIXERS)
def test_single_images_of_any_size(name, pinned):
    layer = make(name)
    outputs = decoded(*PHOTOS).map(layer)
    assert outputs.element_spec.shape[-1] == 3
    for actual, image in zip(outputs.as_numpy_iterator(), PHOTOS, strict=True):
        assert actual.dtype == np.float32
        assert_same(actual, expected_of(name, layer, image))


@each_layer()
@each_format
def test_batches_of_samples_in_which_no_size_is_known(name, data_format, pinned):
    layer = make(name, bounding_box_format="xyxy", data_format=data_format)
    axis = -1 if data_format == "channels_last" else -3
    images = [PHOTOS[0], 255 - PHOTOS[0]]
    entries = annotations(name, images[0])
    batches = decoded(*images, channels=0, data_format=data_format).map(
        lambda image: sample_of(name, image, entries, axis)
    )
    actual = to_numpy(batches.batch(2).map(layer).get_single_element())
    samples = [sample_of(name, laid_out(x, data_format), entries, axis) for x in images]
    assert_same(actual, expected_of(name, layer, stacked(*samples)))


@each_layer(leave_out=MIXERS)
def test_ragged_batches_of_images_masks_and_boxes(name, pinned):
    layer = make(name, bounding_box_format="xyxy")
    entries = [
        annotations(name, x, count) for x, count in zip(PHOTOS, (2, 1, 0), strict=True)
    ]
    each = [
        decoded(image).map(functools.partial(sample_of, name, entries=entry))
        for image, entry in zip(PHOTOS, entries, strict=True)
    ]
    samples = functools.reduce(Dataset.concatenate, each)

    actual = samples.ragged_batch(3).map(layer).get_single_element()

    images = actual["images"] if isinstance(actual, dict) else actual
    assert isinstance(images, tf.Tensor) == ("height" in ARGUMENTS[name])
    for i, image in enumerate(PHOTOS):
        if boxes := entries[i].get("bounding_boxes"):
            missing = (0, 2 - len(boxes["labels"]))
            boxes["boxes"] = np.pad(boxes["boxes"], (missing, (0, 0)))
            boxes["labels"] = np.pad(boxes["labels"], missing, constant_values=-1)
        alone = stacked(sample_of(name, image, entries[i]))
        assert_same(row(actual, i), expected_of(name, layer, alone))


@each_layer()
def test_only_images_are_rounded_under_a_mixed_policy(name, pinned):
    images = [photo(16, 2600), 255 - photo(16, 2600)]
    entries = annotations(name, images[0])
    batches = decoded(*images).map(lambda x: sample_of(name, x, entries)).batch(2)
    actual, full = (
        batches.map(make(name, bounding_box_format="xyxy", dtype=policy))
        .map(lambda x: x if isinstance(x, dict) else {"images": x})
        .get_single_element()
        for policy in ("mixed_float16", "float32")
    )
    assert actual["images"].dtype == tf.float16
    gap = np.abs(np.float32(actual.pop("images")) - full.pop("images"))
    # A pixel at a threshold may fall on its other side.
    assert np.quantile(gap, 0.95) < 1
    actual.pop("segmentation_masks", None), full.pop("segmentation_masks", None)
    assert_same(to_numpy(actual), to_numpy(full))


@pytest.mark.core
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("chain", [keras.Sequential, layers.Pipeline])
def test_a_chain_of_layers_keeps_boxes_labels_and_other_floats(chain, policy):
    sample = {
        "images": np.zeros((1, 4, 3000, 3), "float32"),
        "labels": np.float32([2501]),
        "weights": np.float32([1.0001]),
        "bounding_boxes": {
            "boxes": np.float32([[[1, 1, 2501, 3]]]),
            "labels": np.float32([[2501]]),
        },
    }
    keras.config.set_dtype_policy(policy)
    try:
        inner = chain([layers.RandomBrightness(0.1, bounding_box_format="xyxy")])
        model = chain([inner, layers.Resizing(8, 3000, bounding_box_format="xyxy")])
    finally:
        keras.config.set_dtype_policy("float32")
    actual = mapped(model, sample)
    assert actual.pop("images").dtype.name == policy.removeprefix("mixed_")
    sample["bounding_boxes"]["boxes"] = np.float32([[[1, 2, 2501, 6]]])
    for key, value in actual.items():
        tf.nest.map_structure(assert_array_equal, value, sample[key])


@pytest.mark.parametrize(
    "name",
    ["RandomCrop", pytest.param("RandomElasticTransform", marks=pytest.mark.slow)],
)
def test_draws_do_not_depend_on_whether_the_size_is_known(name):
    def run(shape):
        layer = getattr(layers, name)(**ARGUMENTS[name], seed=1)
        images = files(*[PHOTOS[0]] * 6)
        outputs = images.map(lambda png: layer(tf.ensure_shape(decode(png), shape)))
        return np.stack(list(outputs.as_numpy_iterator()))

    unknown = run([None, None, 3])
    assert count_distinct(unknown) > 2
    if name == "RandomCrop" or NATIVE != "tensorflow":  # It has its own static op.
        assert_allclose(unknown, run(PHOTOS[0].shape), atol=0.02)


@pytest.mark.core
def test_each_image_of_a_ragged_batch_has_its_own_draw():
    batches = decoded(*[PHOTOS[0]] * 8).ragged_batch(4)
    crops = batches.map(layers.RandomCrop(2, 2, seed=0)).as_numpy_iterator()
    assert count_distinct(np.concatenate(list(crops))) >= 7


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("channels", [3, 0])
def test_a_ragged_batch_goes_through_a_sequential(channels, data_format, pinned):
    model = keras.Sequential(
        [
            layers.RandomFlip(data_format=data_format),
            layers.Rescaling(1 / 255),
            layers.CenterCrop(8, 8, data_format=data_format),
        ]
    )
    images = decoded(*PHOTOS, channels=channels, data_format=data_format)
    actual = images.ragged_batch(3).map(model).get_single_element()
    for i, image in enumerate(PHOTOS):
        expected = eagerly(model, np.float32(laid_out(image, data_format))[None])
        assert_allclose(actual[i], expected[0], atol=1e-5)


@pytest.mark.core
def test_a_ragged_batch_is_mixed_only_if_its_images_have_one_size(pinned):
    layer, images = layers.MixUp(), [PHOTOS[1], 255 - PHOTOS[1]]
    mixed = decoded(*images, *PHOTOS).ragged_batch(2).map(layer)
    batches = iter(mixed)
    assert_same(next(batches).to_tensor(), eagerly(layer, np.float32(images)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"size\. Put `Resizing`"):
        next(batches)


@pytest.mark.slow
def test_equalization_of_an_unknown_number_of_channels():
    layer = make("Equalization")
    images = [photo(5, 6, channels) for channels in (1, 3, 4)]
    outputs = decoded(*images, channels=0).map(layer).as_numpy_iterator()
    for actual, image in zip(outputs, images, strict=True):
        assert_array_equal(actual, eagerly(layer, image), strict=True)
