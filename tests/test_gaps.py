"""Each closed gap gives the right value, by NumPy or SciPy where they have one."""

import keras
import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import tensorflow as tf
from helpers import Dataset, foreign_only, mapped, to_numpy
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core
X = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
IMAGES = np.random.default_rng(1).uniform(size=(3, 8, 6, 2)).astype("float32")


def batched(fn, *arrays):
    """What a map makes of arrays whose leading dimension it does not know."""
    batches = [Dataset.from_tensor_slices(x).batch(len(x)) for x in arrays]
    return to_numpy(Dataset.zip(*batches).map(fn).get_single_element())


def op_named(name):
    if not hasattr(ops, name):
        pytest.skip(f"Keras {keras.__version__} has no `{name}`")
    return getattr(ops, name)


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        assert_array_equal(one, other, strict=True)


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


@pytest.mark.parametrize("name", ["gcd", "lcm"])
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_gcd_and_lcm_broadcast(name, dtype):
    sign = 1 if dtype == "uint8" else -1
    a, b = np.array([[12], [0], [sign * 9]], dtype), np.array([18, 0, sign * 6], dtype)
    actual = batched(op_named(name), a, b)
    assert_array_equal(actual, getattr(np, name)(a, b), strict=True)


def test_gcd_refuses_floats():
    with pytest.raises(TypeError, match="must be integers"):
        batched(ops.gcd, X, X)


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


@foreign_only
def test_statistics_of_integers_are_not_rounded():
    pixels = np.uint8([[0, 200], [1, 255]])

    def standardize(x):
        mean, variance = ops.moments(x, [0])
        return mean, variance, ops.batch_normalization(x, mean, variance, -1, epsilon=0)

    expected = pixels.mean(0), pixels.var(0), [[-1, -1], [1, 1]]
    for one, other in zip(batched(standardize, pixels), expected, strict=True):
        assert_allclose(one, np.float32(other), rtol=1e-5, strict=True)


@foreign_only
@pytest.mark.parametrize("name", ["affine_transform", "perspective_transform"])
def test_blended_integers_are_rounded_to_the_nearest(name):
    image = np.tile(np.uint8([0, 1, 2, 2])[None, None, :, None], (1, 4, 1, 1))
    corners = np.float32([[[0, 0], [0, 3], [3, 0], [3, 3]]])
    three_quarters_left = {
        "affine_transform": [np.float32([[1, 0, 0.75, 0, 1, 0, 0, 0]])],
        "perspective_transform": [corners + np.float32([0.75, 0]), corners],
    }[name]
    actual = batched(lambda x: getattr(ops.image, name)(x, *three_quarters_left), image)
    assert_array_equal(actual[0, 1, :3, 0], np.uint8([1, 2, 2]), strict=True)


def of_unknown_length(sequences):
    """One batch, with a static size, in which the number of steps is unknown."""
    rows = Dataset.from_tensor_slices(sequences)
    return rows.map(
        lambda x: tf.compat.v1.placeholder_with_default(x, [None, *x.shape[1:]])
    ).batch(len(sequences), drop_remainder=True)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_time_distributed_runs_every_step(steps):
    videos = np.random.default_rng(0).normal(size=(2, steps, 3)).astype("float32")
    layer = keras.layers.TimeDistributed(keras.layers.Dense(4))
    actual = of_unknown_length(videos).map(layer).get_single_element()
    assert_allclose(actual, videos @ layer.layer.kernel.numpy(), atol=1e-6, strict=True)


def test_time_distributed_hands_on_the_mask_and_draws_for_each_step():
    class Noise(keras.Layer):
        def call(self, x, mask=None):
            return keras.random.uniform((2, 1)) * ops.cast(mask, "float32")[:, None]

    layer, mask = keras.layers.TimeDistributed(Noise()), np.eye(2, 5) == 0
    batch = of_unknown_length(np.ones((2, 5, 1), "float32"))
    actual = batch.map(lambda x: layer(x, mask=tf.constant(mask))).get_single_element()
    assert_array_equal(actual[..., 0] > 0, mask)
    assert len(np.unique(actual)) == mask.sum() + 1


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("wanted", [[3, 3, 8], []])
def test_isin(wanted, invert):
    ids, wanted = np.array([[1, 3], [8, 2]], "int32"), np.array(wanted, "int32")
    actual = batched(lambda x: ops.isin(x, wanted, invert=invert), ids)
    assert_array_equal(actual, np.isin(ids, wanted, invert=invert), strict=True)


def test_digitize_with_bins_from_the_element():
    bins = np.array([-1, X[0, 0], 1], "float32")
    assert_array_equal(batched(ops.digitize, X, bins), np.digitize(X, bins))


@foreign_only
def test_searchsorted_promotes_and_answers_in_int32():
    actual = batched(ops.searchsorted, np.array([-1, 0, 1], "int32"), X[:, 0])
    expected = np.searchsorted([-1, 0, 1], X[:, 0]).astype("int32")
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_bartlett_of_a_length_from_the_element(length):
    assert_allclose(mapped(ops.bartlett, length), np.bartlett(length), atol=1e-6)


def test_tri_of_a_size_from_the_element():
    assert_array_equal(mapped(lambda n: ops.tri(n, 4, k=-1), 3), np.tri(3, 4, -1))


def test_vectorize_broadcasts_and_follows_the_signature():
    assert_allclose(batched(lambda x: ops.vectorize(ops.add)(x, x[0]), X), X + X[0])

    def dots(x):
        return ops.vectorize(ops.dot, signature="(n),(n)->()")(x, x[0])

    actual = batched(dots, X)
    assert_allclose(actual, X @ X[0], rtol=1e-5)


