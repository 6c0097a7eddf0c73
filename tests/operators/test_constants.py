"""A large native constant is converted once, however often it is used."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, foreign_only, graph_of, only_on
from keras import ops
from numpy.testing import assert_array_equal

pytestmark = foreign_only
TABLE = np.arange(2**16, dtype="float32")


def large_captures(dataset):
    return [x for x in graph_of(dataset).external_captures if x.shape == TABLE.shape]


@pytest.mark.parametrize(
    "use",
    [
        lambda table, i: ops.take(table, i),
        lambda table, i: table[i],
        lambda table, i: tf.gather(table, i),
        lambda table, i: (tf.ones(()) * table)[i],
    ],
)
def test_all_uses_share_one_tensor(use):
    table = ops.convert_to_tensor(TABLE)
    first, second = (
        Dataset.from_tensors(1).map(lambda i: [use(table, i + n) for n in range(3)])
        for _ in range(2)
    )
    (one,), (other,) = large_captures(first), large_captures(second)
    assert one is other
    assert graph_of(first).as_graph_def().ByteSize() < TABLE.nbytes
    assert_array_equal(first.get_single_element(), [1, 2, 3])


def test_copy_ends_with_the_dataset():
    table = ops.convert_to_tensor(TABLE + 1)
    dataset = Dataset.range(1).map(lambda i: table[i])
    copy = weakref.ref(large_captures(dataset)[0])
    del dataset
    gc.collect()
    assert copy() is None


@only_on("torch")
def test_write_in_place_reaches_only_later_datasets():
    table = ops.convert_to_tensor(TABLE.copy())
    before = Dataset.from_tensors(3).map(lambda i: table[i])
    table.data.mul_(2)
    after = Dataset.from_tensors(3).map(lambda i: table[i])
    assert (before.get_single_element(), after.get_single_element()) == (3, 6)
