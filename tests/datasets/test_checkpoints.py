"""An iterator checkpoint resumes exactly, at any element and behind any buffers."""

import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from drawing import are_distinct, drawer, draws, noise, with_options
from helpers import ROOT, Dataset, run_python
from hypothesis import example, given, settings
from hypothesis import strategies as st

from keras_tfdata_patch import set_epoch

pytestmark = pytest.mark.once


def adding(seed):
    draw = drawer(seed)
    return lambda x: x + draw()


def nested(dataset, seed, repeats=1):
    add = adding(seed)

    def inner(x):
        rows = Dataset.from_tensors(x).repeat(2).map(add)
        return rows if repeats == 1 else rows.prefetch(2).repeat(repeats)

    return dataset.flat_map(inner)


def with_captured(dataset, seed):
    inner = noise(2, seed)
    return dataset.flat_map(lambda x: inner.map(lambda y: x + y))


def dropping(dataset, seed):
    draw = drawer(seed)
    return dataset.filter(lambda _: draw()[0] < 0.9)


STAGES = {
    "map": lambda d, seed: d.map(adding(seed)),
    "parallel_map": lambda d, seed: d.map(adding(seed), num_parallel_calls=3),
    "filter": dropping,
    "nested": nested,
    "nested_repeat": lambda d, seed: nested(d, seed, repeats=2),
    "captured": with_captured,
    "zip": lambda d, seed: Dataset.zip(d, noise(2, seed).repeat()).map(tf.add),
    "concatenate": lambda d, seed: d.concatenate(noise(2, seed)),
    "interleave": lambda d, _: d.interleave(Dataset.from_tensors, 2, 1, 2),
    "shuffle": lambda d, _: d.shuffle(4, seed=1, reshuffle_each_iteration=False),
    "prefetch": lambda d, _: d.prefetch(5),
    "batch": lambda d, _: d.batch(3).unbatch(),
    "repeat": lambda d, _: d.repeat(2),
    "take": lambda d, _: d.take(4),
}


def chain(names):
    dataset = noise(5, seed=0)
    for seed, name in enumerate(names, 1):
        dataset = STAGES[name](dataset, seed)
    return dataset.repeat().prefetch(2)


def state_of(iterator):
    return iterator._serialize_to_tensors()


def check_resumes(make, epoch, stops):
    dataset = make()
    set_epoch(dataset, epoch)
    iterator, seen, states = iter(dataset), [], {}
    for stop in sorted(stops):
        seen += draws(iterator, stop - len(seen))
        states[stop] = state_of(iterator)
    seen += draws(iterator, 25)
    assert are_distinct(seen)
    resumed = iter(make())
    for stop, state in states.items():
        resumed._restore_from_tensors(state)
        assert draws(resumed, 25) == seen[stop : stop + 25], stop


def resumes_any_chain(names, epoch, stops):
    check_resumes(lambda: chain(names), epoch, stops)


CHAINS = given(
    st.lists(st.sampled_from(list(STAGES)), max_size=4),
    st.sampled_from([0, 3, 5000]),
    st.sets(st.integers(0, 30), min_size=1, max_size=4),
)
SEEDED = {"derandomize": True, "deadline": None, "database": None}


@pytest.mark.once
@settings(max_examples=6, **SEEDED)
@example(["shuffle"], 3, {2, 3, 4, 5, 8})
@example(["take", "nested_repeat"], 0, {1, 2, 3})
@CHAINS
def test_a_few_chains_resume(names, epoch, stops):
    resumes_any_chain(names, epoch, stops)


@pytest.mark.slow
@settings(max_examples=80, **SEEDED)
@CHAINS
def test_many_chains_resume(names, epoch, stops):
    resumes_any_chain(names, epoch, stops)


@pytest.mark.core
@pytest.mark.parametrize(
    "option", ["experimental_warm_start", "experimental_symbolic_checkpoint"]
)
def test_resumes_with_an_option(option):
    def make():
        dataset = noise(5).prefetch(3).batch(2).repeat().prefetch(4)
        return with_options(dataset, **{option: True})

    check_resumes(make, 1, range(6))


@pytest.mark.core
def test_epochs_after_the_restored_one_go_on(tmp_path):
    dataset, resumed = noise(), noise()
    draws(dataset)
    iterator = iter(dataset)
    next(iterator)
    path = tf.train.Checkpoint(iterator=iterator).save(tmp_path / "state")
    restored = iter(resumed)
    tf.train.Checkpoint(iterator=restored).restore(path).assert_consumed()
    assert (draws(restored), draws(resumed)) == (draws(iterator), draws(dataset))


