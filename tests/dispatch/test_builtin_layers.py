"""Keras's preprocessing layers leave labels, ids, masks and boxes undamaged."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, mapped, to_numpy
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

from keras_tfdata_patch._older_keras import BLENDS_MASKS

pytestmark = pytest.mark.core
POLICIES = ["float32", "mixed_bfloat16"]
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3)).astype("uint8")
# Neither bfloat16 nor float32 can hold 2**24 + 1, and bfloat16 cannot hold 257.
LABELS = np.array([257, 2**24 + 1], "int32")
BOXES = {
    "boxes": np.array([[[1.01, 2.03, 5.07, 6.09]], [[0.3, 0.7, 3.3, 7.7]]], "float32"),
    "labels": LABELS[:, None],
}

# None of them draws, or each draw has one outcome, so the eager call must agree.
IMAGE_LAYERS = {
    "Resizing": {"height": 4, "width": 16},
    "CenterCrop": {"height": 4, "width": 6},
    "AutoContrast": {},
    "RandomBrightness": {"factor": (0.2, 0.2)},
    "RandomTranslation": {"height_factor": (0.25, 0.25), "width_factor": (0.0, 0.0)},
    "RandomRotation": {"factor": (0.25, 0.25)},
    "RandomZoom": {"height_factor": (-0.25, -0.25)},
}


def in_pipeline_and_eagerly(layer, sample):
    def call(sample):
        return layer(sample, training=True)

    batches = Dataset.from_tensor_slices(sample).batch(2).map(call)
    eager = call(keras.tree.map_structure(keras.ops.convert_to_tensor, sample))
    return to_numpy(batches.get_single_element()), to_numpy(eager)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_labels_masks_and_boxes_are_those_of_the_eager_call(name, policy):
    layer, unrounded = (
        getattr(layers, name)(**IMAGE_LAYERS[name], bounding_box_format="xyxy", dtype=x)
        for x in (policy, "float32")
    )
    sample = {
        "images": IMAGES,
        "labels": LABELS,
        "segmentation_masks": IMAGES[..., :1],
        "bounding_boxes": BOXES,
    }

    actual, eager = in_pipeline_and_eagerly(layer, sample)

    assert_array_equal(actual["labels"], LABELS, strict=True)
    masks = "segmentation_masks"
    if not BLENDS_MASKS:
        assert_array_equal(actual[masks], eager[masks], strict=True)
    assert actual[masks].dtype == np.uint8
    # Under a mixed policy, the eager call rounds the boxes.
    eager = to_numpy(unrounded(keras.tree.map_structure(np.copy, sample)))
    actual, eager = actual["bounding_boxes"], eager["bounding_boxes"]
    assert_array_equal(actual["labels"], eager["labels"], strict=True)
    # Keras turns and zooms boxes about a point that is half a pixel off the centre.
    if name not in ("RandomRotation", "RandomZoom"):
        assert_allclose(actual["boxes"], eager["boxes"], atol=1e-5, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "bool"])
def test_mask_keeps_its_dtype_and_follows_the_image(dtype):
    flip = layers.RandomFlip(seed=0)
    masks = (IMAGES > 127).astype(dtype)
    dataset = Dataset.from_tensors({"images": IMAGES, "segmentation_masks": masks})
    for sample in dataset.repeat(4).map(flip).as_numpy_iterator():
        expected = (sample["images"] > 127).astype(dtype)
        assert_array_equal(sample["segmentation_masks"], expected, strict=True)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda x: layers.Pipeline([x])])
def test_extra_entries_pass_through(wrap, policy):
    extras = {
        "name": np.array([b"a.png", b"b.png"], object),
        "id": np.array([2**53 + 1, 257]),
        "labels": np.array([2**53 + 1, 257]),
        "valid": np.array([True, False]),
    }
    layer = wrap(layers.RandomFlip(dtype=policy))
    actual = mapped(layer, {"images": IMAGES, **extras})
    for key, value in extras.items():
        assert_array_equal(actual[key], value, strict=True)


def test_ragged_boxes_are_padded_and_keep_their_labels():
    boxes = {
        "boxes": tf.ragged.constant([[[0.0, 0, 4, 4]], []], ragged_rank=1),
        "labels": tf.ragged.constant([[2**24 + 1], []]),
    }
    resize = layers.Resizing(4, 4, bounding_box_format="xyxy")
    actual = mapped(resize, {"images": IMAGES, "bounding_boxes": boxes})
    assert actual["bounding_boxes"]["labels"].tolist() == [[2**24 + 1], [-1]]
    assert actual["bounding_boxes"]["boxes"][0].tolist() == [[0, 0, 2, 2]]


def test_sample_is_not_changed_in_place():
    resize = layers.Resizing(4, 4)
    before, after = mapped(lambda sample: (sample, resize(sample)), {"images": IMAGES})
    assert_array_equal(before["images"], IMAGES, strict=True)
    assert after["images"].shape == (2, 4, 4, 3)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", ["Resizing", "CenterCrop", "RandomCrop"])
def test_uint8_images_still_come_out_as_floats(name, policy):
    layer = getattr(layers, name)(8, 8, dtype=policy)
    for actual in mapped(layer, IMAGES), mapped(layer, {"images": IMAGES})["images"]:
        assert actual.dtype.name == layer.compute_dtype
        assert_array_equal(actual.astype("uint8"), IMAGES)


@pytest.mark.parametrize("policy", POLICIES)
def test_layers_for_numbers_still_take_uint8(policy):
    rescale = layers.Rescaling(0.5, dtype=policy)
    normalize = layers.Normalization(axis=None, mean=0.0, variance=4.0, dtype=policy)
    for layer in rescale, normalize:
        actual = mapped(layer, IMAGES)
        assert actual.dtype.name == layer.compute_dtype
        assert_array_equal(actual.astype("float32"), IMAGES / 2)


@pytest.mark.parametrize("mode", ["one_hot", "multi_hot", "count"])
def test_category_encoding_keeps_ids_under_bfloat16(mode):
    encode = layers.CategoryEncoding(300, output_mode=mode, dtype="mixed_bfloat16")
    actual = mapped(encode, np.array([[257], [299]], "int32")).astype("float32")
    assert actual.argmax(-1).ravel().tolist() == [257, 299]


@pytest.mark.parametrize(
    ("values", "boundary", "policy"),
    [
        (np.array([256, 257], "int32"), 256.5, "mixed_bfloat16"),
        (np.array([1.001, 1.003], "float32"), 1.002, "mixed_bfloat16"),
        (np.array([1.001, 1.003], "float32"), 1.002, "mixed_float16"),
    ],
)
def test_discretization_picks_the_bucket_of_the_eager_call(values, boundary, policy):
    layer = layers.Discretization([boundary], dtype=policy)
    actual, eager = mapped(layer, values), to_numpy(layer(values))
    assert_array_equal(actual, eager)


def test_discretization_keeps_integers_that_float32_cannot_hold():
    # On TensorFlow, the eager call rounds them into one bucket.
    layer = layers.Discretization([2**24 + 4])
    assert_array_equal(mapped(layer, np.int32([2**24 + 3, 2**24 + 4])), [0, 1])


@pytest.mark.parametrize("mix", [layers.MixUp, layers.CutMix])
def test_integer_one_hot_labels_are_mixed_as_the_images_are(mix):
    images = (
        np.ones((2, 64, 64, 3), "float32") * np.float32([0, 1])[:, None, None, None]
    )
    sample = {"images": images, "labels": np.eye(2, dtype="int32")}
    dataset = Dataset.from_tensors(sample).repeat(8).map(mix(seed=0))
    for mixed in dataset.as_numpy_iterator():
        assert mixed["labels"].dtype == np.float32
        assert_allclose(mixed["labels"].sum(axis=1), 1, rtol=1e-6)
        shares = mixed["images"].mean(axis=(1, 2, 3))
        # A box's edges are rounded to whole pixels.
        assert_allclose(mixed["labels"][:, 1], shares, atol=2 / 64)


@pytest.mark.parametrize("mode", ["count", "multi_hot"])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32"])
def test_category_encoding_takes_any_integers(mode, dtype):
    actual = mapped(layers.CategoryEncoding(4, mode), np.array([0, 1, 3, 3], dtype))
    assert_array_equal(actual, [1, 1, 0, 2 if mode == "count" else 1])


def of_unknown_rank(array):
    return Dataset.from_tensors(array).map(
        lambda x: tf.numpy_function(np.copy, [x], x.dtype)
    )


@pytest.mark.parametrize("wrap", [None, layers.Pipeline, keras.Sequential])
def test_an_unbuilt_layer_takes_an_unknown_rank(wrap):
    layer = layers.Rescaling(0.5)
    layer = wrap([layer]) if wrap else layer
    assert_array_equal(
        of_unknown_rank(IMAGES).map(layer).get_single_element(), IMAGES / 2
    )
    assert_array_equal(to_numpy(layer(IMAGES[0])), IMAGES[0] / 2)


def test_a_layer_whose_build_needs_no_shape_takes_an_unknown_rank():
    layer, ids = layers.Embedding(4, 2), np.int32([3, 1])
    actual = of_unknown_rank(ids).map(layer).get_single_element()
    assert_array_equal(actual, layer.get_weights()[0][ids])


@pytest.mark.parametrize("make", [layers.Normalization, lambda: layers.Dense(2)])
def test_a_layer_that_needs_the_shape_stays_unbuilt(make):
    layer = make()
    with pytest.raises(ValueError, match=r"(?s)unknown rank.*tf\.ensure_shape"):
        of_unknown_rank(np.float32(IMAGES)).map(layer)
    assert not layer.built


@pytest.mark.parametrize("output_mode", ["concat", "dict"])
def test_a_reloaded_feature_space_maps(output_mode, tmp_path):
    columns = {"city": ["a", "b", "a"], "rooms": [1, 2, 5], "area": [0.5, 2.0, 9.0]}
    rows = Dataset.from_tensor_slices(columns | {"age": [3.0, 1.0, 7.0]})
    space = keras.utils.FeatureSpace(
        {
            "city": "string_categorical",
            "rooms": "integer_hashed",
            "area": "float_normalized",
            "age": "float_discretized",
        },
        crosses=[("city", "rooms")],
        output_mode=output_mode,
        num_discretization_bins=2,
    )
    space.adapt(rows)
    space.save(tmp_path / "space.keras")
    reloaded = keras.models.load_model(tmp_path / "space.keras")
    batch = rows.batch(3).get_single_element()
    expected = to_numpy(space(batch))
    for actual in (mapped(reloaded, batch), to_numpy(reloaded(batch))):
        tf.nest.map_structure(assert_allclose, actual, expected)
