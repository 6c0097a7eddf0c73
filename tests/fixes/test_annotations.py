"""Paint an object, run a layer, and find the object again where its annotations say."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from decoding import laid_out, row
from fix_helpers import without_sizes
from helpers import Dataset, mapped
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

from keras_tfdata_patch._compat.keras_internals import ImageLayer

pytestmark = pytest.mark.once

FORMATS = """xyxy yxyx xywh center_xywh center_yxhw
    rel_xyxy rel_yxyx rel_xywh rel_center_xywh""".split()
XYXY = {"bounding_box_format": "xyxy"}
BLACK = {"fill_mode": "constant"}
TARGET = {"height": 48, "width": 64}
#: Each layer that moves pixels. A suffix tells variants apart.
MOVING = {
    "CenterCrop": TARGET,
    "Mosaic": {},
    "RandAugment": {"num_ops": 2, "factor": 0.15},
    "RandomCrop": TARGET,
    "RandomCrop:inference": TARGET,
    "RandomFlip": {},
    "RandomFlip:vertical": {"mode": "vertical"},
    "RandomPerspective": {"factor": (0.8, 0.8), "scale": 0.5},
    "RandomRotation": {"factor": 0.5, **BLACK},
    "RandomShear": {"x_factor": 0.4, "y_factor": 0.3, **BLACK},
    "RandomTranslation": {"height_factor": 0.4, "width_factor": 0.4, **BLACK},
    "RandomZoom": {"height_factor": 0.5, "width_factor": 0.5, **BLACK},
    "Resizing": TARGET,
    "Resizing:crop": {"crop_to_aspect_ratio": True, **TARGET},
    "Resizing:pad": {"pad_to_aspect_ratio": True, **TARGET},
}
REFUSING = ["AugMix", "CutMix", "RandomElasticTransform"]
#: Square, oblong both ways, smaller than the crops, and with room along one side.
SIZES = [(72, 72), (61, 111), (97, 66), (33, 50), (40, 90), (48, 100)]
FORMS = ["single", "batch", "unknown sizes", "ragged"]
#: Neither half precision nor a byte holds this class id.
FIRST_ID = 2501
PADDING = [[0, 0, 0, 0], [-1, -1, -1, -1]]


def encode(corners, box_format, size):
    """The formats by their definitions, not by Keras's converter."""
    scale = size[::-1] if box_format.startswith("rel") else 1
    low, high = corners[..., :2] / scale, corners[..., 2:] / scale
    first = (low + high) / 2 if "center" in box_format else low
    second = high - low if box_format[-1] in "wh" else high
    order = -1 if "yx" in box_format.split("_")[-1][:2] else 1
    return np.float32(np.concatenate([first[..., ::order], second[..., ::order]], -1))


def decode(boxes, box_format, size):
    return boxes @ np.linalg.inv(encode(np.eye(4), box_format, size))


def painted(rng, size, box_format, first_id):
    """Three objects that may overlap, each with a channel of its own."""
    sides = rng.integers(np.floor_divide(size, 4), np.floor_divide(size, 2), (3, 2))
    starts = rng.integers(0, np.subtract(size, sides) + 1)
    corners = np.concatenate([starts[:, ::-1], (starts + sides)[:, ::-1]], axis=1)
    ids = first_id + np.arange(3, dtype="int32")
    masks = np.zeros((*size, 3), "int32")
    for channel, (left, top, right, bottom) in enumerate(corners):
        masks[top:bottom, left:right, channel] = ids[channel]
    boxes = np.concatenate([encode(corners, box_format, size), np.float32(PADDING)])
    return {
        "images": np.uint8(masks > 0) * 255,
        "segmentation_masks": masks,
        "bounding_boxes": {"boxes": boxes, "labels": np.int32([*ids, -1, -1])},
    }


