"""Seeded draws of TensorFlow, in functions that call Keras, and draws for rows."""

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from helpers import Dataset, collect, count_distinct, mapped
from keras import ops

from keras_tfdata_patch import set_epoch

pytestmark = pytest.mark.core
IMAGE = np.random.default_rng(0).random((16, 16, 3), "float32")


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def distorted_box():
    start, size, _ = tf.image.sample_distorted_bounding_box(
        [999, 999, 3], tf.zeros((1, 0, 4)), use_image_if_no_bounding_boxes=True
    )
    return tf.concat([start, size], 0)


DRAWS = {
    "uniform": lambda: tf.random.uniform((3,), 2, 5),
    "integers": lambda: tf.random.uniform((3,), 0, 2**40, tf.int64),
    "normal": lambda: tf.random.normal((3,), dtype=tf.float64),
    "truncated": lambda: tf.random.truncated_normal((3,)),
    "categorical": lambda: tf.random.categorical(tf.zeros((2, 99)), 5, tf.int32),
    "shuffle": lambda: tf.random.shuffle(tf.range(20)),
    "gamma": lambda: tf.random.gamma((2,), [1.0, 2.0, 3.0]),
    "poisson": lambda: tf.random.poisson((4,), [50.0, 90.0]),
    "dropout": lambda: tf.nn.dropout(tf.ones(64), 0.5),
    "brightness": lambda: tf.image.random_brightness(IMAGE, 0.5),
    "crop": lambda: tf.image.random_crop(tf.reshape(tf.range(10**5), (-1,)), (2,)),
    "box": distorted_box,
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_the_epoch_at_any_parallelism(name):
    def build(calls):
        keras.utils.set_random_seed(0)
        return Dataset.range(6).map(lambda i: (DRAWS[name](), ops.abs(i))[0], calls)

    dataset = build(None)
    assert (
        dataset.element_spec
        == Dataset.range(1).map(lambda _: DRAWS[name]()).element_spec
    )
    epochs = [collect(dataset), collect(dataset)]
    assert count_distinct(np.concatenate(epochs)) == 12
    set_epoch(resumed := build(4), 1)
    np.testing.assert_array_equal(collect(resumed), epochs[1])


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda: tf.random.uniform((2000,), 2, 5), scipy.stats.uniform(2, 3)),
        (lambda: tf.random.normal((2000,), 1, 3), scipy.stats.norm(1, 3)),
        (
            lambda: tf.random.gamma((2000,), [2, 7], 4)[:, 1],
            scipy.stats.gamma(7, 0, 0.25),
        ),
    ],
)
def test_distributions_stay(draw, distribution):
    sample = mapped(lambda x: ops.abs(x) * draw(), 1.0)
    assert scipy.stats.kstest(sample, distribution.cdf).pvalue > 0.001


def test_ops_with_one_seed_stay_paired_and_all_others_differ():
    def draws(i):
        first = [tf.random.uniform((), seed=1), tf.random.uniform(())]
        in_branch = tf.cond(ops.abs(i) >= 0, lambda: tf.random.uniform(()), lambda: 0.0)
        return tf.stack(
            [*first, tf.random.uniform(()), in_branch, tf.random.uniform((), seed=1)]
        )

    def one_more(x):
        return ops.append(x, tf.random.uniform((1,)))

    rows = collect(Dataset.range(5).map(draws, 4).map(one_more))
    np.testing.assert_array_equal(rows[:, 0], rows[:, 4])
    assert len(np.unique(rows)) == 5 * 5


def test_a_tf_function_that_was_traced_before_draws_anew():
    noise = tf.function(lambda: tf.random.uniform(()))
    plain = Dataset.range(3).map(lambda _: noise())
    dataset = Dataset.range(3).map(lambda _: ops.abs(noise()))
    assert len({*collect(dataset), *collect(dataset)}) == 6
    np.testing.assert_array_equal(collect(plain), collect(plain))  # As in TensorFlow.


def test_a_function_that_calls_no_keras_is_traced_once_and_keeps_its_numbers():
    traces = []
    dataset = Dataset.range(3).map(
        lambda _: (traces.append(1), tf.random.uniform((), seed=3))[1]
    )
    assert len(traces) == 1
    eager = [tf.random.uniform((), seed=3) for _ in range(3)]
    np.testing.assert_array_equal(collect(dataset), eager)


def test_a_seeded_op_without_a_stateless_twin_is_refused():
    def negatives(word):
        words = ops.reshape(word, (1, 1))
        return tf.random.log_uniform_candidate_sampler(words, 1, 4, True, 100)[0]

    with pytest.raises(ValueError, match="same numbers in every epoch"):
        Dataset.range(3).map(negatives)


@pytest.mark.parametrize("draw", [keras.random.uniform, tf.random.uniform])
def test_vectorized_map_draws_for_each_row(draw):
    def noise(rows):
        return ops.vectorized_map(
            lambda row: ops.vectorized_map(lambda x: x + draw(()), row), rows
        )

    batches = Dataset.from_tensors(np.zeros(3, "float32")).repeat(8).batch(4)
    assert len(np.unique(collect(batches.map(noise)))) == 24
