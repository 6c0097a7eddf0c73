"""A dropped iterator never leaves a cache that lacks the rest of its data.

In plain TensorFlow, a `prefetch` before the cache does that in about one try in ten.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, collect, run_python

pytestmark = [pytest.mark.core, pytest.mark.once]

STORES = {
    "memory": lambda d, _: d.cache(),
    "file": lambda d, path: d.cache(path),
    "after a map": lambda d, _: d.map(lambda x: x + 0).cache(),
    "with draws": lambda d, _: d.map(lambda x: keras.random.shuffle([x])[0]).cache(),
    "twice": lambda d, _: d.cache().prefetch(2).cache(),
}


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_look_at_the_first_batch_loses_nothing(store, tmp_path):
    for attempt in range(40):
        rows = store(Dataset.range(200).prefetch(1), str(tmp_path / str(attempt)))
        dataset = rows.batch(4).prefetch(50)
        next(iter(dataset))
        assert collect(dataset).ravel().tolist() == list(range(200))


def test_cache_is_still_filled_once_and_later_shuffles_keep_their_orders():
    passes = []

    def source():
        passes.append(1)
        yield from range(9)

    rows = Dataset.from_generator(source, output_signature=tf.TensorSpec((), "int64"))
    got, expected = (
        [collect(dataset).tolist() for _ in range(3)]
        for start in (rows.prefetch(2).cache(), Dataset.range(9))
        for dataset in [start.shuffle(9, seed=1)]
    )
    assert got == expected and got[0] != got[1] and len(passes) == 1


CHECKPOINT = """
import sys, tensorflow as tf
iterator = iter(tf.data.Dataset.range(9).prefetch(2).cache().shuffle(4, 1).repeat(2))
for _ in range(3):
    next(iterator)
tf.train.Checkpoint(iterator=iterator).write(sys.argv[1])
tf.io.write_file(sys.argv[1], tf.io.serialize_tensor(tf.stack(list(iterator))))
"""


def test_checkpoint_of_plain_tensorflow_restores_and_so_does_the_next(tmp_path):
    def restored(path):
        dataset = Dataset.range(9).prefetch(2).cache().shuffle(4, 1).repeat(2)
        iterator = iter(dataset)
        if path:
            tf.train.Checkpoint(iterator=iterator).read(path).assert_consumed()
        return iterator

    run_python("-c", CHECKPOINT, plain := str(tmp_path / "plain"))
    expected = tf.io.parse_tensor(tf.io.read_file(plain), tf.int64).numpy()
    for iterator, count in ((restored(None), 4), (restored(plain), 1)):
        for _ in range(count):
            next(iterator)
        again = tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "again"))
        assert np.array_equal(list(restored(again)), expected[1:])
