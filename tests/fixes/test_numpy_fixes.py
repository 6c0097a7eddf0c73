"""The fixes in `_fixes.numpy` give the right values."""

import numpy as np
import pytest
from fix_helpers import X, batched, op_named
from helpers import foreign_only, mapped, to_numpy
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core


@pytest.mark.parametrize("name", ["gcd", "lcm"])
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_gcd_and_lcm_broadcast(name, dtype):
    sign = 1 if dtype == "uint8" else -1
    a, b = np.array([[12], [0], [sign * 9]], dtype), np.array([18, 0, sign * 6], dtype)
    actual = batched(op_named(name), a, b)
    assert_array_equal(actual, getattr(np, name)(a, b), strict=True)


def test_gcd_refuses_floats():
    with pytest.raises(TypeError, match="must be integers"):
        batched(op_named("gcd"), X, X)


@pytest.mark.parametrize("name", ["isfinite", "isinf", "isnan"])
def test_special_values_among_integers(name):
    ids = np.array([[1, 2**62], [0, -3]])
    assert_array_equal(
        batched(op_named(name), ids), getattr(np, name)(ids), strict=True
    )


@foreign_only
def test_select_of_integers_with_a_float_default():
    ids = np.int32([1, 2, 3])
    actual = batched(lambda x: ops.select([x > 2, x > 1], [x, -x], 0.5), ids)
    assert_array_equal(actual, np.float32([0.5, -2, 3]), strict=True)


@foreign_only
def test_sum_of_uint8_has_the_native_dtype():
    pixels = np.uint8([200, 100])
    assert_array_equal(batched(ops.sum, pixels), to_numpy(ops.sum(pixels)), strict=True)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("wanted", [[3, 3, 8], []])
def test_isin(wanted, invert):
    ids, wanted = np.array([[1, 3], [8, 2]], "int32"), np.array(wanted, "int32")
    isin = op_named("isin")
    actual = batched(lambda x: isin(x, wanted, invert=invert), ids)
    assert_array_equal(actual, np.isin(ids, wanted, invert=invert), strict=True)


def test_vectorize_broadcasts_and_follows_the_signature():
    assert_allclose(batched(lambda x: ops.vectorize(ops.add)(x, x[0]), X), X + X[0])

    def dots(x):
        return ops.vectorize(ops.dot, signature="(n),(n)->()")(x, x[0])

    actual = batched(dots, X)
    assert_allclose(actual, X @ X[0], rtol=1e-5)


@pytest.mark.parametrize("name", ["dot", "inner", "matmul", "vdot"])
def test_products_of_integers_are_exact(name):
    ids, weights = np.int32([[2**24 + 1, 3], [5, 7]]), np.int32([[1, 2], [0, 1]])
    actual = batched(getattr(ops, name), ids, weights)
    assert_array_equal(actual, getattr(np, name)(ids, weights), strict=True)


def test_inner_of_matrices_of_different_heights():
    assert_allclose(mapped(ops.inner, (X, X[:3])), np.inner(X, X[:3]), atol=1e-6)


def test_the_angle_of_a_nan_is_a_nan():
    actual = mapped(ops.angle, np.float32([1, np.nan, -1]))
    assert_allclose(actual, [0, np.nan, np.pi])


@pytest.mark.parametrize(("axis", "shape"), [(0, (5,)), (None, (5, 4)), (1, (5, 4))])
def test_average_of_an_unknown_size_with_constant_weights(axis, shape):
    weights = np.random.default_rng(0).uniform(size=shape).astype("float32")
    actual = batched(lambda x: ops.average(x, axis, weights), X)
    assert_allclose(actual, np.average(X, axis, weights), rtol=1e-5)