def test_saves_inside_a_tf_function_and_from_a_numpy_iterator(tmp_path):
    iterator, path = iter(chain(["shuffle"])), str(tmp_path / "state")
    draws(iterator, 4)
    checkpoint = tf.train.Checkpoint(iterator=iterator)
    tf.function(lambda: checkpoint.write(path))()
    rest = draws(iterator, 12)
    checkpoint.read(path)
    assert draws(iterator, 12) == rest
    arrays, resumed = (chain(["shuffle"]).as_numpy_iterator() for _ in range(2))
    [next(arrays) for _ in range(4)]
    resumed.restore(arrays.save())
    assert [tuple(next(resumed).tolist()) for _ in range(12)] == rest


def test_checkpoint_of_another_pipeline_is_refused():
    state = state_of(iter(chain(["map"])))
    iterator = iter(chain([]))
    with pytest.raises(ValueError, match="draws in 2 stages"):
        iterator._restore_from_tensors(state)
    assert draws(iterator, 7) == draws(chain([]), 7)


def test_dataset_of_normalized_datasets_needs_no_option(tmp_path):
    layer = keras.layers.Normalization()
    layer.adapt(np.arange(12, dtype="float32").reshape(4, 3))
    parts = [noise(seed=seed).batch(1).map(layer) for seed in (1, 2)]
    iterator = iter(Dataset.from_tensor_slices(parts).interleave(lambda part: part))
    next(iterator)
    checkpoint = tf.train.Checkpoint(iterator=iterator)
    path = checkpoint.save(tmp_path / "state")
    rest = draws(iterator)
    checkpoint.restore(path)
    assert draws(iterator) == rest


CHAIN = ["parallel_map", "captured", "shuffle"]
KILLED = f"""
import os, signal, sys
import keras, tensorflow as tf, keras_tfdata_patch
from test_checkpoints import chain, draws

iterator = iter(chain({CHAIN}))
draws(iterator, 28)
tf.train.Checkpoint(iterator=iterator).write(sys.argv[1])
draws(iterator, 5)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.once
def test_goes_on_where_a_killed_process_saved(tmp_path):
    path, folders = str(tmp_path / "state"), f"{ROOT}/tests:{ROOT}/tests/datasets"
    result = run_python(KILLED, path, check=False, PYTHONPATH=folders)
    assert result.returncode == -signal.SIGKILL, result.stderr
    iterator = iter(chain(CHAIN))
    tf.train.Checkpoint(iterator=iterator).read(path)
    assert draws(iterator, 30) == draws(chain(CHAIN), 58)[28:]


@pytest.mark.parametrize("repeats", [1, None])
def test_sampling_after_one_input_has_ended(repeats, tmp_path):
    inputs = [noise(1, 1), noise(40, 2).repeat(repeats)]
    dataset = Dataset.sample_from_datasets(inputs, seed=1)
    iterator, restored = iter(dataset), iter(dataset)
    for _ in range(20):
        next(iterator)
    path = tf.train.Checkpoint(iterator=iterator).write(tmp_path / "checkpoint")
    if repeats:
        with pytest.raises(ValueError, match=r"would hang.*stop_on_empty_dataset"):
            tf.train.Checkpoint(iterator=restored).read(path)
    else:
        tf.train.Checkpoint(iterator=restored).read(path)
        np.testing.assert_array_equal(next(restored), next(iterator))


@pytest.mark.parametrize(
    "cached",
    [
        lambda: noise(6, 1).cache(),
        lambda: noise(3, 1).repeat(2).cache(),
        lambda: Dataset.range(6).shuffle(6, seed=2).cache(),
        lambda: noise(9, 1).cache().take(6),
    ],
    ids=["draws", "two passes", "shuffle", "never filled"],
)
@pytest.mark.parametrize("count", [2, 10])
def test_cache_that_has_been_read_out_is_filled_as_before(cached, count, tmp_path):
    def iterator():
        dataset = cached().shuffle(99, seed=1).batch(1).repeat(3)
        set_epoch(dataset, 0)
        return iter(dataset)

    first, restored = iterator(), iterator()
    for _ in range(count):
        next(first)
    path = tf.train.Checkpoint(iterator=first).write(tmp_path / "checkpoint")
    tf.train.Checkpoint(iterator=restored).read(path)
    np.testing.assert_array_equal(list(restored), list(first))
