"""Pooling takes unknown sizes, and does not hide a NaN."""

import numpy as np
import pytest
from fix_helpers import IMAGES, op_named, without_sizes
from helpers import foreign_only, mapped
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize(("name", "reduce"), [("average", np.mean), ("max", np.max)])
def test_adaptive_pooling_of_unknown_sizes(name, reduce, data_format):
    pool = op_named(f"adaptive_{name}_pool")
    rows, columns = [(0, 3), (2, 6), (5, 8)], [(0, 3), (3, 6)]
    expected = np.array(
        [[reduce(IMAGES[:, a:b, c:d], (1, 2)) for c, d in columns] for a, b in rows]
    ).transpose(2, 0, 1, 3)
    order = (0, 1, 2, 3) if data_format == "channels_last" else (0, 3, 1, 2)
    actual = without_sizes(
        lambda x: pool(x, (3, 2), data_format), IMAGES.transpose(order)
    )
    assert_allclose(actual, expected.transpose(order), rtol=1e-5, strict=True)


@foreign_only
def test_max_pool_keeps_a_nan():
    steps = np.float32([1, np.nan, 3, 2]).reshape(1, 4, 1)
    assert_array_equal(mapped(lambda x: ops.max_pool(x, 2), steps).ravel(), [np.nan, 3])


def test_max_pool_of_a_volume_of_pixels():
    volume = np.arange(248, 256, dtype="uint8").reshape(1, 2, 2, 2, 1)
    actual = mapped(lambda x: ops.max_pool(x, 2), volume)
    assert_array_equal(actual.ravel(), np.uint8([255]), strict=True)