def make(case, **options):
    name = case.split(":")[0]
    if not hasattr(layers, name):
        pytest.skip(f"Keras {keras.__version__} has no `{name}`")
    keras.utils.set_random_seed(0)
    layer = getattr(layers, name)(**MOVING[case], **options)
    if name == "RandAugment":
        # Its other operations would hide the paint, and reflections repeat it.
        layer._AUGMENT_LAYERS = [
            "random_shear",
            "random_translation",
            "random_rotation",
        ]
        for part in layer._flatten_layers():
            part.fill_mode = "constant"
    return layer


def datasets(samples, form, data_format):
    def lay_out(sample):
        keys = sample.keys() - {"bounding_boxes"}
        return sample | {key: laid_out(sample[key], data_format) for key in keys}

    def spec(x):
        shape = [n if n in (3, 4) else None for n in x.shape]
        return tf.TensorSpec(x.shape if form in FORMS[:2] else shape, x.dtype)

    samples = list(map(lay_out, samples))
    specs = tf.nest.map_structure(spec, samples[0])
    dataset = Dataset.from_generator(lambda: iter(samples), output_signature=specs)
    if form == "single":
        return dataset
    return dataset.ragged_batch(4) if form == "ragged" else dataset.batch(4)


def examples(dataset, form, data_format):
    """Each output alone, as arrays with the channels last."""
    for batch in dataset.batch(1) if form == "single" else dataset:
        for i in range(len(batch["bounding_boxes"]["labels"])):
            one = tf.nest.map_structure(lambda x: x[0], row(batch, i))
            for key in one.keys() - {"bounding_boxes"}:
                if data_format == "channels_first":
                    one[key] = np.moveaxis(one[key], 0, -1)
            yield one


def extent(pixels):
    rows, columns = np.nonzero(pixels)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def assert_finds_objects(output, box_format, within):
    """Returns how many objects it found."""
    masks, (boxes, labels) = (
        output["segmentation_masks"],
        (output["bounding_boxes"][key] for key in ("boxes", "labels")),
    )
    assert (masks.dtype, labels.dtype, boxes.dtype) == ("int32", "int32", "float32")
    # The mask is where the paint is, but for the blended pixels of an edge.
    assert (masks[output["images"] > 254] > 0).all()
    assert (masks[output["images"] < 1] == 0).all()
    corners = decode(boxes, box_format, masks.shape[:2])
    sides = corners[:, 2:] - corners[:, :2]
    assert (sides[labels == -1].min(axis=1) < 1e-3).all()
    found = set(np.unique(masks)) - {0}
    assert found <= set(labels)
    for label in set(labels) - {-1}:
        own = corners[labels == label]
        if label not in found:
            assert (sides[labels == label].min(axis=1) < within[1] + 1).all()
            continue
        union = [*own[:, :2].min(axis=0), *own[:, 2:].max(axis=0)]
        pixels = extent((masks == label).any(axis=-1))
        # No pixel's centre lies outside. The tip of a corner may hold no centre.
        slack = np.subtract(union, pixels) * [-1, -1, 1, 1]
        assert -within[0] <= slack.min(), (union, pixels)
        if len(found) <= 3:  # Then no two share a channel, whose paint shows the tips.
            paint = output["images"][..., (label - FIRST_ID) % 3] > 0
            slack = np.subtract(union, extent(paint)) * [-1, -1, 1, 1]
        assert slack.max() <= within[1], (union, pixels)
    return len(found)


