"""`fit` tells a pipeline its epoch, so that a resumed run is the unbroken run."""

import keras
import pytest
import tensorflow as tf
from drawing import are_distinct, drawer, draws
from helpers import NATIVE, Dataset, only_on

from keras_tfdata_patch import set_epoch


def rows(seed=1, calls=None):
    draw = drawer(seed)
    return Dataset.range(2).map(lambda _: (draw()[None], tf.ones((1, 1))), calls)


def linear_model(rate=0.1):
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((3,)), dense])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def fit(model, dataset, **kwargs):
    return model.fit(dataset, verbose=0, shuffle=False, **kwargs).history


@pytest.fixture(scope="module")
def frozen():
    """A model whose losses depend on the draws alone."""
    return linear_model(rate=0.0)


@pytest.mark.core
@pytest.mark.parametrize("steps", [None, 2])
def test_initial_epoch_draws_what_the_unbroken_run_draws(frozen, steps):
    given = {"epochs": 4, "steps_per_epoch": steps, "validation_steps": steps}
    whole = fit(frozen, rows(), validation_data=rows(2), **given)
    rest = fit(frozen, rows(), validation_data=rows(2), initial_epoch=2, **given)
    assert are_distinct(whole["loss"], whole["val_loss"])
    assert rest == {name: values[2:] for name, values in whole.items()}


@pytest.mark.core
def test_previews_and_validation_leave_training_alone(frozen):
    dataset = rows(calls=2).prefetch(3)
    draws(dataset)
    preview = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: draws(dataset))
    disturbed = fit(
        frozen, dataset, validation_data=dataset, callbacks=[preview], epochs=3
    )
    assert disturbed["loss"] == fit(frozen, rows(), epochs=3)["loss"]
    assert are_distinct(disturbed["loss"], disturbed["val_loss"])


def test_fit_and_set_epoch_count_alike(frozen):
    dataset = rows()
    set_epoch(dataset, 2)
    model = linear_model()  # Its first `evaluate` looks at a batch to build it.
    losses = [model.evaluate(dataset, verbose=0) for _ in range(2)]
    assert losses == pytest.approx(fit(frozen, rows(), epochs=4)["loss"][2:])


@pytest.mark.parametrize("initial_epoch", [0, 1, 2])
def test_second_fit_goes_on_after_the_first(frozen, initial_epoch):
    dataset = rows()
    first = fit(frozen, dataset, epochs=2)["loss"]
    second = fit(frozen, dataset, initial_epoch=initial_epoch, epochs=initial_epoch + 2)
    assert first + second["loss"] == fit(frozen, rows(), epochs=4)["loss"]


@pytest.mark.core
@pytest.mark.parametrize("steps", [2, 4])
def test_endless_dataset_replays_nothing(frozen, steps):
    def losses(dataset, **kwargs):
        return fit(frozen, dataset, steps_per_epoch=steps, **kwargs)["loss"]

    dataset = rows().repeat()
    first, second = losses(dataset, epochs=2), losses(dataset, epochs=2)
    resumed = losses(rows().repeat(), initial_epoch=1, epochs=3)
    assert are_distinct(first, second) and are_distinct(first, resumed)


def test_unknown_length_resumes(frozen):
    def losses(**kwargs):
        return fit(frozen, rows().filter(lambda *_: True), epochs=3, **kwargs)["loss"]

    whole, rest = losses(), losses(initial_epoch=1)
    assert are_distinct(whole) and rest == whole[1:]


@pytest.mark.once
@only_on("tensorflow", "jax")
def test_resumes_under_a_distribution():
    def losses(**kwargs):
        if NATIVE == "jax":
            scope = keras.distribution.DataParallel().scope()
        else:
            scope = tf.distribute.MirroredStrategy(["CPU:0"]).scope()
        dataset = rows().unbatch().batch(1)
        with scope:
            return fit(linear_model(0.0), dataset, epochs=3, **kwargs)["loss"]

    whole = losses()
    assert are_distinct(whole) and losses(initial_epoch=1) == whole[1:]
