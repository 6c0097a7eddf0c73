"""`pad` has NumPy's modes, at any width."""

import numpy as np
import pytest
from fix_helpers import X, without_sizes
from helpers import mapped
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core
MODES = "edge wrap reflect symmetric maximum minimum mean median linear_ramp".split()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("x", [X, np.uint8([[200, 7, 255]])], ids=["floats", "pixels"])
def test_mode_with_a_margin_wider_than_the_input(x, mode):
    widths = (2, 11), (9, 0)
    actual = without_sizes(lambda x: ops.pad(x, widths, mode), x)
    assert_allclose(actual, np.pad(x, widths, mode), atol=1e-6, strict=True)


@pytest.mark.parametrize(
    "widths", [2, (2,), (1, 3), ((1, 3),), np.int64([[0, 1], [2, 0]])]
)
def test_short_forms_of_the_widths_keep_the_static_shape(widths):
    expected = np.pad(X, widths, "edge")

    def pad(x):
        y = ops.pad(x, widths, "edge")
        assert y.shape == expected.shape
        return y

    assert_array_equal(mapped(pad, X), expected)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_widths_from_the_element(mode):
    actual = mapped(lambda x, n: ops.pad(x, [(0, n), (1, 0)], mode), (X, np.int64(6)))
    assert_array_equal(actual, np.pad(X, [(0, 6), (1, 0)], mode))


def test_a_constant_with_another_mode_is_refused():
    with pytest.raises(ValueError, match="constant_values"):
        mapped(lambda x: ops.pad(x, 1, "edge", constant_values=1), X)