def check(case, box_format, form, data_format, policy="float32", seed=0):
    rng = np.random.default_rng(seed)
    sizes = [SIZES[(seed + i * (form == "ragged")) % len(SIZES)] for i in range(4)]
    if form == "unknown sizes":
        sizes = [size for size in SIZES for _ in range(4)]
    samples = [
        painted(rng, size, box_format, FIRST_ID + 3 * i)
        for i, size in enumerate(sizes * (24 // len(sizes)))
    ]
    options = {"bounding_box_format": box_format, "data_format": data_format}
    layer = make(case, dtype=policy, **options)
    outputs = datasets(samples, form, data_format).map(
        lambda sample: layer(sample, training="inference" not in case)
    )
    slants = case[:11] in ("RandAugment", "RandomPersp", "RandomRotat", "RandomShear")
    within = (2, 4) if case == "RandAugment" else (0.501, 3 if slants else 0.501)
    found = 0
    for output in examples(outputs, form, data_format):
        found += assert_finds_objects(output, box_format, within)
        boxes = output["bounding_boxes"]["boxes"]
        assert_array_equal(boxes.reshape(-1, 5, 4)[0, 3:], PADDING)
    assert found > len(samples)


def combinations():
    """Each layer with each format, while the other choices take turns."""
    for (i, case), (j, box_format) in itertools.product(
        *map(enumerate, (MOVING, FORMATS))
    ):
        form = FORMS[(i + j) % (3 if case == "Mosaic" else 4)]
        data_format = "channels_first" if (i + j // 2) % 3 == 1 else "channels_last"
        policy = "mixed_float16" if (i + j) % 5 == 2 else "float32"
        # `RandAugment` takes long to compile for each size, so its quick case has one.
        quick = 3 if case == "RandAugment" else 2 * i % len(FORMATS)
        marks = [pytest.mark.core] if j == quick else [pytest.mark.slow]
        yield pytest.param(
            case, box_format, form, data_format, policy, i + j, marks=marks
        )


@pytest.mark.parametrize(
    ("case", "box_format", "form", "data_format", "policy", "seed"),
    list(combinations()),
)
def test_boxes_and_masks_follow_the_pixels(
    case, box_format, form, data_format, policy, seed
):
    check(case, box_format, form, data_format, policy, seed)


def test_every_layer_moves_boxes_or_refuses_them_or_moves_no_pixel():
    still = """AutoContrast ContrastLimitedAdaptiveHistogramEqualization Equalization
        MaxNumBoundingBoxes RandomBrightness RandomColorDegeneration RandomColorJitter
        RandomContrast RandomErasing RandomGaussianBlur RandomGrayscale RandomHue
        RandomInvert RandomPosterization RandomSaturation RandomSharpness
        Solarization"""
    classes = {name: x for name, x in vars(layers).items() if isinstance(x, type)}
    exported = {name for name, x in classes.items() if issubclass(x, ImageLayer)}
    assert {"RandomFlip"} < exported <= {*MOVING, *REFUSING, "MixUp", *still.split()}


def batch_of(count, box_format="xyxy", size=(24, 32)):
    rng = np.random.default_rng(0)
    samples = [painted(rng, size, box_format, FIRST_ID + 3 * i) for i in range(count)]
    return tf.nest.map_structure(lambda *rows: np.stack(rows), *samples)


def without(sample, key):
    return {name: entry for name, entry in sample.items() if name != key}


@pytest.mark.core
def test_mix_up_has_the_boxes_of_both_images():
    sample = without(batch_of(4, "xywh"), "segmentation_masks")
    sample["bounding_boxes"]["area"] = np.float32(sample["bounding_boxes"]["labels"])
    output = mapped(layers.MixUp(5.0, seed=1, bounding_box_format="xywh"), sample)
    boxes, labels, areas = map(
        output["bounding_boxes"].get, ("boxes", "labels", "area")
    )
    assert_array_equal(areas, labels)
    assert (labels[:, :5] != labels[:, 5:]).any()
    for image, own, ids in zip(output["images"], boxes, labels, strict=True):
        expected = np.zeros(image.shape, bool)
        for (x, y, w, h), label in zip(
            np.int32(own[ids > 0]), ids[ids > 0], strict=True
        ):
            expected[y : y + h, x : x + w, (label - FIRST_ID) % 3] = True
        assert_array_equal(image > 0, expected)


@pytest.mark.core
@pytest.mark.parametrize("name", ["CutMix", "RandomElasticTransform"])
@pytest.mark.parametrize("has_channel", [True, False])
def test_masks_follow_the_pixels_where_boxes_cannot(name, has_channel):
    sample = without(batch_of(4), "bounding_boxes")
    masks = sample["segmentation_masks"][..., :1]
    sample["segmentation_masks"] = masks if has_channel else masks[..., 0]
    options = (
        {"scale": (1.0, 1.0), "interpolation": "nearest"} if name != "CutMix" else {}
    )
    output = mapped(getattr(layers, name)((1.0, 1.0), seed=1, **options), sample)
    moved = output["segmentation_masks"]
    assert (moved.shape, moved.dtype) == (sample["segmentation_masks"].shape, "int32")
    assert_array_equal(moved.reshape(masks.shape) > 0, output["images"][..., :1] > 0)
    assert set(moved.ravel()) <= set(masks.ravel())
    assert (moved != sample["segmentation_masks"]).any()


@pytest.mark.core
@pytest.mark.parametrize("name", REFUSING)
def test_a_layer_that_cannot_move_boxes_refuses_them(name):
    options = {"num_chains": 1, "chain_depth": 1} if name == "AugMix" else {}
    layer = getattr(layers, name)(bounding_box_format="xyxy", **options)
    sample = without(batch_of(2), "segmentation_masks")
    with pytest.raises(NotImplementedError, match="cannot move 'bounding_boxes'"):
        mapped(layer, sample)
    kept = mapped(lambda x: layer(x, training=False), sample)["bounding_boxes"]
    assert_array_equal(kept["boxes"], sample["bounding_boxes"]["boxes"])


def test_aug_mix_refuses_masks():
    with pytest.raises(NotImplementedError, match="cannot move 'segmentation_masks'"):
        mapped(layers.AugMix((0, 255), 1, 1), without(batch_of(2), "bounding_boxes"))


@pytest.mark.core
def test_a_batch_of_masks_needs_no_channel_axis():
    sample = without(batch_of(8), "bounding_boxes")
    sample["segmentation_masks"] = sample["segmentation_masks"][..., 0] > 0
    output = mapped(layers.RandomFlip(seed=0), sample)
    expected = output["images"][..., 0] > 0
    assert_array_equal(output["segmentation_masks"], expected, strict=True)


@pytest.mark.core
def test_a_mask_of_another_size_is_refused_until_it_is_resized():
    sample = without(batch_of(1), "bounding_boxes")
    sample["segmentation_masks"] = sample["segmentation_masks"][:, ::2, ::2]
    crop = layers.RandomCrop(8, 8)
    with pytest.raises(ValueError, match="one height and width"):
        mapped(crop, sample)
    unknown = datasets([sample], "single", "channels_last").map(
        lambda x: tf.nest.map_structure(
            lambda y: tf.compat.v1.placeholder_with_default(y, [None] * 4), x
        )
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="one height and width"):
        unknown.map(crop).get_single_element()
    output = mapped(layers.Pipeline([layers.Resizing(12, 12), crop]), sample)
    assert output["segmentation_masks"].shape == (1, 8, 8, 3)


def shifted(boxes, labels):
    """Half a width to the right."""
    layer = layers.RandomTranslation(0.0, (0.5, 0.5), bounding_box_format="xyxy")
    sample = {"boxes": boxes, "labels": labels}
    sample = {"images": np.zeros((8, 8, 1), "uint8"), "bounding_boxes": sample}
    return mapped(layer, sample)["bounding_boxes"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.int64([2**40 + 1, 7]), np.int64([2**40 + 1, -1])),
        (np.uint8([255, 7]), np.int64([255, -1])),
        (np.float32([[0, 1], [1, 0]]), np.float32([[0, 1], [-1, -1]])),
        (["cat", "dog"], np.array([b"cat", b"dog"], object)),
    ],
)
def test_a_box_that_has_gone_is_marked(labels, expected):
    output = shifted(np.int32([[1, 1, 3, 2], [5, 1, 7, 2]]), labels)
    assert_array_equal(output["labels"], expected, strict=True)
    assert_allclose(output["boxes"], [[5, 1, 7, 2], [8, 1, 8, 2]])


@pytest.mark.parametrize("labels", [[[1, 2]], [1], [1, 2, 3]], ids=str)
def test_labels_that_are_not_one_for_each_box_are_refused(labels):
    boxes = np.int32([[1, 1, 3, 2], [5, 1, 7, 2]])
    with pytest.raises(ValueError, match="one label for each box"):
        shifted(boxes, np.int32(labels))

    def resize(labels):
        entries = {"boxes": tf.constant(boxes), "labels": labels}
        layer = layers.Resizing(4, 4, bounding_box_format="xyxy")
        return layer({"images": tf.zeros((8, 8, 1)), "bounding_boxes": entries})

    with pytest.raises(tf.errors.InvalidArgumentError, match="one label for each box"):
        without_sizes(resize, np.int32(labels))


def test_an_image_may_have_no_boxes():
    assert shifted(np.zeros((0, 4)), np.int32([]))["boxes"].shape == (0, 4)


def test_a_subclass_keeps_its_own_methods():
    class Mirror(layers.RandomFlip):
        def transform_bounding_boxes(self, boxes, transformation, training=True):
            moved = super().transform_bounding_boxes(boxes, transformation, training)
            return moved | {"labels": moved["labels"] * 0}

    layer = Mirror(seed=0, bounding_box_format="xyxy", dtype="mixed_float16")
    output = mapped(layer, batch_of(4))
    assert not output["bounding_boxes"]["labels"].any()
    for mask, boxes in zip(
        output["segmentation_masks"], output["bounding_boxes"]["boxes"], strict=True
    ):
        assert_array_equal(boxes[0], extent(mask[..., 0]))


class Darken(keras.Layer):
    def call(self, images, boxes):
        return {"images": images / 2, "boxes": boxes}


@pytest.mark.core
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_own_layers_keep_boxes_exact(policy):
    sample = {
        "images": np.ones((2, 2, 3), "float32"),
        "boxes": np.float32([[2501] * 4]),
    }
    same, darken = layers.Lambda(lambda x: x, dtype=policy), Darken(dtype=policy)
    for call in (
        same,
        keras.Sequential([same]),
        lambda x: same((x, x["images"]))[0],
        lambda x: darken(x["images"], x["boxes"]),
        lambda x: darken(**x),
    ):
        output = mapped(call, sample)
        assert output["images"].dtype.name == policy.removeprefix("mixed_")
        assert_array_equal(output["boxes"], sample["boxes"], strict=True)
    output = mapped(keras.Sequential([same]), {"gt_bboxes": sample["boxes"]})
    assert_array_equal(output["gt_bboxes"], sample["boxes"], strict=True)
    # What has no name is cast, whatever its width.
    assert (
        len({x.dtype for x in mapped(lambda *x: same(x), tuple(sample.values()))}) == 1
    )


def test_a_sample_keeps_its_doubles():
    sample = {"images": np.ones((2, 2, 3), "float32"), "time": np.float64(1.7e9 + 1)}
    assert mapped(layers.RandomRotation(0.1), sample)["time"] == 1.7e9 + 1


def test_a_box_with_no_area_gains_none_and_stays_in_the_picture():
    boxes = {"boxes": np.float32([[3, 1, 3, 6], [8, 8, 8, 8]]), "labels": [5, 6]}
    sample = {"images": np.zeros((8, 8, 1), "uint8"), "bounding_boxes": boxes}
    turn = layers.RandomRotation((0.1, 0.1), bounding_box_format="xyxy")
    for layer, side in (turn, 8), (layers.Resizing(2, 2, **XYXY), 2):
        output = mapped(layer, sample)["bounding_boxes"]
        assert not (output["boxes"][:, 2:] - output["boxes"][:, :2]).prod(-1).any()
        assert output["boxes"].max() <= side
        assert_array_equal(output["labels"], [-1, -1])


@pytest.mark.core
@pytest.mark.parametrize("box_format", ["xyxy", "rel_center_xywh"])
def test_max_num_bounding_boxes_drops_padding_before_boxes(box_format):
    one, other = encode(np.float32([[1, 1, 3, 3], [2, 0, 4, 5]]), box_format, (8, 8))
    boxes = {
        "boxes": np.float32([[one, *PADDING, other], [PADDING[0], one, *PADDING]]),
        "labels": np.int32([[5, -1, -1, 6], [-1, 7, -1, -1]]),
        "area": np.int32([[4, 0, 0, 10], [0, 4, 0, 0]]),
        "image_id": np.int32([8, 9]),
    }
    layer = layers.MaxNumBoundingBoxes(2, bounding_box_format=box_format)
    sample = {"images": np.zeros((2, 8, 8, 1), "uint8"), "bounding_boxes": boxes}
    output = mapped(layer, sample)["bounding_boxes"]
    assert_array_equal(output.pop("boxes"), [[one, other], [PADDING[0], one]])
    assert {key: x.tolist() for key, x in output.items()} == {
        "labels": [[5, 6], [-1, 7]],
        "area": [[4, 10], [0, 4]],
        "image_id": [8, 9],
    }


@pytest.mark.core
@pytest.mark.parametrize(
    ("labels", "filler"),
    [(np.uint8([255, 7]), -1), (np.eye(2), [-1, -1]), (np.array([b"a", b"b"]), b"")],
)
def test_padding_is_no_class(labels, filler):
    boxes = {"boxes": np.float32([[1, 1, 3, 3]] * 2), "labels": labels, "area": [4, 4]}
    samples = Dataset.range(1, 3).map(
        lambda count: {
            "images": tf.zeros((8, 8, 1)),
            "bounding_boxes": {k: tf.constant(x)[:count] for k, x in boxes.items()},
        }
    )
    for batches in (
        samples.map(layers.MaxNumBoundingBoxes(2, **XYXY)).batch(2),
        samples.ragged_batch(2).map(layers.RandomBrightness(0.1, **XYXY)),
    ):
        output = next(batches.as_numpy_iterator())["bounding_boxes"]
        expected = [[labels[0].tolist(), filler], labels.tolist()]
        assert output["labels"].tolist() == expected
        assert output["area"].tolist() == [[4, 0], [4, 4]]


@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_mixing_keeps_the_other_entries_of_boxes(batch_shape):
    ids = np.broadcast_to(np.int32([5, 6]), (*batch_shape, 2))
    boxes = {
        "boxes": np.broadcast_to(np.float32([1, 1, 3, 3]), (*ids.shape, 4)),
        "labels": ids,
        "box_instance": ids,
        "image_id": np.ones(batch_shape),
    }
    sample = {"images": np.zeros((*batch_shape, 8, 8, 1)), "bounding_boxes": boxes}
    output = mapped(layers.MixUp(**XYXY), sample)["bounding_boxes"]
    assert_array_equal(output["box_instance"], np.tile(ids, 2), strict=True)
    assert_array_equal(output["image_id"], boxes["image_id"], strict=True)


@pytest.mark.core
def test_masks_with_their_instances_first_are_refused():
    sample = {"images": np.zeros((6, 7, 3)), "segmentation_masks": np.ones((2, 6, 7))}
    with pytest.raises(ValueError, match="instances must be channels"):
        mapped(layers.RandomFlip(), sample)
    unknown = datasets([sample], "unknown sizes", "channels_last")
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be channels"):
        unknown.map(layers.Resizing(4, 4)).get_single_element()
