"""An iterator owns its epoch, and shards draw apart."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from drawing import are_distinct, drawer, draws, noise, with_options
from helpers import Dataset, only_on
from tensorflow.python.distribute.input_ops import auto_shard_dataset

from keras_tfdata_patch import set_epoch

pytestmark = pytest.mark.core
Policy = tf.data.experimental.AutoShardPolicy


def captured(outer=None):
    inner = noise()
    return (Dataset.range(2) if outer is None else outer).flat_map(lambda _: inner)


def twice():
    views = noise()
    return views.concatenate(views)


KINDS = {
    "map": noise,
    "repeated": lambda: noise().repeat(3).prefetch(2),
    "nested": lambda: Dataset.range(2).flat_map(lambda _: noise()),
    "captured": captured,
    "elements": lambda: Dataset.from_tensor_slices(
        [noise(seed=1), noise(seed=2)]
    ).interleave(lambda part: part),
    "one_element": lambda: Dataset.from_tensors(noise()).flat_map(lambda part: part),
    "used_twice": twice,
}


@pytest.mark.parametrize("kind", KINDS)
def test_epoch_is_the_same_however_it_is_reached(kind):
    unbroken, resumed = KINDS[kind](), KINDS[kind]()
    epochs = [draws(unbroken) for _ in range(3)]
    assert are_distinct(*epochs)
    set_epoch(resumed, 1)
    one, two = iter(resumed), iter(resumed)
    assert [draws(two), draws(one)] == epochs[:0:-1]


def test_far_epochs_are_distinct_and_can_be_revisited():
    dataset, seen = noise().repeat(2), []
    for epoch in (0, 1, 1023, 1024, 1025, 2**30 - 1) * 2:
        set_epoch(dataset, np.int64(epoch))
        seen.append(draws(dataset))
    assert are_distinct(*seen[:6]) and seen[:6] == seen[6:]


def test_previews_do_not_reach_a_running_iterator():
    def pairs():
        return Dataset.zip(noise().repeat().prefetch(8), noise().repeat())

    dataset = pairs()
    running, seen = iter(dataset), []
    for _ in range(4):
        seen += draws(running, 5)
        draws(dataset.take(2))
    assert seen == draws(pairs(), 20)
    assert all(row[:3] == row[3:] for row in seen)


def test_iterators_in_threads_get_an_epoch_each():
    shared, alone = noise().repeat(2), noise().repeat(2)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(draws, [shared] * 8))
    assert sorted(together) == sorted(draws(alone) for _ in range(8))


def test_preview_of_a_part_leaves_the_epoch_that_was_set():
    part, unbroken = noise(), noise()
    whole = part.prefetch(1)
    set_epoch(whole, 1)
    draws(part)
    assert draws(whole) == [draws(unbroken) for _ in range(2)][1]


@pytest.mark.parametrize("how", ["argument", "captured", "made_inside"])
def test_tf_function_reads_a_new_epoch_at_each_call(how):
    def total(dataset):
        result = tf.zeros(3)
        for row in dataset:
            result += row
        return result

    dataset, draw = noise(), drawer()
    function, arguments = {
        "argument": (total, [dataset]),
        "captured": (lambda: total(dataset), []),
        "made_inside": (lambda: total(Dataset.range(3).map(draw)), []),
    }[how]
    function = tf.function(function)
    assert are_distinct(draws(function(*arguments) for _ in range(3)))


def test_shuffle_goes_on_from_epoch_to_epoch_as_without_draws():
    def orders(fn):
        dataset = Dataset.range(8).map(fn).shuffle(8, seed=1)
        iterators = [iter(dataset) for _ in range(3)]
        return [[row[0] for row in draws(iterator)] for iterator in iterators]

    draw = drawer()
    assert orders(lambda i: (i, draw())) == orders(lambda i: i)


def test_cache_after_draws_is_filled_once():
    calls, draw = [], drawer()
    counted = Dataset.range(3).map(
        lambda i: tf.numpy_function(lambda i: calls.append(i) or i, [i], tf.int64)
    )
    cached = counted.map(draw).cache()
    dataset = Dataset.zip(cached, noise(seed=2))
    first, waiting = draws(dataset), iter(dataset)
    assert [row[:3] for row in first] == [row[:3] for row in draws(dataset)]
    assert [row[:3] for row in draws(waiting)] == draws(cached)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (lambda: (iter(noise()), 0), "must be a `tf.data.Dataset`"),
        (lambda: (noise(), 1.0), "must be an integer"),
        (lambda: (noise(), True), "must be an integer"),
        (lambda: (noise(), -1), "must be from 0"),
    ],
)
def test_set_epoch_refuses(arguments, error):
    with pytest.raises((TypeError, ValueError), match=error):
        set_epoch(*arguments())


def test_set_epoch_refuses_to_be_traced():
    dataset = noise()
    with pytest.raises(RuntimeError, match="Call it outside"):
        tf.function(lambda: set_epoch(dataset, 1))()


def test_set_epoch_reaches_a_distributed_dataset():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    dataset = with_options(
        noise(4).batch(2), experimental_distribute__auto_shard_policy=Policy.OFF
    )
    dataset = strategy.experimental_distribute_dataset(dataset)
    first, second = draws(dataset), draws(dataset)
    set_epoch(dataset, tf.Variable(1))
    assert draws(dataset) == second != first


@only_on("tensorflow")
def test_restored_generator_continues_its_stream(tmp_path):
    def make():
        seeds = keras.random.SeedGenerator(1)
        dataset = Dataset.range(3).map(lambda _: keras.random.normal((3,), seed=seeds))
        return dataset, tf.train.Checkpoint(state=seeds.state)

    dataset, checkpoint = make()
    draws(dataset), draws(dataset)
    path = checkpoint.save(tmp_path / "state")
    resumed, checkpoint = make()
    checkpoint.restore(path)
    assert draws(resumed) == draws(dataset)


SHARDED = {
    "before": lambda i: Dataset.range(6).shard(2, i).map(drawer()),
    "after": lambda i: noise(6).shard(2, i),
    "nested": lambda i: Dataset.range(4).shard(2, i).flat_map(lambda _: noise()),
    "inside": lambda i: Dataset.range(2).flat_map(
        lambda _: Dataset.range(6).shard(2, i).map(drawer())
    ),
    "captured": lambda i: captured(Dataset.range(4).shard(2, i)),
    "element": lambda i: (
        Dataset.from_tensors(noise()).repeat(2).shard(2, i).flat_map(lambda x: x)
    ),
    "by_hint": lambda i: auto_shard_dataset(
        with_options(
            Dataset.range(6).shard(tf.data.experimental.SHARD_HINT, 0).map(drawer()),
            experimental_distribute__auto_shard_policy=Policy.HINT,
        ),
        2,
        i,
    ),
}


@pytest.mark.parametrize("kind", SHARDED)
def test_shards_draw_apart_and_repeatably(kind):
    first, second, again = (draws(SHARDED[kind](index)) for index in (0, 1, 0))
    assert are_distinct(first, second) and first == again


@pytest.mark.parametrize("place", ["after", "in_the_reader", "nested_after"])
def test_sharding_by_file_keeps_the_files_apart_and_the_shuffle(place, tmp_path):
    paths = [str(tmp_path / str(number)) for number in range(2)]
    for number, path in enumerate(paths):
        with tf.io.TFRecordWriter(path) as writer:
            for i in range(10):
                writer.write(str(10 * number + i))
    draw, files = drawer(), Dataset.from_tensor_slices(paths)

    def noisy(records):
        return records.map(lambda x: (tf.strings.to_number(x), draw()))

    if place == "in_the_reader":
        dataset = files.interleave(lambda x: noisy(tf.data.TFRecordDataset(x)))
        dataset = dataset.shuffle(20, seed=1)
    else:
        dataset = files.flat_map(tf.data.TFRecordDataset).shuffle(20, seed=1)
        nested = dataset.flat_map(lambda x: noisy(Dataset.from_tensors(x)))
        dataset = noisy(dataset) if place == "after" else nested
    dataset = with_options(
        dataset, experimental_distribute__auto_shard_policy=Policy.FILE
    )
    shards = [draws(auto_shard_dataset(dataset, 2, index)) for index in range(2)]
    for number, shard in enumerate(shards):
        order = [row[0] for row in shard]
        assert order != sorted(order) == list(range(10 * number, 10 * number + 10))
    assert are_distinct([row[1:] for shard in shards for row in shard])
