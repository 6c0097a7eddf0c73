"""Data as people save it: parsed columns, photos with no instances, timestamps."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, mapped
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core
ROWS = [[1, 2, 2], [], [2]]
ENCODERS = {
    "CategoryEncoding": lambda mode: layers.CategoryEncoding(3, mode),
    "Hashing": lambda mode: layers.Hashing(3, output_mode=mode),
    "IntegerLookup": lambda mode: layers.IntegerLookup(
        vocabulary=[2], output_mode=mode
    ),
}


def record(ids):
    example = tf.train.Example()
    example.features.feature["ids"].int64_list.value.extend(ids)
    return example.SerializeToString()


@pytest.mark.parametrize("feature", [tf.io.RaggedFeature, tf.io.VarLenFeature])
@pytest.mark.parametrize("mode", ["count", "multi_hot"])
@pytest.mark.parametrize("make", ENCODERS.values(), ids=ENCODERS)
def test_parsed_column_is_encoded_row_by_row(make, mode, feature):
    encode, spec = make(mode), {"ids": feature(tf.int64)}
    records = list(map(record, ROWS))
    got = mapped(lambda x: encode(tf.io.parse_example(x, spec)["ids"]), records)
    first, last = (mapped(encode, np.int64([ROWS[i]]))[0] for i in (0, 2))
    assert_array_equal(got, [first, 0 * first, last])


def test_sparse_ids_are_looked_up_in_their_places():
    lookup = layers.IntegerLookup(vocabulary=[2, 1])
    ids = tf.ragged.constant(ROWS, tf.int64).to_sparse()
    got = mapped(lambda x: tf.sparse.to_dense(lookup(x), -1), ids)
    assert got.tolist() == [[2, 1, 1], [-1, -1, -1], [1, -1, -1]]


@pytest.mark.parametrize(
    "layer",
    [layers.Resizing(8, 8), layers.CenterCrop(8, 8), layers.RandomElasticTransform()],
    ids=lambda x: type(x).__name__,
)
def test_photo_may_have_no_instances(layer):
    def sample(count):
        return {
            "images": tf.zeros((6, 6, 3)),
            "segmentation_masks": tf.ones((6, 6, count), tf.uint8),
        }

    outputs = Dataset.from_tensor_slices([0, 2]).map(lambda n: layer(sample(n)))
    for count, out in zip((0, 2), outputs.as_numpy_iterator(), strict=True):
        assert out["segmentation_masks"].shape == (*out["images"].shape[:2], count)


@pytest.mark.parametrize(
    "compute",
    [
        lambda xp: xp.repeat("<pad>", 2),
        lambda xp: xp.tile(["a", "b"], [2]),
        lambda xp: xp.stack(["a", "b"]),
        lambda xp: xp.broadcast_to("a", (2,)),
        lambda xp: xp.where([True, False], "a", "b"),
        lambda xp: xp.append(["a"], ["b"]),
    ],
)
def test_string_constants_work_as_in_numpy(compute):
    assert_array_equal(mapped(lambda _: compute(ops), 0).astype(str), compute(np))


@pytest.mark.parametrize("dtype", ["int64", "float64"])
@pytest.mark.parametrize(
    "give", [lambda x: Dataset.from_tensor_slices((x, x)).batch(32), tf.constant]
)
def test_adapt_takes_the_statistics_of_64_bit_data_in_64_bits(give, dtype):
    times = np.random.default_rng(0).integers(0, 600, (500, 2))
    times[:, 0] += 1_700_000_000
    layer = layers.Normalization()
    layer.adapt(give(times.astype(dtype)))
    mean, variance, _ = layer.get_weights()
    assert_allclose([mean, variance], [times.mean(0), times.var(0)], rtol=1e-6)
