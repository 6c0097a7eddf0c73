"""A setting that changes during training is followed, or `fit` refuses to go on."""

import random

import keras
import numpy as np
import pytest
from helpers import Dataset
from keras import layers, ops

from keras_tfdata_patch import explain, set_epoch

pytestmark = pytest.mark.core
ONES = np.ones((4000, 1), "float32")


def losses(dataset, epochs=2, validation_data=None, **hooks):
    """The mean absolute value that `fit` is fed in each epoch."""
    model = keras.Sequential(
        [layers.Dense(1, use_bias=False, kernel_initializer="ones")]
    )
    model.compile(keras.optimizers.SGD(0.0), "mae")
    given = {"epochs": epochs, "validation_data": validation_data, "shuffle": False}
    callbacks = [keras.callbacks.LambdaCallback(**hooks)]
    return model.fit(dataset, callbacks=callbacks, verbose=0, **given).history["loss"]


def through(layer):
    return Dataset.from_tensors(ONES).map(lambda x: (layer(x, training=True), 0 * x))


@pytest.mark.parametrize("is_validation", [False, True])
def test_fit_raises_if_a_callback_changes_what_a_pipeline_has_read(is_validation):
    drop = layers.Dropout(0.1, name="drop")
    datasets = [through(drop), through(layers.Identity())]
    training, validation = datasets[::-1] if is_validation else datasets
    with pytest.raises(RuntimeError, match=r"`rate` of layer 'drop'.*`keras.Variable`"):
        losses(
            training, 2, validation, on_epoch_end=lambda *_: setattr(drop, "rate", 0.5)
        )


def test_training_in_stages_is_the_cure_that_always_works():
    scale = layers.Rescaling(1.0)
    first = through(scale)
    assert losses(first, 1, on_epoch_end=lambda *_: setattr(scale, "scale", 2.0)) == [1]
    assert losses(through(scale), 1) + losses(first, 1) == [2, 1]


@pytest.mark.parametrize(
    ("make", "spread"), [(layers.Dropout, 1.0), (layers.GaussianNoise, 0.5)]
)
def test_noise_follows_a_variable_that_starts_at_zero(make, spread):
    amount = keras.Variable(0.0, trainable=False)
    dataset = through(make(amount, seed=0))
    assert dataset.get_single_element()[0].numpy().std() == 0
    amount.assign(0.5)
    assert dataset.get_single_element()[0].numpy().std() == pytest.approx(
        spread, abs=0.03
    )


def test_other_layers_name_a_cure_that_works():
    rate = keras.Variable(0.1, trainable=False)
    stage = keras.Variable(0, dtype="int32", trainable=False)
    with pytest.raises(TypeError, match=r"as its `rate`.*keras.ops.switch"):
        through(layers.AlphaDropout(rate))
    choices = [layers.Rescaling(2.0), layers.Rescaling(3.0)]
    dataset = Dataset.from_tensors([1.0]).map(lambda x: ops.switch(stage, choices, x))
    stage.assign(1)
    assert dataset.get_single_element() == 3


def test_explain_finds_a_draw_of_pythons_but_not_the_seed_of_a_new_layer():
    def report(fn):
        return str(explain(Dataset.from_tensors(ONES).map(fn)))

    assert "Python's `random` drew" in report(lambda x: x * random.uniform(1, 2))
    assert "Python's `random` drew" not in report(lambda x: layers.Dense(1)(x))


def test_fit_goes_on_after_the_epochs_that_a_loop_has_used():
    dataset = through(layers.GaussianNoise(0.5, seed=0))
    set_epoch(dataset, 5)
    by_loop = [np.abs(x).mean() for _ in range(3) for x, _ in dataset]
    set_epoch(dataset, 5)
    for _ in range(2):
        list(dataset)
    assert losses(dataset, 1) == pytest.approx(by_loop[2:], rel=1e-5)
