"""The epoch sets the order of a shuffle, and that is the order TensorFlow gives it."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from drawing import are_distinct, draws
from helpers import Dataset, run_python

from keras_tfdata_patch import set_epoch


def shuffled(seed=3):
    return Dataset.range(12).shuffle(12, seed)


KINDS = {
    "shuffle": shuffled,
    "two_shuffles": lambda: shuffled().batch(2).shuffle(3, 1),
    "repeated": lambda: shuffled().repeat(2),
    "batched_and_repeated": lambda: shuffled().batch(4).repeat(2),
    "used_twice": lambda: Dataset.zip((shuffled(),) * 2),
    "batches_used_twice": lambda: Dataset.zip((shuffled().batch(2),) * 2),
    "sampled": lambda: Dataset.sample_from_datasets(
        [shuffled(), Dataset.range(9)], seed=1, rerandomize_each_iteration=True
    ),
    "fixed": lambda: Dataset.range(12).shuffle(12, 1, False).shuffle(4, 2),
}


@pytest.mark.core
@pytest.mark.parametrize("kind", KINDS)
def test_set_epoch_continues_tensorflows_orders(kind):
    unbroken, resumed = KINDS[kind](), KINDS[kind]()
    orders = [draws(unbroken) for _ in range(4)]
    set_epoch(resumed, 2)
    assert [draws(resumed), draws(resumed)] == orders[2:]


@pytest.mark.parametrize("seed", [3, None])
def test_epochs_of_an_endless_shuffle_share_no_order(seed):
    dataset, seen = shuffled(seed).repeat().batch(12), []
    for epoch in (0, 1, 2**30 - 1) * 2:
        set_epoch(dataset, epoch)
        seen.append(draws(dataset, 3))
    assert are_distinct(*seen[:3]) and seen[:3] == seen[3:]


def test_unseeded_shuffle_that_is_fixed_stays_fixed_behind_one_that_is_not():
    fixed = shuffled().map(lambda _: 0).enumerate().shuffle(12, None, False)
    set_epoch(fixed, 0)
    first, second = iter(fixed), iter(fixed)
    assert draws(first) == draws(second)


def test_cache_keeps_one_order_whichever_epoch_fills_it():
    late = shuffled().cache()
    set_epoch(late, 5)
    assert draws(late) == draws(late) == draws(shuffled().cache())


def test_iterator_checkpoint_holds_the_order_that_was_set():
    dataset = shuffled().batch(5).repeat().prefetch(2)
    set_epoch(dataset, 3)
    iterator, resumed = iter(dataset), iter(shuffled().batch(5).repeat().prefetch(2))
    draws(iterator, 6)
    resumed._restore_from_tensors(iterator._serialize_to_tensors())
    assert draws(resumed, 9) == draws(iterator, 9)


FITS = """
import json, keras, tensorflow as tf

def losses(steps=None, repeats=False):
    rows = tf.data.Dataset.range(40).shuffle(40, seed=3)
    rows = (rows.repeat() if repeats else rows).batch(10)
    rows = rows.map(lambda x: (tf.cast(x[:, None], "float32"),) * 2)
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    given = dict(epochs=3, steps_per_epoch=steps, shuffle=False, verbose=0)
    return [model.fit(rows, **given).history["loss"] for _ in range(1 + (not steps))]

result = [losses(), losses(steps=2), losses(steps=3, repeats=True)]
print(json.dumps(result))
"""


@pytest.mark.slow
def test_fit_has_the_orders_that_it_has_in_plain_keras():
    names = {}
    exec(FITS, names)
    assert names["result"] == json.loads(run_python(FITS).stdout)


@pytest.fixture(scope="module")
def first_row():
    """Fits a model whose loss is its label, on the first row of each epoch."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(0.0), "mae")

    def fit(dataset, **given):
        history = model.fit(dataset, shuffle=False, verbose=0, **given).history
        return history.get("val_loss", history["loss"])

    return fit


def labels():
    column = np.arange(1000, dtype="float32").reshape(-1, 1, 1)
    return Dataset.from_tensor_slices((column, column)).shuffle(1000, seed=1)


@pytest.mark.core
def test_every_way_to_go_on_continues_the_orders(first_row):
    whole = first_row(labels().take(1), epochs=4)
    assert are_distinct(whole)
    assert first_row(labels().take(1), initial_epoch=2, epochs=4) == whole[2:]
    set_epoch(dataset := labels().take(1), 2)
    assert first_row(dataset, epochs=2) == whole[2:]
    rows = labels()
    assert [first_row(rows.take(1))[0] for _ in range(4)] == whole


def test_short_fits_on_one_dataset_get_new_rows(first_row):
    rows = labels()
    assert are_distinct([first_row(rows, steps_per_epoch=1)[0] for _ in range(3)])


def test_validation_continues_its_orders(first_row):
    def run(**given):
        return first_row(labels().take(1), validation_data=labels().take(1), **given)

    whole = run(epochs=3)
    assert are_distinct(whole) and run(initial_epoch=1, epochs=3) == whole[1:]


def test_tf_function_reads_the_order_that_was_set():
    unbroken, dataset = shuffled().batch(12), shuffled().batch(12)
    set_epoch(dataset, 1)
    read = tf.function(lambda rows: rows.get_single_element())
    assert draws([read(dataset)]) == [draws(unbroken) for _ in range(2)][1]
