"""A NaN counts as the largest value, and a search loses no bits."""

import numpy as np
import pytest
from fix_helpers import X, assert_same, batched, op_named, without_sizes
from helpers import foreign_only, mapped
from keras import ops
from numpy.testing import assert_array_equal

pytestmark = pytest.mark.core
HOLES = np.float32([[3, np.nan, -np.inf, 1], [np.inf, -2, np.nan, 0], [2, 2, -1, 5]])


@pytest.mark.parametrize("axis", [0, -1, None])
@pytest.mark.parametrize("name", ["sort", "argsort", "argmax", "argmin"])
def test_order_with_nans(name, axis):
    options = {"kind": "stable"} if "sort" in name else {}
    actual = without_sizes(lambda x: getattr(ops, name)(x, axis=axis), HOLES)
    assert_array_equal(actual, getattr(np, name)(HOLES, axis=axis, **options))


@pytest.mark.parametrize("shape", [(12,), (3, 4), (3, 1, 4)])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_top_k_with_nans(dtype, shape):
    x = HOLES.astype(dtype).reshape(shape)
    values, indices = without_sizes(lambda x: tuple(ops.top_k(x, 2)), x)
    assert_array_equal(values, np.sort(x)[..., :-3:-1], strict=True)
    assert_array_equal(np.take_along_axis(x, indices, -1), values)


def test_unique_with_nans():
    unique, options = op_named("unique"), {"return_counts": True}
    actual = without_sizes(lambda x: unique(x, **options), HOLES)
    values, counts = np.unique(HOLES, equal_nan=False, **options)
    assert_same(actual, (values, counts.astype("int32")))


@foreign_only
@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_with_nans(side):
    edges, values = np.sort(HOLES, axis=None), np.float32([np.nan, 2, -0.0, np.inf])
    actual = without_sizes(lambda *xs: ops.searchsorted(*xs, side), edges, values)
    assert_array_equal(actual, np.searchsorted(edges, values, side))


def test_digitize_does_not_round_integer_bins():
    actual = mapped(lambda x: ops.digitize(x, [2**24 + 4]), np.int32([2**24 + 3]))
    assert_array_equal(actual, [0])


def test_digitize_nothing():
    assert mapped(ops.digitize, (X[:0], np.float32([0, 1]))).shape == (0, 4)


def test_digitize_with_bins_from_the_element():
    bins = np.array([-1, X[0, 0], 1], "float32")
    assert_array_equal(batched(ops.digitize, X, bins), np.digitize(X, bins))


@foreign_only
def test_searchsorted_promotes_and_answers_in_int32():
    actual = batched(ops.searchsorted, np.array([-1, 0, 1], "int32"), X[:, 0])
    expected = np.searchsorted([-1, 0, 1], X[:, 0]).astype("int32")
    assert_array_equal(actual, expected, strict=True)


def test_a_quantile_beside_an_infinity():
    def middles(x):
        return ops.median(x, 1), ops.quantile(x, [0.5], 1)[0]

    logarithms = np.float32([[-np.inf, 1, 2], [-np.inf, -np.inf, 0], [1, np.nan, 1]])
    for actual in without_sizes(middles, logarithms):
        assert_array_equal(actual, [1, -np.inf, np.nan])
