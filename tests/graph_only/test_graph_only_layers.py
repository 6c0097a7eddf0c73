"""Layers for strings, and for ragged and sparse tensors, on every backend."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, foreign_only, mapped
from keras import layers, ops
from numpy.testing import assert_array_equal

from keras_tfdata_patch import tensorflow_scope

pytestmark = pytest.mark.core
IDS = np.array([[1, 2, 2], [0, 3, 0]])
WORDS = IDS.astype(str).astype(object)
# The class, its arguments beside `sparse`, and a batch.
ENCODERS = [
    ("CategoryEncoding", {"num_tokens": 4, "output_mode": "one_hot"}, IDS),
    ("CategoryEncoding", {"num_tokens": 4, "output_mode": "count"}, IDS),
    ("Discretization", {"bin_boundaries": [0.5], "output_mode": "one_hot"}, IDS / 2),
    ("HashedCrossing", {"num_bins": 5, "output_mode": "one_hot"}, tuple(IDS)),
    ("Hashing", {"num_bins": 5, "output_mode": "multi_hot"}, WORDS),
    ("IntegerLookup", {"vocabulary": [2, 1], "output_mode": "multi_hot"}, IDS),
    ("StringLookup", {"vocabulary": ["2", "1"], "output_mode": "one_hot"}, WORDS),
    (
        "TextVectorization",
        {"vocabulary": ["a", "b"], "output_mode": "tf_idf", "idf_weights": [0.5, 3.0]},
        np.array(["b a b c", ""], object),
    ),
]
each_encoder = pytest.mark.parametrize(("name", "options", "batch"), ENCODERS)


def at_unknown_batch_size(fn, batch):
    return next(
        iter(
            Dataset.from_tensor_slices(batch)
            .batch(8)
            .map(lambda *x: fn(x if x[1:] else x[0]))
        )
    )


def reloaded(layer, folder):
    keras.saving.save_model(layer, folder / "layer.keras")
    return keras.saving.load_model(folder / "layer.keras")


@each_encoder
def test_sparse_output_is_the_dense_one_and_is_saved(name, options, batch, tmp_path):
    make = getattr(layers, name)
    layer = reloaded(make(**options, sparse=True), tmp_path)
    sparse = at_unknown_batch_size(layer, batch)
    dense = at_unknown_batch_size(make(**options), batch)
    assert_array_equal(tf.sparse.to_dense(sparse), dense, strict=True)


@foreign_only
@each_encoder
def test_native_call_gives_a_sparse_tensor_or_says_where_to(name, options, batch):
    layer = getattr(layers, name)(**options, sparse=True)
    if NATIVE == "jax" and name in ("CategoryEncoding", "Discretization"):
        assert type(layer(batch)).__name__ == "BCOO"
    else:
        with pytest.raises(ValueError, match=r"`sparse=True`.* `tf.data` function"):
            layer(batch)


def test_ragged_tokens_survive_saving(tmp_path):
    tokenize = layers.TextVectorization(ragged=True)
    tokenize.adapt(["a a b"])
    model = keras.Sequential([keras.Input((), dtype="string"), tokenize])
    rows = at_unknown_batch_size(reloaded(model, tmp_path), ["b c a", "", "a"])
    assert rows.to_list() == [[3, 1, 2], [], [2]]


@foreign_only
def test_native_call_of_a_ragged_layer_names_a_cure_that_works():
    tokenize = layers.TextVectorization(vocabulary=["a"], ragged=True)
    with pytest.raises(ValueError, match=r"`ragged=True`.*tensorflow_scope"):
        tokenize(["a b", ""])
    with tensorflow_scope():
        assert tokenize(["a b", ""]).to_list() == [[2, 1], []]


def test_constructor_still_checks_its_arguments():
    with pytest.raises(ValueError, match="`ragged` must not be true"):
        layers.TextVectorization(ragged=True, output_mode="count")
    assert keras.config.backend() == NATIVE


def test_model_takes_ragged_and_sparse_inputs(tmp_path):
    ids, bag = (
        keras.Input((None,), dtype="int32", ragged=True),
        keras.Input((2,), sparse=True),
    )
    model = keras.Model((ids, bag), (layers.Embedding(3, 1)(ids), layers.Dense(1)(bag)))
    table, kernel, _ = model.get_weights()
    model = reloaded(model, tmp_path)
    batch = tf.ragged.constant([[2, 0], []]), tf.sparse.eye(2)
    rows, products = at_unknown_batch_size(model, batch)
    assert rows.to_list() == [table[[2, 0]].tolist(), []]
    assert_array_equal(products, kernel)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sparse_one_hot_has_no_entry_for_an_id_out_of_range(axis):
    got = at_unknown_batch_size(lambda x: ops.one_hot(x, 2, axis, sparse=True), IDS - 1)
    assert_array_equal(tf.sparse.to_dense(got), tf.one_hot(IDS - 1, 2, axis=axis))
    assert len(got.values) == 3


def test_lambda_on_strings_is_built_without_an_output_shape():
    texts = keras.Input((), dtype="string")
    model = keras.Model(texts, layers.Lambda(lambda x: tf.strings.length(x))(texts))
    assert (model.output.shape, model.output.dtype) == ((None,), "int32")
    assert mapped(model, ["ab", ""]).tolist() == [2, 0]


@foreign_only
def test_native_call_of_a_model_of_strings_says_what_to_do():
    lookup = layers.StringLookup(vocabulary=["a"], output_mode="one_hot")
    model = keras.Sequential([keras.Input((), dtype="string"), lookup, layers.Dense(1)])
    with pytest.raises(TypeError, match="runs only in a graph"):
        model(tf.constant(["a", "b"]))