def test_view_as_complex_as_a_node():
    inputs = keras.Input((2,))
    model = keras.Model(inputs, op_named("view_as_complex")(inputs))
    assert_array_equal(batched(model, X[:, :2]), X[:, 0] + 1j * X[:, 1])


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


@foreign_only
def test_lu_factor_returns_row_swaps():
    matrices = np.random.default_rng(0).normal(size=(6, 4, 4)).astype("float32")
    for matrix, lu, pivots in zip(
        matrices, *batched(ops.lu_factor, matrices), strict=True
    ):
        expected_lu, expected_pivots = scipy.linalg.lu_factor(matrix)
        assert_allclose(lu, expected_lu, atol=1e-5)
        assert_array_equal(pivots, expected_pivots)


def test_unfold():
    unfold = op_named("unfold")
    padded = np.pad(IMAGES, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), axis=(2, 3))
    windows = windows[:, :, ::2, ::2, ::2].transpose(0, 1, 4, 5, 2, 3)
    actual = batched(lambda x: unfold(x, 2, (2, 1), padding=1, stride=2), IMAGES)
    assert_array_equal(actual, windows.reshape(3, 8 * 2 * 2, -1))


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("mode", ["constant", "nearest", "wrap", "mirror", "reflect"])
def test_map_coordinates(mode, order):
    points = np.random.default_rng(0).uniform(-7, 11, (2, 60)).astype("float32")
    scipy_mode = f"grid-{mode}" if mode in ("constant", "wrap") else mode
    expected = scipy.ndimage.map_coordinates(X, points, None, order, scipy_mode, 9.0)
    actual = batched(
        lambda x: ops.image.map_coordinates(x, points, order, mode, 9.0), X
    )
    assert_allclose(actual, expected, atol=1e-5)


@foreign_only
@pytest.mark.parametrize(("interpolation", "order"), [("nearest", 0), ("bilinear", 1)])
def test_affine_transform_wraps_around(interpolation, order):
    transform = np.array([1, 0.2, 14.71, -0.1, 0.9, -3.43, 0, 0], "float32")

    def warp(x):
        return ops.image.affine_transform(x, transform, interpolation, "wrap")

    matrix = scipy.linalg.block_diag(1, [[0.9, -0.1], [0.2, 1]], 1)
    expected = scipy.ndimage.affine_transform(
        IMAGES, matrix, (0, -3.43, 14.71, 0), order=order, mode="grid-wrap"
    )
    assert_allclose(batched(warp, IMAGES), expected, atol=1e-5)
    assert_allclose(mapped(warp, IMAGES[0]), expected[0], atol=1e-5)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_elastic_transform_keeps_and_warps_every_image(data_format):
    # The images and channels differ by offsets, which a warp leaves alone.
    offsets = 10 * np.arange(6, dtype="float32").reshape(3, 1, 1, 2)
    images = IMAGES[:1, ..., :1] + offsets
    there, back = [(0, 1, 2, 3)] * 2
    if data_format == "channels_first":
        there, back = (0, 3, 1, 2), (0, 2, 3, 1)

    def warped(alpha):
        def warp(x):
            return ops.image.elastic_transform(x, alpha, 1.0, data_format=data_format)

        return batched(warp, images.transpose(there)).transpose(back)

    assert_allclose(warped(0.0), images, strict=True)
    patterns = warped(3.0) - offsets
    assert patterns.min() >= 0 and patterns.max() <= 1
    assert_allclose(patterns[..., 0], patterns[..., 1], atol=1e-4)
    assert np.abs(patterns[0] - patterns[1]).max() > 0.1


def test_fori_loop_up_to_an_int64_element():
    def count(n):
        return ops.fori_loop(0, n, lambda i, total: total + 1.5, 0.0)

    assert mapped(count, np.int64(4)) == 6


@foreign_only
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


@foreign_only
@pytest.mark.parametrize("row", [1, -2])
def test_slice_update(row):
    patch, expected = np.ones((2, 2), "float32"), X.copy()
    expected[row:][:2, 1:3] = patch
    actual = batched(lambda x: ops.slice_update(x, (row, 1), patch), X)
    assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("draw", "mean"),
    [
        (lambda n, two: keras.random.normal((n, 2), two, two), 2),
        (lambda n, two: keras.random.truncated_normal((n, 2), two, two), 2),
        (lambda n, two: keras.random.uniform((n, 2), two, 3 * two), 4),
        (lambda n, two: keras.random.gamma((n, 2), two), 2),
        (lambda n, two: keras.random.beta((n, 2), two, 3 * two), 0.25),
        (lambda n, two: keras.random.binomial((n, 2), 5 * two, 0.3), 3),
    ],
)
def test_draw_with_int64_sizes_and_parameters(draw, mean):
    values = mapped(draw, (np.int64(20_000), np.int64(2)))
    assert (values.shape, values.dtype) == ((20_000, 2), np.float32)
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


@pytest.mark.parametrize("axis", [1, -1, (0, 1)])
def test_roll_by_a_tensor(axis):
    def roll(x):
        return ops.roll(x, ops.shape(x)[0] - 2, axis)

    assert_array_equal(batched(roll, X), np.roll(X, 3, axis))


def test_built_in_layer_wraps_as_it_does_without_the_import():
    layer = keras.layers.RandomTranslation((0, 0), (0.25, 0.25), fill_mode="wrap")
    expected = tf.raw_ops.ImageProjectiveTransformV3(
        images=IMAGES,
        transforms=[[1, 0, -1.5, 0, 1, 0, 0, 0]],
        output_shape=(8, 6),
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="WRAP",
    )
    assert_allclose(mapped(layer, IMAGES), expected, atol=1e-6)
