"""The fixes in `_fixes.math` give the right values."""

import keras
import numpy as np
import pytest
from fix_helpers import X, batched, op_named
from helpers import foreign_only, mapped
from keras import ops
from numpy.testing import assert_array_equal

pytestmark = pytest.mark.core


def test_view_as_complex_as_a_node():
    inputs = keras.Input((2,))
    model = keras.Model(inputs, op_named("view_as_complex")(inputs))
    assert_array_equal(batched(model, X[:, :2]), X[:, 0] + 1j * X[:, 1])


def test_sorted_segments_with_their_number():
    rows = np.float32([1, 2, 4]), np.int32([0, 0, 2])
    actual = mapped(lambda x, ids: ops.segment_sum(x, ids, 4, sorted=True), rows)
    assert actual.tolist() == [3, 0, 4, 0]


@foreign_only
@pytest.mark.parametrize("is_sorted", [False, True])
def test_the_maximum_of_an_empty_segment_is_minus_infinity(is_sorted):
    rows = np.float32([-1, -2, -np.inf]), np.int32([0, 0, 2])
    actual = mapped(lambda x, ids: ops.segment_max(x, ids, sorted=is_sorted), rows)
    assert actual.tolist() == [-1, -np.inf, -np.inf]
