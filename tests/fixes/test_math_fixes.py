"""The fixes in `_fixes.math` give the right values."""

import keras
import pytest
from fix_helpers import X, batched, op_named
from numpy.testing import assert_array_equal

pytestmark = pytest.mark.core


def test_view_as_complex_as_a_node():
    inputs = keras.Input((2,))
    model = keras.Model(inputs, op_named("view_as_complex")(inputs))
    assert_array_equal(batched(model, X[:, :2]), X[:, 0] + 1j * X[:, 1])
