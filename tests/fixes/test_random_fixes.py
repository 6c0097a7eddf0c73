"""The fixes in `_fixes.random` give the right values."""

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from helpers import mapped
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("draw", "mean", "dtype"),
    [
        (lambda n, two: keras.random.normal((n, 2), two, two), 2, "float64"),
        (lambda n, two: keras.random.truncated_normal((n, 2), two, two), 2, "float64"),
        (lambda n, two: keras.random.uniform((n, 2), two, 3 * two), 4, "float64"),
        (lambda n, two: keras.random.gamma((n, 2), two), 2, "float32"),
        (lambda n, two: keras.random.beta((n, 2), two, 3 * two), 0.25, "float32"),
        (lambda n, two: keras.random.binomial((n, 2), 5 * two, 0.3), 3, "float32"),
    ],
)
def test_draw_with_int64_sizes_and_parameters(draw, mean, dtype):
    values = mapped(draw, (np.int64(20_000), np.int64(2)))
    assert (values.shape, values.dtype) == ((20_000, 2), dtype)
    assert_allclose(values.mean(), mean, rtol=0.03)


def test_randint_with_a_bound_for_each_column():
    values = mapped(lambda high: keras.random.randint((500, 2), 1, high), np.r_[3, 6])
    assert values.dtype == np.int32
    assert [set(column) for column in values.T] == [{1, 2}, {1, 2, 3, 4, 5}]


def test_dropout_at_a_rate_from_the_element():
    def drop(x, rate):
        return keras.random.dropout(x, rate, noise_shape=(None, 1))

    values = mapped(drop, (np.ones((20_000, 2), "float32"), 0.75))
    assert set(values.ravel()) == {0, 4}
    assert_array_equal(values[:, 0], values[:, 1])
    assert_allclose((values == 0).mean(), 0.75, atol=0.02)


@pytest.mark.parametrize("parameters", [(0.02, 0.02), (0.0005, 0.002), (2.0, 0.01)])
def test_beta_with_small_parameters(parameters):
    seed = keras.random.SeedGenerator(0)
    draws = mapped(lambda _: keras.random.beta((20_000,), *parameters, seed=seed), 0)
    edges = np.array([1e-30, 1e-6, 0.4, 0.6, 0.999])
    shares = (draws[:, None] < edges).mean(0)
    assert_allclose(shares, scipy.stats.beta.cdf(edges, *parameters), atol=0.012)


def test_beta_keeps_the_draws_that_were_right():
    def draws(seed):
        first, second = (
            tf.random.stateless_gamma([50], seed + offset, 0.5) for offset in (0, 12)
        )
        return keras.random.beta((50,), 0.5, 0.5, seed=seed), first / (first + second)

    assert_allclose(*mapped(draws, np.int32([1, 2])), rtol=1e-5)


def test_randint_between_equal_bounds():
    assert mapped(lambda n: keras.random.randint((2,), n, 3), 3).tolist() == [3, 3]


def test_categorical_of_infinite_logits():
    logits = np.float32([[-np.inf] * 3, [0, np.inf, 0], [-np.inf, -np.inf, 0]])
    actual = mapped(lambda x: keras.random.categorical(x, 4), logits)
    assert actual.tolist() == [[0] * 4, [1] * 4, [2] * 4]
