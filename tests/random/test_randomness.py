"""Draws are distinct, repeatable and well distributed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    NATIVE,
    Dataset,
    collect,
    count_distinct,
    foreign_only,
    start_seeded,
    to_numpy,
)
from keras import layers, ops
from numpy.testing import assert_array_equal
from scipy import stats

pytestmark = [pytest.mark.core, pytest.mark.once]
IMAGE = np.full((2, 2, 3), 100, "float32")


def draw(*_):
    """Four numbers, so that two rows are not equal by chance."""
    return keras.random.uniform((4,))


def coin(*_):
    return keras.random.uniform(()) < 0.5


def all_rows(dataset):
    return dataset.batch(10**6).get_single_element().numpy()


def test_200_000_parallel_elements_are_distinct():
    rows = all_rows(Dataset.range(200_000).map(draw, num_parallel_calls=8))
    assert count_distinct(rows) == 200_000


def in_fori_loop(_):
    return ops.fori_loop(
        0,
        3,
        lambda _, rows: ops.concatenate([rows[1:], draw()[None]]),
        ops.zeros((3, 4)),
    )


def in_while_loop(_):
    def step(i, rows):
        return i + 1, ops.concatenate([rows[1:], draw()[None]])

    return ops.while_loop(lambda i, _: i < 3, step, (0, ops.zeros((3, 4))))[1]


def in_nested_loops(_):
    rows = ops.map(lambda _: ops.map(draw, ops.zeros(3)), ops.zeros(3))
    return ops.reshape(rows, (9, 4))


def in_scan(_):
    return ops.scan(lambda carry, _: (carry, draw()), ops.zeros(4), ops.zeros(3))[1]


def in_tf_function(_):
    cached = tf.function(draw)
    return ops.stack([cached(), cached(), cached()])


def inner(_):
    return Dataset.range(3).map(draw)


THREE = Dataset.range(3)
experimental = tf.data.experimental
SOURCES = {
    "fori_loop": lambda: THREE.map(in_fori_loop).unbatch(),
    "while_loop": lambda: THREE.map(in_while_loop).unbatch(),
    "nested_loops": lambda: THREE.map(in_nested_loops).unbatch(),
    "ops.scan": lambda: THREE.map(in_scan).unbatch(),
    "vectorized_map": lambda: THREE.map(
        lambda _: ops.vectorized_map(draw, ops.zeros(2))[1]
    ),
    "tf.function": lambda: THREE.map(in_tf_function).unbatch(),
    "repeat": lambda: THREE.map(draw).repeat(3),
    "two_maps": lambda: THREE.map(draw).concatenate(THREE.map(draw)),
    "flat_map": lambda: THREE.flat_map(inner),
    "inner_repeat": lambda: THREE.flat_map(lambda i: inner(i).repeat(2)),
    "two_levels": lambda: THREE.flat_map(lambda _: THREE.flat_map(inner)),
    "interleave": lambda: THREE.interleave(inner, 2, num_parallel_calls=2),
    "scan": lambda: THREE.scan(0, lambda state, _: (state, draw())),
    "map_and_batch": lambda: THREE.apply(experimental.map_and_batch(draw, 2)).unbatch(),
    "parallel_interleave": lambda: THREE.apply(
        experimental.parallel_interleave(inner, 2)
    ),
    "window_reduce": lambda: Dataset.range(6).group_by_window(
        lambda i: i % 2, lambda _, window: window.map(draw), 2
    ),
    "on_a_constant": lambda: THREE.map(
        lambda _: layers.GaussianNoise(1.0)(np.zeros(4, "float32"), training=True)
    ),
    "generator.next": lambda: THREE.map(
        lambda _: tf.random.stateless_normal((4,), keras.random.SeedGenerator(1).next())
    ),
    "initializer": lambda: THREE.map(
        lambda _: keras.initializers.RandomNormal(seed=keras.random.SeedGenerator())(
            [4]
        )
    ),
}


def two_epochs(make, seed):
    start_seeded(seed)
    dataset = make()
    return np.concatenate([collect(dataset), collect(dataset)])


@pytest.mark.parametrize("name", SOURCES)
def test_draws_are_distinct_and_repeatable(name):
    rows = two_epochs(SOURCES[name], seed=1)
    assert count_distinct(rows) == len(rows) >= 6
    assert_array_equal(rows, two_epochs(SOURCES[name], seed=1))


FORTY = Dataset.range(40)
DECISIONS = {
    "filter": lambda: FORTY.filter(coin),
    "take_while": lambda: FORTY.flat_map(lambda _: FORTY.take_while(coin)),
    "window_key": lambda: FORTY.group_by_window(
        lambda _: ops.cast(coin(), "int64"), lambda _, window: window, 4
    ),
    "loop": lambda: FORTY.map(
        lambda _: Dataset.range(3).reduce(0.0, lambda total, _: total + draw()[0])
    ),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_random_decisions_vary_and_repeat(name):
    def run():
        start_seeded(1)
        dataset = DECISIONS[name]()
        assert dataset.element_spec.shape == ()
        return [collect(dataset).tolist() for _ in range(2)]

    first, second = run()
    assert first != second and len(set(first)) > 2
    assert [first, second] == run()


def test_function_without_keys_says_that_it_is_not_repeatable():
    reducer = experimental.Reducer(lambda _: tf.zeros(4), draw, lambda row: row)
    with pytest.warns(UserWarning, match="no seed can repeat them"):
        dataset = THREE.apply(experimental.group_by_reducer(lambda i: i, reducer))
    assert count_distinct(collect(dataset)) == 3


@foreign_only
def test_plain_tf_function_draws_anew_at_each_call(tmp_path):
    module = tf.Module()
    module.draw = tf.function(draw, input_signature=[])
    assert count_distinct(np.stack([module.draw(), module.draw()])) == 2
    assert count_distinct(collect(THREE.map(lambda _: module.draw()))) == 3
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert count_distinct(np.stack([loaded.draw(), loaded.draw()])) == 2


def test_same_bits_at_any_parallelism_and_prefetch():
    def run(calls, buffer):
        layer = layers.RandomBrightness(0.3, seed=1)
        dataset = Dataset.from_tensors(IMAGE).repeat(3).map(layer, calls)
        dataset = dataset.repeat().prefetch(buffer)
        rows = []
        for _ in range(3):  # Each iterator is dropped, epochs ahead of its reader.
            iterator = iter(dataset)
            rows += [next(iterator).numpy() for _ in range(7)]
            del iterator
        return np.stack(rows)

    rows = run(None, 0)
    assert count_distinct(rows) == len(rows)
    assert_array_equal(rows, run(8, 50))


def test_equal_seeds_draw_alike_and_one_layer_twice_does_not():
    a, b = (layers.RandomBrightness(0.3, seed=7) for _ in range(2))
    dataset = Dataset.from_tensors(IMAGE).repeat(500)
    rows = all_rows(dataset.map(lambda x: ops.stack([a(x), b(x), a(x)]), 8))
    assert_array_equal(rows[:, 0], rows[:, 1])
    assert np.mean(rows[:, 0] == rows[:, 2]) < 0.01


def test_equal_seeds_draw_alike_in_separate_datasets_after_a_preview():
    images, masks = (
        Dataset.from_tensors(IMAGE).repeat(5).map(layers.RandomBrightness(0.3, seed=7))
        for _ in range(2)
    )
    next(iter(images))
    rows = collect(Dataset.zip(images, masks))
    assert_array_equal(rows[:, 0], rows[:, 1])


def test_seed_from_the_element():
    ids = np.array([1, 2, 1, 2**32 + 1])
    rows = collect(
        Dataset.from_tensor_slices(ids).map(
            lambda i: keras.random.uniform((4,), seed=ops.stack([i, 0 * i]))
        )
    )
    assert_array_equal(rows[0], rows[2])
    assert count_distinct(rows) == 3


def test_tracing_leaves_the_native_stream_alone():
    used, fresh = (keras.random.SeedGenerator(1) for _ in range(2))
    dataset = THREE.map(lambda _: keras.random.normal((), seed=used))
    if NATIVE != "tensorflow":  # There the state holds the epoch.
        collect(dataset)
    natively = [to_numpy(keras.random.normal((4,), seed=x)) for x in (used, fresh)]
    assert_array_equal(*natively)


@pytest.mark.parametrize(
    "source", [THREE, THREE.repeat(), THREE.filter(lambda i: i > 0)], ids=str
)
def test_cardinality_spec_and_options_are_unchanged(source):
    options = tf.data.Options()
    options.deterministic = False
    source = source.with_options(options)
    plain, keyed = source.map(lambda _: tf.zeros(4)), source.map(draw)
    assert keyed.cardinality() == plain.cardinality()
    assert (keyed.element_spec, keyed.options()) == (
        plain.element_spec,
        plain.options(),
    )


def test_function_that_draws_nothing_gets_no_stage():
    assert THREE.map(ops.square)._inputs() == [THREE]
    assert THREE.filter(lambda i: ops.greater(i, 0))._inputs() == [THREE]


def test_distributions_and_independence():
    a, b = keras.random.SeedGenerator(1), keras.random.SeedGenerator(2)

    def sites(_):
        uniform = [keras.random.uniform((), seed=seed) for seed in (a, a, b)]
        return ops.stack([*uniform, keras.random.normal((), seed=a)])

    rows = all_rows(Dataset.range(10_000).map(sites, 8).repeat(2))
    assert stats.kstest(rows[:, 0], "uniform").pvalue > 0.001
    assert stats.kstest(rows[:, 3], "norm").pvalue > 0.001
    pairs = {
        "neighbours": (rows[:-1:2, 0], rows[1::2, 0]),
        "epochs": (rows[:10_000, 0], rows[10_000:, 0]),
        "sites": (rows[:, 0], rows[:, 1]),
        "site and neighbour": (rows[1:, 0], rows[:-1, 1]),
        "seeds": (rows[:, 0], rows[:, 2]),
    }
    for name, pair in pairs.items():
        table, *_ = np.histogram2d(*pair, bins=8)
        assert stats.chi2_contingency(table).pvalue > 0.001, name
