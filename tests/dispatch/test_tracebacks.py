"""An error points at the user's code."""

import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import mapped
from keras import ops

pytestmark = pytest.mark.core
ROWS = np.ones((2, 3), "float32")


class Mistaken(keras.Layer):
    def call(self, x):
        return ops.matmul(x, ops.ones((5, 5)))


def mistake(x):
    return x + ops.ones((5, 5))


def traceback_of(fn):
    with pytest.raises(ValueError) as caught:
        mapped(fn, ROWS)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("fn", [mistake, Mistaken()], ids=["function", "layer"])
def test_our_frames_are_hidden(fn):
    text = traceback_of(fn)
    assert "ops.ones((5, 5))" in text
    assert text.count("keras_tfdata_patch/_") <= 2


@pytest.mark.parametrize("switch", [keras.config, tf.debugging], ids=["keras", "tf"])
def test_either_switch_shows_them(switch):
    switch.disable_traceback_filtering()
    try:
        assert traceback_of(mistake).count("keras_tfdata_patch/_") > 10
    finally:
        switch.enable_traceback_filtering()


def test_error_in_an_element_names_the_function_and_the_layer():
    class Picker(keras.Layer):
        def call(self, x):
            return x[keras.random.randint((), 40, 41)]

    picker = Picker(name="my_picker")

    def pick_a_row(x):
        return picker(x)

    with pytest.raises(tf.errors.InvalidArgumentError, match="pick_a_row/my_picker"):
        mapped(pick_a_row, ROWS)


@pytest.mark.parametrize("depth", [3, 12])
def test_nested_layers_with_an_if_are_run_a_linear_number_of_times(depth):
    calls = []

    class Nested(keras.Layer):
        def __init__(self, depth):
            super().__init__()
            self.inner = Nested(depth - 1) if depth else None

        def call(self, x):
            if self.inner is None:
                calls.append(None)
                return x
            x = self.inner(x)
            return x + 1 if ops.sum(x) > 0 else x

    assert mapped(Nested(depth), np.float32([1])).tolist() == [depth + 1]
    assert len(calls) == depth + 1
