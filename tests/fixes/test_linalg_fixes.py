"""The fixes in `_fixes.linalg` give the right values."""

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import tensorflow as tf
from fix_helpers import X, batched
from helpers import mapped
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core


@pytest.mark.parametrize("b", [X[:, 0] ** 2, X[:, :2] ** 2], ids=["vector", "matrix"])
@pytest.mark.parametrize("a", [X, X[:, [0, 1, 1]]], ids=["full_rank", "deficient"])
def test_lstsq(a, b):
    expected = np.linalg.lstsq(a, b, rcond=1e-6)[0]
    assert_allclose(batched(ops.lstsq, a, b), expected, atol=1e-4)


def test_square_matrix_with_an_unknown_number_of_rows():
    a, b = X[:4], X[1:]
    assert_allclose(batched(ops.inv, a), np.linalg.inv(a), rtol=1e-3)
    actual = batched(lambda a: ops.solve(a, b), a)
    assert_allclose(actual, np.linalg.solve(a, b), rtol=1e-3)
    with pytest.raises(tf.errors.InvalidArgumentError, match="square"):
        batched(ops.inv, X)
    with pytest.raises(ValueError, match="square"):
        mapped(ops.inv, X)


def test_lu_factor_returns_row_swaps():
    matrices = np.random.default_rng(0).normal(size=(6, 4, 4)).astype("float32")
    for matrix, lu, pivots in zip(
        matrices, *batched(ops.lu_factor, matrices), strict=True
    ):
        expected_lu, expected_pivots = scipy.linalg.lu_factor(matrix)
        assert_allclose(lu, expected_lu, atol=1e-5)
        assert_array_equal(pivots, expected_pivots)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16"])
def test_narrow_matrices(dtype):
    def solve(a):
        return ops.det(a), ops.solve_triangular(a, a)

    determinant, identity = batched(solve, np.array([[2, 1], [0, 4]], dtype))
    assert_allclose(determinant, 8, rtol=1e-15)  # As in NumPy, int64 takes float64.
    assert_allclose(identity, np.eye(2))
