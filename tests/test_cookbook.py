"""Each recipe of docs/cookbook.md, run from the page, does what the page says."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pages
import pytest
import tensorflow as tf
from helpers import (
    ROOT,
    Dataset,
    collect,
    count_distinct,
    foreign_only,
    only_on,
    run_python,
    start_seeded,
)
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

SECTIONS = pages.sections_of((ROOT / "docs" / "cookbook.md").read_text())
HEADINGS = []


def recipe_under(heading):
    """Gives a test the recipe, run with the page's imports and nothing else."""
    HEADINGS.append(heading)
    return pytest.mark.parametrize("recipe", [heading], indirect=True, ids=[""])


@pytest.fixture
def recipe(request, tmp_path):
    start_seeded(0)
    return pages.run(SECTIONS[""] + SECTIONS[request.param], tmp_path)


def copies(element, count):
    """With sizes that are unknown when a function is traced, as those of files."""

    def hide(x):
        x = tf.convert_to_tensor(x)
        return tf.compat.v1.placeholder_with_default(x, [None] * x.shape.rank)

    copied = Dataset.from_tensors(element).repeat(count)
    return copied.map(lambda *parts: tf.nest.map_structure(hide, parts))


def columns_of(dataset):
    return map(np.concatenate, zip(*dataset.as_numpy_iterator(), strict=True))


@pytest.mark.once
def test_every_recipe_is_tested():
    assert {"", "Whole programs", *HEADINGS} == set(SECTIONS)


@recipe_under("Random resized crop")
def test_crops_cover_the_ranges_of_area_shape_and_place(recipe):
    assert recipe.dataset.get_single_element().shape == (2, 224, 224, 3)

    # Each pixel holds its own position, so the corners of a crop give its window.
    image = np.indices((60, 64), "uint8").transpose(1, 2, 0)
    crop = lambda x: recipe.random_resized_crop(x, size=(64, 64))  # noqa: E731
    crops = collect(copies(image, 400).map(crop))
    first, last = crops[:, 0, 0], crops[:, -1, -1]
    h, w = (last - first + 1).T
    area, aspect = h * w / (60 * 64), w / h
    assert 0.07 < area.min() < 0.1 and 0.9 < area.max() <= 1
    assert 0.7 < aspect.min() < 0.8 and 1.28 < aspect.max() < 1.42
    assert np.median(area) == pytest.approx(0.54, abs=0.07)
    is_small = area < 0.5
    assert first[is_small].min(axis=0).tolist() == [0, 0]
    assert last[is_small].max(axis=0).tolist() == [59, 63]

    dot = np.full((1, 1, 3), 7, "uint8")
    assert np.all(collect(copies(dot, 8).map(crop)) == 7)


@recipe_under("A layer with a probability, or one of several")
def test_branches_are_chosen_at_their_rates_and_draw_anew(recipe):
    epochs = np.concatenate([*recipe.dataset, *recipe.dataset])
    assert count_distinct(epochs) == 16

    image = recipe.images[0].astype("float32")
    rotated = collect(copies(image, 500).map(recipe.rotate))
    changed = rotated[np.any(rotated != image, axis=(1, 2, 3))]
    assert len(changed) / 500 == pytest.approx(0.3, abs=0.06)
    assert count_distinct(changed) == len(changed)

    add = [layers.Rescaling(1.0, offset) for offset in (1.0, 2.0, 3.0)]
    nested = recipe.sometimes(recipe.one_of(*add), 0.6)
    added = collect(copies(np.float32([0]), 2000).map(nested)).astype(int)
    assert_allclose(np.bincount(added[:, 0]) / 2000, [0.4, 0.2, 0.2, 0.2], atol=0.04)


@recipe_under("A layer with a probability, or one of several")
def test_a_branch_that_is_not_drawn_does_not_run(recipe):
    calls = tf.Variable(0.0)
    count = lambda x: x + calls.assign_add(1.0)  # noqa: E731
    rarely = recipe.sometimes(recipe.one_of(count, ops.copy), 0.5)
    results = collect(Dataset.from_tensors(0.0).repeat(100).map(rarely))
    assert 10 < calls.numpy() == np.count_nonzero(results) < 40


