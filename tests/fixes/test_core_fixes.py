"""The fixes in `_fixes.core` give the right values."""

import numpy as np
import pytest
import tensorflow as tf
from fix_helpers import IMAGES, X, batched, without_sizes
from helpers import mapped
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core


def test_fori_loop_up_to_an_int64_element():
    def count(n):
        return ops.fori_loop(0, n, lambda i, total: total + 1.5, 0.0)

    assert mapped(count, np.int64(4)) == 6


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_with_outputs_unlike_its_carry(reverse):
    def step(total, row):
        return total + ops.sum(row), {"scaled": row * total, "positive": row > 0}

    total, rows = batched(lambda x: ops.scan(step, 1.0, x, reverse=reverse), X)

    order = slice(None, None, -1 if reverse else 1)
    before = (1 + np.cumsum(X.sum(1)[order]))[order] - X.sum(1)
    assert_allclose(total, 1 + X.sum(), rtol=1e-5)
    assert_allclose(rows["scaled"], X * before[:, None], atol=1e-5)
    assert_array_equal(rows["positive"], X > 0)


@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan_keeps_the_order_of_its_operands(reverse):
    matrices = IMAGES.reshape(-1, 2, 2)[:5]
    order = slice(None, None, -1 if reverse else 1)
    products = [matrices[order][0]]
    for matrix in matrices[order][1:]:
        products.append(products[-1] @ matrix)
    actual = batched(lambda x: ops.associative_scan(ops.matmul, x, reverse), matrices)
    assert_allclose(actual, products[order], rtol=1e-5)


@pytest.mark.parametrize("row", [1, -2])
def test_slice_update(row):
    patch, expected = np.ones((2, 2), "float32"), X.copy()
    expected[row:][:2, 1:3] = patch
    actual = batched(lambda x: ops.slice_update(x, (row, 1), patch), X)
    assert_array_equal(actual, expected)


def test_scan_of_no_rows():
    def running_sum(x):
        return ops.scan(lambda total, row: (total + row,) * 2, np.ones(4, "float32"), x)

    total, sums = mapped(running_sum, X[:0])
    assert (total.tolist(), sums.shape) == ([1] * 4, (0, 4))


@pytest.mark.parametrize("run", [mapped, without_sizes])
@pytest.mark.parametrize("count", [0, 2])
def test_map_over_the_boxes_of_an_image_that_may_have_none(run, count):
    def sizes(boxes):
        return ops.map(lambda box: box[2:] - box[:2], tf.ensure_shape(boxes, [None, 4]))

    actual = run(sizes, X[:count])
    assert_array_equal(actual, X[:count, 2:] - X[:count, :2], strict=True)


@pytest.mark.parametrize("updates", [7, [1.0, 2, 3, 4], [[5.0], [6.0]]])
def test_scatter_update_broadcasts_and_counts_from_the_end(updates):
    expected = X.copy()
    expected[[0, -1]] = updates
    actual = batched(lambda x: ops.scatter_update(x, [[0], [-1]], updates), X)
    assert_array_equal(actual, expected, strict=True)


def test_scatter_broadcasts_and_counts_from_the_end():
    actual = mapped(lambda i: ops.scatter(i, 1.5, (2, 2)), np.int8([[0, -1], [-1, 0]]))
    assert actual.tolist() == [[0, 1.5], [1.5, 0]]


def test_slice_counts_from_the_end():
    assert_array_equal(
        batched(lambda x: ops.slice(x, (-3, 1), (2, -1)), X), X[-3:-1, 1:]
    )
    assert_array_equal(mapped(lambda i: ops.slice(X, (0, i), (1, 2)), -2), X[:1, -2:])
