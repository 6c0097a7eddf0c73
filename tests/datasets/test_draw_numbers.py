"""A draw's place is its place in the dataset, whatever else has been traced."""

import keras
import pytest
import tensorflow as tf
from drawing import are_distinct, drawer, draws, no_warning, noise
from helpers import Dataset

from keras_tfdata_patch import set_epoch
from keras_tfdata_patch._datasets import epochs, instances
from keras_tfdata_patch._datasets.stages import stage_of

pytestmark = pytest.mark.core
FOUR = Dataset.range(4)


def at_epoch(dataset, epoch):
    set_epoch(dataset, epoch)
    return draws(dataset)


def are_paired(dataset):
    rows = draws(dataset)
    return are_distinct(rows) and all(row[:3] == row[3:] for row in rows)


USES = {
    "map": lambda draw: FOUR.map(draw),
    "two_maps": lambda draw: FOUR.map(draw).map(lambda x: x + draw()),
    "nested": lambda draw: FOUR.flat_map(lambda _: FOUR.map(draw)),
    "branch": lambda draw: FOUR.map(lambda i: tf.cond(i > 1, draw, draw)),
}


@pytest.mark.parametrize("kind", [*USES, "tf.function"])
def test_preview_moves_no_epoch_that_is_chosen(kind):
    wrap = tf.function if kind == "tf.function" else lambda draw: draw
    make, draw = USES.get(kind, USES["two_maps"]), wrap(drawer())
    draws(make(draw), 1)
    assert at_epoch(make(draw), 0) == draws(make(wrap(drawer())))


def test_dataset_that_is_made_for_each_epoch_is_one_dataset():
    draw, whole = drawer(), noise(4)
    assert [at_epoch(FOUR.map(draw), i) for i in (2, 0)] == [
        at_epoch(whole, i) for i in (2, 0)
    ]


@pytest.mark.parametrize("stored", [False, True])
def test_views_by_one_generator_differ_and_can_be_revisited(stored):
    draw, other = drawer(), drawer(2)
    at_epoch(FOUR.map(other), 1)
    functions = [lambda _: (draw(), other())[0], draw, draw]
    views = [FOUR.map(fn).cache() if stored else FOUR.map(fn) for fn in functions]
    first = [at_epoch(view, 1) for view in views]
    assert are_distinct(*first) and first == [at_epoch(view, 1) for view in views]


def test_set_epoch_revisits_an_epoch_of_a_later_dataset():
    draw = drawer()
    earlier, dataset = draws(FOUR.map(draw)), FOUR.map(draw)
    first = draws(dataset)
    assert at_epoch(dataset, 0) == first != earlier


def test_twins_stay_paired_after_a_preview():
    image, mask = drawer(7), drawer(7)
    draws(FOUR.map(image), 1)
    with no_warning():
        assert are_paired(FOUR.map(lambda _: (image(), mask())))
        assert are_paired(Dataset.zip(FOUR.map(image), FOUR.map(mask)))
        assert are_paired(Dataset.zip(FOUR.map(image).cache(), FOUR.map(mask).cache()))


def test_twins_stay_paired_beside_a_shard():
    def host(index):
        images = Dataset.range(8).shard(2, index).map(drawer(7))
        return Dataset.zip(images, noise(4, seed=7))

    assert are_paired(host(1)) and are_distinct(draws(host(0)), draws(host(1)))


@pytest.mark.parametrize(
    ("cause", "step"), [("cache", Dataset.cache), ("shard", lambda x: x.shard(2, 0))]
)
def test_zipped_twins_that_cannot_draw_alike_are_refused(cause, step):
    with no_warning():
        assert are_paired(Dataset.zip(step(noise(4, 7)), step(noise(4, 7))))
        draws(Dataset.zip(step(noise(4, 7)), noise(4, 8)))
    with pytest.raises(ValueError, match=f"followed by a `{cause}`"):
        draws(Dataset.zip(step(noise(4, 7)), noise(4, 7)))


def test_one_seed_before_and_after_a_cache_is_only_reported():
    with pytest.warns(UserWarning, match="cannot draw alike"):
        assert are_distinct(draws(noise(4, 7).cache().map(drawer(7))))


def test_twins_that_were_parted_are_refused_in_a_tf_function():
    image, mask = drawer(7), drawer(7)
    FOUR.map(image)
    with pytest.raises(ValueError, match="Make it outside"):
        tf.function(lambda: FOUR.map(lambda _: (image(), mask())))()


def test_new_iterator_follows_a_generator_that_is_seeded_again():
    generator = keras.random.SeedGenerator(1)
    dataset = FOUR.map(lambda _: keras.random.uniform((3,), seed=generator))
    draws(dataset)
    generator.state.assign(keras.random.SeedGenerator(2).state.numpy())
    assert at_epoch(dataset, 0) == draws(noise(4, seed=2))


def test_native_draws_from_the_global_generator_move_no_pipeline():
    dataset = FOUR.map(lambda _: keras.random.uniform((3,)))
    first = draws(dataset)
    keras.random.uniform(())
    assert at_epoch(dataset, 0) == first


def test_doubling_a_dataset_adds_no_streams_and_repeats_no_draw():
    dataset = noise(2)
    for _ in range(6):
        dataset = dataset.concatenate(dataset)
    instance = instances.take(stage_of(dataset._variant_tensor), epochs.Epoch(0))
    assert len(instance.stream_uses) <= 8
    rows = draws(dataset)
    assert are_distinct(rows, draws(dataset)) and at_epoch(dataset, 0) == rows


RACES = {
    "repeats": lambda inner: (inner.repeat(2), lambda x: x),
    "shuffles": lambda inner: (inner.shuffle(2), lambda x: x),
    "is_repeated_inside": lambda inner: (inner, lambda x: x.batch(1).repeat(2)),
}


@pytest.mark.parametrize("kind", RACES)
def test_parallel_interleave_that_would_race_is_refused(kind):
    inner, use = RACES[kind](noise())
    with pytest.raises(ValueError, match="Thread timing would decide"):
        FOUR.interleave(lambda _: use(inner), num_parallel_calls=2)
    loose = FOUR.interleave(lambda _: use(inner), None, None, 2, deterministic=False)
    assert are_distinct(draws(loose))


def test_parallel_map_that_reads_a_drawing_dataset_is_refused():
    inner = noise(1)
    with pytest.raises(ValueError, match="Thread timing would decide"):
        FOUR.map(lambda _: inner.get_single_element(), num_parallel_calls=2)


def test_parallel_interleave_draws_as_the_sequential_one():
    def rows(calls):
        inner = noise(3).prefetch(2)
        return draws(Dataset.range(60).interleave(lambda _: inner.take(2), 8, 1, calls))

    assert rows(8) == rows(None)