@recipe_under("Ragged boxes")
def test_boxes_stay_on_their_objects(recipe):
    _, boxes, labels = columns_of(recipe.dataset)
    assert boxes.shape == (3, 8, 4)
    assert np.all(labels[1] == -1) and np.all(boxes[labels == -1] == 0)

    # The object with label n is painted in channel n.
    image = np.zeros((64, 64, 3), "uint8")
    boxes = np.float32([[2, 4, 12, 20], [30, 30, 50, 44]])
    for label, (left, top, right, bottom) in enumerate(boxes.astype(int)):
        image[top:bottom, left:right, label] = 255
    samples = copies((image, boxes, np.int32([0, 1])), 100).map(recipe.augment)
    dropped = 0
    for image, boxes, labels in samples.as_numpy_iterator():
        for box, label in zip(boxes, labels, strict=True):
            y, x = np.nonzero(image[..., label])
            assert_allclose(box, [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=1)
        for label in {0, 1} - set(labels):
            y, x = np.nonzero(image[..., label])
            assert min(len(set(x)), len(set(y))) <= 1
            dropped += 1
    assert dropped > 10


@recipe_under("Keypoints")
def test_keypoints_stay_on_their_pixels_and_on_their_side(recipe):
    image, points = np.zeros((48, 64, 1), "uint8"), recipe.face[1] + np.float32([6, 0])
    image[27:29, 37:39] = 255  # The nose.
    images, moved = map(
        np.stack, zip(*copies((image, points), 40).map(recipe.augment), strict=True)
    )
    y, x = np.unravel_index(images.reshape(40, -1).argmax(1), (48, 64))
    assert_allclose(moved[:, 0], np.stack([x, y], 1) + 0.5, atol=1.1)
    assert 10 < np.sum(x < 32) < 30
    assert np.all(moved[:, 1, 0] > moved[:, 2, 0])


@recipe_under("3-D volumes")
def test_patches_are_whole_and_aligned_with_their_masks(recipe):
    scans, masks = columns_of(recipe.dataset)
    assert (scans.shape, masks.dtype) == ((2, 16, 16, 16, 1), "uint8")

    positions = np.indices((18, 16, 20), "int32").transpose(1, 2, 3, 0)
    scan = np.random.default_rng(0).random((18, 16, 20, 1), "float32")
    patches = copies((scan, positions), 100).map(recipe.random_patch)
    scans, positions = columns_of(patches.batch(100))
    for patch, where in zip(scans, positions, strict=True):
        source = scan[tuple(np.moveaxis(where, -1, 0))]
        assert_allclose(patch, (source - source.mean()) / source.std(), atol=1e-4)
    first, last = positions[:, 0, 0, 0], positions[:, -1, -1, -1]
    assert np.all(abs(last - first) == 15)
    assert count_distinct(last > first) == 8
    assert count_distinct(np.minimum(first, last)) == 3 * 1 * 5


@recipe_under("SpecAugment")
def test_each_clip_loses_its_own_whole_bands(recipe):
    assert next(iter(recipe.dataset)).shape == (4, 40, 63)

    clean = np.random.default_rng(0).normal(size=(200, 40, 63)).astype("float32")
    (masked,) = collect(copies(clean, 1).map(recipe.spec_augment))
    blank = masked != clean
    bins, frames = blank.all(axis=2), blank.all(axis=1)
    assert_array_equal(blank, bins[:, :, None] | frames[:, None, :])
    means = np.broadcast_to(clean.mean(axis=(1, 2), keepdims=True), clean.shape)
    assert_allclose(masked[blank], means[blank], atol=1e-6)
    assert count_distinct(blank) == 200
    for bands, widest in [(bins, 8), (frames, 10)]:
        assert 1.5 * widest < bands.sum(axis=1).max() <= 2 * widest
        assert bands.any(axis=0).all()


@recipe_under("Masked tokens")
def test_tokens_are_masked_at_berts_rates(recipe):
    vocabulary = recipe.tokenize.get_vocabulary()
    assert vocabulary.index("[MASK]") == recipe.MASK == recipe.FIRST_WORD - 1
    words = len(vocabulary) - recipe.FIRST_WORD

    inputs, targets, weights = columns_of(recipe.dataset.repeat(1000))
    assert_array_equal(targets, np.tile(targets[:3], (1000, 1)))
    assert " ".join(vocabulary[i] for i in targets[1] if i) == "a dog barked"
    chosen = weights == 1
    assert_array_equal(inputs[~chosen], targets[~chosen])
    assert not chosen[targets == 0].any()
    assert chosen[targets > 0].mean() == pytest.approx(0.15, abs=0.01)
    inputs, targets = inputs[chosen], targets[chosen]
    assert np.mean(inputs == recipe.MASK) == pytest.approx(0.8, abs=0.03)
    assert np.mean(inputs == targets) == pytest.approx(0.1 + 0.1 / words, abs=0.03)
    others = inputs[(inputs != targets) & (inputs != recipe.MASK)]
    assert set(others) == set(range(recipe.FIRST_WORD, len(vocabulary)))


@foreign_only
@recipe_under("Custom training loops")
def test_a_loop_learns_and_resumes_exactly(recipe):
    model = recipe.model
    assert collect(recipe.errors).mean() < 0.05  # It was traced before training.

    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    assert collect(recipe.errors).mean() > 1
    recipe.train([0])
    saved = model.get_weights()
    recipe.train([1])
    unbroken = model.get_weights()

    for epoch, is_same in [(1, True), (0, False)]:
        model.set_weights(saved)
        recipe.train([epoch])
        assert np.array_equal(model.get_weights()[0], unbroken[0]) == is_same


@only_on("torch")
@recipe_under("Custom training loops")
def test_a_running_iterator_sees_the_updated_teacher(recipe):
    teacher = keras.models.clone_model(recipe.model)
    ones = np.ones((1, 4), "float32")
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    outputs = Dataset.from_tensors(ones).repeat().map(teacher).with_options(options)
    seen = []
    for output in outputs.take(5):
        assert_allclose(output, ops.convert_to_numpy(teacher(ones)), rtol=1e-5)
        seen.append(output)
        recipe.update_teacher(teacher, momentum=0.5)
    assert count_distinct(np.stack(seen)) == 5


@recipe_under("Moving existing code")
def test_moved_code_standardizes_and_adds_noise(recipe):
    standardized = np.concatenate(collect(recipe.standardized))
    assert_allclose(standardized.mean((1, 2)), 0, atol=1e-6)
    assert np.concatenate(collect(recipe.augmented)).std() > 2 * standardized.std()


@recipe_under("Several hosts")
def test_hosts_share_the_examples_and_no_draws(recipe):
    def read(host):
        examples = 10 * np.arange(31, dtype="float32")
        return collect(recipe.make_dataset(examples, host, hosts=2))

    both = np.stack([read(0), read(1)])
    examples = np.round(both / 10)
    assert count_distinct(examples.ravel()) == both.size == 24
    noise = both - 10 * examples
    assert np.all(abs(noise[0] - noise[1]) > 1e-4)
    assert_array_equal(read(1), both[1])


HOST = """
import json, pathlib, sys, jax
rank, address, folder = int(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
sys.path.insert(0, "tests")
import keras, numpy as np, pages

recipe = pages.run(sys.argv[4], folder)
examples = np.arange(16, dtype="float32")[:, None]

def mean_in_fit(dataset, **options):
    with keras.distribution.DataParallel(**options).scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        mean_target = keras.metrics.MeanMetricWrapper(lambda y, _: y, name="mean")
        model.compile("sgd", "mse", metrics=[mean_target])
        history = model.fit(dataset.map(lambda x: (0 * x, x)), shuffle=False, verbose=0)
    return history.history["mean"][0]

whole = recipe.make_dataset(examples, 0, 1)
own = recipe.make_dataset(examples, jax.process_index(), jax.process_count())
print(json.dumps([mean_in_fit(whole), mean_in_fit(own, auto_shard_dataset=False)]))
"""


@only_on("jax")
@pytest.mark.slow
def test_data_parallel_trains_on_all_examples_with_and_without_shard(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def run_host(rank):
        (folder := tmp_path / str(rank)).mkdir()
        recipe = SECTIONS[""] + SECTIONS["Several hosts"]
        output = run_python(HOST, rank, address, folder, recipe).stdout
        return json.loads(output.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        one, two = pool.map(run_host, range(2))
    assert one == two
    assert_allclose(one, 7.5, atol=0.1)  # One shard alone has a mean of 7 or 8.
