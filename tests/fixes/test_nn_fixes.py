"""The fixes in `_fixes.nn` give the right values."""

import numpy as np
import pytest
from fix_helpers import IMAGES, batched, op_named
from helpers import foreign_only
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core


@foreign_only
def test_statistics_of_integers_are_not_rounded():
    pixels = np.uint8([[0, 200], [1, 255]])

    def standardize(x):
        mean, variance = ops.moments(x, [0])
        return mean, variance, ops.batch_normalization(x, mean, variance, -1, epsilon=0)

    expected = pixels.mean(0), pixels.var(0), [[-1, -1], [1, 1]]
    for one, other in zip(batched(standardize, pixels), expected, strict=True):
        assert_allclose(one, np.float32(other), rtol=1e-5, strict=True)


def test_unfold():
    unfold = op_named("unfold")
    padded = np.pad(IMAGES, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), axis=(2, 3))
    windows = windows[:, :, ::2, ::2, ::2].transpose(0, 1, 4, 5, 2, 3)
    actual = batched(lambda x: unfold(x, 2, (2, 1), padding=1, stride=2), IMAGES)
    assert_array_equal(actual, windows.reshape(3, 8 * 2 * 2, -1))
