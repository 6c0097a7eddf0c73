"""Ops take the narrow dtypes of real data."""

import keras
import numpy as np
import pytest
from fix_helpers import X, batched, op_named
from helpers import foreign_only, mapped
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core
PIXELS = np.uint8([[0, 200, 3, 255], [7, 1, 128, 9]])


def test_take_with_pixels_as_indices():
    table = np.arange(256, dtype="int32")[::-1].copy()
    assert_array_equal(mapped(lambda x: ops.take(table, x), PIXELS), table[PIXELS])


def test_a_negative_index_in_a_narrow_dtype_does_not_overflow():
    table = np.arange(70_000, dtype="int32")
    assert mapped(ops.take, (table, np.int16(-1))) == 69_999


def test_scatter_with_narrow_indices_and_updates():
    def scatter(at):
        factors = ops.cast(at[:, 0], "int32") + 2
        products = ops.scatter_update(np.ones(3, "float32"), at, factors)
        return ops.scatter(at, factors, (3,)), products

    assert_array_equal(mapped(scatter, np.uint8([[2], [0]])), [[2, 0, 4], [2, 1, 4]])


def test_in_top_k_of_narrow_targets_and_wide_scores():
    scores = np.float64([[0.1, 0.9], [0.8, 0.2]])
    actual = mapped(lambda *xs: ops.in_top_k(*xs, 1), (np.uint8([1, 1]), scores))
    assert_array_equal(actual, [True, False])


def test_hot_encodings_take_the_size_of_a_vocabulary():
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"])

    def encode(words):
        ids, size = lookup(words), lookup.vocabulary_size()
        return ops.one_hot(ids, size), ops.multi_hot(ids, size)

    one, multi = mapped(encode, ["a", "b"])
    assert (one.tolist(), multi.tolist()) == ([[0, 1, 0], [0, 0, 1]], [0, 1, 1])


@pytest.mark.parametrize(
    "fn",
    [
        ops.rfft,
        ops.sparsemax,
        ops.tanh_shrink,
        lambda x: ops.clip(x, 0.5, 99.5),
        lambda x: ops.psnr(x, x[::-1], 255),
        lambda x: ops.categorical_crossentropy(x, np.abs(X[:2])),
    ],
    ids=["rfft", "sparsemax", "tanh_shrink", "clip", "psnr", "crossentropy"],
)
def test_pixels_count_as_their_floats(fn):
    assert_array_equal(mapped(fn, PIXELS), mapped(fn, np.float32(PIXELS)), strict=True)


def test_sparsemax_in_half_precision():
    actual = mapped(ops.sparsemax, np.float16([0.5, 2, -3]))
    assert_array_equal(actual, np.float16([0, 1, 0]), strict=True)


def test_negative_pixels_wrap_around():
    assert_array_equal(mapped(ops.negative, PIXELS), -PIXELS, strict=True)


def test_clip_with_one_bound_keeps_the_dtype():
    actual = mapped(lambda x: ops.clip(x, None, 9), PIXELS)
    assert_allclose(actual, np.minimum(PIXELS, 9), strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_activations_of_integers(dtype):
    x = np.array([0, 1, 5], dtype)
    clipped, kept = mapped(lambda x: (ops.hard_tanh(x), ops.threshold(x, 1.5, -0.5)), x)
    assert_array_equal(clipped, np.array([0, 1, 1], dtype), strict=True)
    assert_array_equal(kept, [-0.5, -0.5, 5])


@foreign_only
@pytest.mark.parametrize(
    ("given", "expected"), [("uint8", "float32"), ("float16", "float16")]
)
def test_geomspace_follows_the_dtype_of_its_ends(given, expected):
    geomspace, ends = op_named("geomspace"), np.array([1, 100], given)
    actual = mapped(lambda x: geomspace(x[0], x[1], 3), ends)
    assert actual.dtype == expected
    assert_allclose(actual, [1, 10, 100], rtol=1e-5)


def test_a_fix_takes_a_variable():
    kernel = keras.Variable(X.T)
    assert_allclose(mapped(lambda x: ops.matmul(x, kernel), X), X @ X.T, atol=1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_convolution_promotes_its_inputs(dtype):
    halves = ops.full((2, 1, 1), 0.5, "float32")
    actual = mapped(lambda x: ops.conv(x[..., None], halves), PIXELS.astype(dtype))
    assert_allclose(actual[..., 0], PIXELS[:, 1:] / 2 + PIXELS[:, :-1] / 2)


@pytest.mark.parametrize("name", ["celu", "elu", "gelu", "log_sigmoid", "softplus"])
def test_smooth_activations_of_integers(name):
    op = getattr(ops, name)
    assert_array_equal(mapped(op, PIXELS), mapped(op, np.float32(PIXELS)), strict=True)


def test_average_pool_of_pixels():
    actual = mapped(lambda x: ops.average_pool(x[..., None], 2, 2), PIXELS)
    assert_array_equal(actual[..., 0], [[100, 129], [4, 68.5]])


def test_clip_with_crossed_bounds():
    assert_array_equal(mapped(lambda x: ops.clip(x, 1.0, -1.0), X), np.clip(X, 1, -1))


def test_psnr_of_an_unknown_size_against_a_constant():
    actual = batched(lambda x: ops.psnr(x, X + 0.1, 1.0), X)
    assert_allclose(actual, 20, rtol=1e-5)
