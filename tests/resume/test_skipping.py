"""A skip that is moved into a dataset gives what reading and dropping gives."""

import itertools
import random

import keras
import pytest
import tensorflow as tf
from drawing import draws
from helpers import Dataset

from keras_tfdata_patch._datasets import fitting
from keras_tfdata_patch._datasets.epochs import Epoch, Order, Schedule
from keras_tfdata_patch._resume import skipping
from keras_tfdata_patch._resume.progress import Progress

pytestmark = pytest.mark.once


def noisy(dataset, calls=None):
    generator = keras.random.SeedGenerator(1)
    return dataset.map(lambda x: x + keras.random.uniform((), seed=generator), calls)


def rows(count=7):
    return Dataset.range(count, output_type=tf.float32)


def files():
    parts = Dataset.range(3).shuffle(3, 5)
    return parts.interleave(
        lambda n: Dataset.range(n * 9, n * 10 + 2, output_type=tf.float32), 2, 1, 2
    )


def generated():
    return Dataset.from_generator(lambda: range(6), output_signature=tf.TensorSpec(()))


STAGES = {
    "shuffle": lambda d: d.shuffle(4, 1),
    "map": lambda d: d.map(lambda x: x + 100),
    "noise": noisy,
    "parallel_noise": lambda d: noisy(d, 2),
    "tf.random": lambda d: d.map(lambda x: x + tf.random.uniform((), seed=3)),
    "filter": lambda d: d.filter(lambda x: x % 4 != 1),
    "batch": lambda d: d.batch(3).map(tf.reduce_sum),
    "whole_batch": lambda d: d.batch(2, True).map(tf.reduce_sum),
    "rebatch": lambda d: d.batch(4, True).rebatch(2).shard(2, 1).map(tf.reduce_sum),
    "take": lambda d: d.take(5),
    "skip": lambda d: d.skip(2),
    "shard": lambda d: d.shard(2, 1),
    "twice": lambda d: d.repeat(4),
    "repeat": lambda d: d.repeat(),
    "prefetch": lambda d: d.prefetch(2),
    "cache": lambda d: d.take(9).cache(),
    "zip": lambda d: Dataset.zip(d, noisy(rows(99).shuffle(7, 2))).map(tf.add),
    "with_itself": lambda d: Dataset.zip(d, d).map(tf.add),
    "concatenate": lambda d: noisy(rows().take(2)).concatenate(d),
}


def build(source, names):
    dataset = source()
    for name in names:
        dataset = STAGES[name](dataset)
    return fitting.scheduled(dataset, Schedule(Epoch(2, order=Order(2, 1))))


def after(dataset, count, size=25):
    return draws(skipping.without_first(dataset, count, Progress(False)), size)


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:Two layers or generators in this pipeline")
@pytest.mark.parametrize(
    "seed",
    [pytest.param(x, marks=() if x < 12 else pytest.mark.slow) for x in range(400)],
)
def test_random_pipeline(seed):
    pick = random.Random(seed)
    names = pick.sample(list(STAGES), pick.randint(1, 5))
    # With these, threads race, and TensorFlow itself gives no one answer.
    if "with_itself" in names:
        names = [x for x in names if x not in ("cache", "shuffle", "zip")]
    if "cache" in names:
        names = [x for x in names if x != "take"]
    names.insert(pick.randint(len(names) // 2, len(names)), "repeat")
    # How far threads read ahead in a `repeat` that is cut short would move its orders.
    first = min(names.index(x) for x in ("repeat", "twice") if x in names) + 1
    names[first:-1] = [x for x in names[first:-1] if x not in ("take", "cache", "zip")]
    source = pick.choice([rows, rows, files, files, generated])
    source = rows if "with_itself" in names else source
    whole = draws(build(source, names), 80)
    for count in (pick.randint(1, 4), pick.randint(5, 55)):
        expected = whole[count : count + 25]
        assert after(build(source, names), count) == expected, (source, names, count)


@pytest.mark.parametrize("source", [rows, files, generated])
@pytest.mark.parametrize(
    "order", ["load noise batch repeat", "repeat load noise batch"]
)
def test_nothing_is_loaded_only_to_be_dropped(source, order, monkeypatch):
    calls = itertools.count()

    def note(x):
        next(calls)
        return x

    def load(x):
        return tf.ensure_shape(
            tf.numpy_function(note, [x], x.dtype, stateful=False), ()
        )

    monkeypatch.setitem(STAGES, "load", lambda d: d.map(load, synchronous=True))
    monkeypatch.setitem(STAGES, "batch", lambda d: d.batch(3))
    names = order.split()
    if source is generated and names[0] == "load":  # Its passes may differ in length.
        names = ["load", "repeat", "noise", "batch"]
    assert len(after(build(source, ["shuffle", *names]), 300, size=1)) == 1
    assert next(calls) < 100


@pytest.mark.parametrize("source", [rows, files])
def test_whole_passes_are_not_read(source):
    """Reading them would take days."""
    dataset = build(source, ["repeat", "noise"])
    passes = 10**6 * len(draws(source()))
    assert len(after(dataset, passes, size=3)) == 3
    unshuffled = fitting.scheduled(
        rows().filter(lambda x: x < 5).repeat(), Schedule(Epoch(0))
    )
    assert after(unshuffled, 10**12 + 3, size=3) == [(3,), (4,), (0,)]
