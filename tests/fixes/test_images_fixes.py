"""The fixes in `_fixes.images` give the right values."""

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
from fix_helpers import IMAGES, X, batched
from helpers import foreign_only, mapped, needs, to_numpy
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core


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


@pytest.mark.parametrize(("interpolation", "order"), [("nearest", 0), ("bilinear", 1)])
@pytest.mark.parametrize(("mode", "in_scipy"), [("wrap", "grid-wrap"), ("mirror",) * 2])
def test_affine_transform_beyond_the_edge(mode, in_scipy, interpolation, order):
    transform = np.array([1, 0.2, 14.71, -0.1, 0.9, -3.43, 0, 0], "float32")

    def warp(x):
        return ops.image.affine_transform(x, transform, interpolation, mode)

    matrix = scipy.linalg.block_diag(1, [[0.9, -0.1], [0.2, 1]], 1)
    expected = scipy.ndimage.affine_transform(
        IMAGES, matrix, (0, -3.43, 14.71, 0), order=order, mode=in_scipy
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


@pytest.mark.parametrize("mode", ["constant", "nearest", "wrap", "mirror", "reflect"])
@pytest.mark.parametrize("shift", [0.5, -0.5, 1.5])
def test_a_nearest_warp_by_half_a_pixel_keeps_every_column(mode, shift):
    row = np.arange(8, dtype="int32").reshape(1, 8, 1)
    transform = np.float32([1, 0, shift, 0, 1, 0, 0, 0])
    warped = mapped(
        lambda x: ops.image.affine_transform(x, transform, "nearest", mode), row
    )
    assert_array_equal(warped.ravel()[1:6], np.arange(1, 6) + shift + 0.5)


def test_map_coordinates_breaks_ties_as_the_eager_call_does():
    def sample(x):
        points = ops.array([[-1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997]])
        return ops.image.map_coordinates(x, points, 0, "wrap")

    row = np.arange(5, dtype="float32")
    expected = to_numpy(sample(ops.array(row)))
    assert_array_equal(mapped(sample, row), expected)
    assert_array_equal(batched(sample, row), expected)


@needs("ops.image.scale_and_translate")
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_scale_and_translate_leaves_the_outside_black(dtype):
    def move(x):
        scale, shift = np.float32([1, 1]), np.float32([0, 1])
        return ops.image.scale_and_translate(x, (1, 3), scale, shift, (0, 1), "linear")

    actual = mapped(move, np.array([[100, 101, 102]], dtype))
    assert_array_equal(actual, np.array([[0, 100, 101]], dtype), strict=True)
