"""Sizes and counts may be unknown, or come from the element."""

import numpy as np
import pytest
from fix_helpers import X, assert_same, batched, op_named, without_sizes
from helpers import mapped
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("array_split", 3),
        ("array_split", 7),
        ("split", [1, 3]),
        ("split", [-1]),
        ("vsplit", [2, 9]),
    ],
)
def test_split_of_an_unknown_batch(name, how):
    split = op_named(name)
    assert_same(batched(lambda x: tuple(split(x, how)), X), getattr(np, name)(X, how))


@pytest.mark.parametrize("axis", [1, -1, (0, 1)])
def test_roll_by_a_tensor(axis):
    def roll(x):
        return ops.roll(x, ops.shape(x)[0] - 2, axis)

    assert_array_equal(batched(roll, X), np.roll(X, 3, axis))


def test_tri_of_a_size_from_the_element():
    assert_array_equal(mapped(lambda n: ops.tri(n, 4, k=-1), 3), np.tri(3, 4, -1))


def test_split_beyond_a_static_size():
    assert_same(mapped(lambda x: tuple(ops.split(x, [2, 9])), X), np.split(X, [2, 9]))


@pytest.mark.parametrize("k", [-1, 0, 2, 5])
def test_rot90_by_a_count_from_the_element(k):
    assert_array_equal(mapped(ops.rot90, (X, np.int64(k))), np.rot90(X, k))


@pytest.mark.parametrize("k", [-2, 1])
@pytest.mark.parametrize("name", ["diag", "diagflat"])
def test_diagonal_matrix_of_an_unknown_size(name, k):
    actual = without_sizes(lambda x: getattr(ops, name)(x, k), X[0])
    assert_array_equal(actual, np.diag(X[0], k), strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_view_of_an_unknown_size(dtype):
    view = op_named("view")
    assert_array_equal(without_sizes(lambda x: view(x, dtype), X), X.view(dtype))


@pytest.mark.parametrize(
    ("count", "endpoint"), [(0, True), (1, True), (5, True), (4, False)]
)
@pytest.mark.parametrize("name", ["linspace", "logspace", "geomspace"])
def test_a_number_of_points_from_the_element(name, count, endpoint):
    space, ends = op_named(name), (np.float32([0.5, -2]), np.float32([2, -1]))
    actual = mapped(lambda n: space(*ends, n, endpoint), np.int64(count))
    expected = getattr(np, name)(*ends, count, endpoint, dtype="float32")
    assert_allclose(actual, expected, rtol=1e-5, strict=True)


def test_linspace_with_its_step():
    points, step = mapped(lambda n: ops.linspace(0, 10, n, retstep=True), 5)
    assert (points.tolist(), step) == ([0, 2.5, 5, 7.5, 10], 2.5)


@pytest.mark.parametrize("name", ["vstack", "hstack"])
@pytest.mark.parametrize("x", [X, X[0], np.array(X[0, 0])], ids=np.ndim)
def test_stacking_adds_the_axes_that_are_missing(name, x):
    actual = without_sizes(lambda x: getattr(ops, name)([x, -x]), x)
    assert_array_equal(actual, getattr(np, name)([x, -x]), strict=True)
