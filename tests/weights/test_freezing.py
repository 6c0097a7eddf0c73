"""A function that is frozen holds its weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import foreign_only, to_numpy
from keras import layers
from numpy.testing import assert_allclose
from tensorflow.python.framework.convert_to_constants import (
    convert_variables_to_constants_v2 as freeze,
)

pytestmark = [pytest.mark.core, foreign_only]
X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def run_lite(function):
    content = tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()
    interpreter = tf.lite.Interpreter(model_content=content)
    interpreter.allocate_tensors()
    (given,) = interpreter.get_input_details()
    interpreter.set_tensor(given["index"], X)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def run_frozen(function):
    return freeze(function)(tf.constant(X))[0]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("run", [run_lite, run_frozen])
def test_frozen_function_has_the_weights_of_that_moment(run, nested):
    norm, offset = layers.Normalization(), tf.Variable(1.0)
    model = keras.Sequential([keras.Input((4,)), norm, layers.Dense(64)])
    call = tf.function(lambda x: model(x)) if nested else model
    function = tf.function(lambda x: call(x) + offset).get_concrete_function(X)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    norm.adapt(X)
    assert_allclose(run(function), to_numpy(model(X)) + 1, atol=1e-5)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    assert_allclose(function(X), to_numpy(model(X)) + 1, atol=1e-5)


def test_function_that_draws_is_not_frozen():
    dropout = layers.Dropout(0.5)
    function = tf.function(lambda x: dropout(x, training=True))
    with pytest.raises(ValueError, match="training=False"):
        freeze(function.get_concrete_function(X))
