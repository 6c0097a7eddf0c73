"""Ops that releases before Keras 3.16 get wrong in a graph."""

import numpy as np
import pytest
from fix_helpers import X, assert_same, op_named, without_sizes
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core
HOLES = np.where(np.eye(5, 4) == 1, np.nan, X).astype("float32")


@pytest.mark.parametrize(
    ("name", "arrays"),
    [("kron", (X, X[0])), ("corrcoef", (X,)), ("corrcoef", (X[0],))],
)
def test_products(name, arrays):
    actual = without_sizes(op_named(name), *arrays)
    assert_allclose(actual, getattr(np, name)(*arrays), atol=1e-5)


def test_squeeze_an_axis_of_unknown_size():
    assert_array_equal(without_sizes(lambda x: ops.squeeze(x, 0), X[:1]), X[0])


def test_unravel_a_matrix_of_indices():
    indices = np.int32([[0, 5], [2, 4]])
    actual = without_sizes(lambda x: ops.unravel_index(x, (2, 3)), indices)
    assert_same(actual, np.int32(np.unravel_index(indices, (2, 3))))


@pytest.mark.parametrize("ends", [None, (1.0, 6.0), (20.0, 25.0)])
def test_histogram_counts_as_numpy_does(ends):
    values = np.float32([0, 2, 2, 6, 7.5, 10])
    actual = without_sizes(lambda x: ops.histogram(x, 5, ends), values)
    for got, expected in zip(actual, np.histogram(values, 5, ends), strict=True):
        assert_allclose(got, expected, rtol=1e-6)


def test_histogram_of_equal_values():
    ones = np.ones(3, "float32")
    counts, edges = without_sizes(lambda x: ops.histogram(x, 5), ones)
    assert_array_equal(counts, [0, 0, 3, 0, 0])
    assert_allclose(edges, np.linspace(0.5, 1.5, 6), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nanmedian", {"axis": 0}),
        ("nanmedian", {"keepdims": True}),
        ("nanquantile", {"q": [0.2, 0.9], "axis": -1, "keepdims": True}),
        ("nanpercentile", {"q": 30.0, "axis": (0, 1), "method": "midpoint"}),
    ],
)
def test_quantiles_that_skip_nans(name, options):
    op = op_named(name)
    actual = without_sizes(lambda x: op(x, **options), HOLES)
    expected = np.float32(getattr(np, name)(HOLES, **options))
    assert_allclose(actual, expected, rtol=1e-5, strict=True)
