"""Keras's helpers in NumPy, and callables in NumPy, give in a pipeline what they do."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, collect, mapped
from keras import layers, utils
from numpy.testing import assert_array_equal
from ragged_batches import floats, ids, on_batch

import keras_tfdata_patch
from keras_tfdata_patch._older_keras import IS_BEFORE_3_16

pytestmark = [pytest.mark.core, pytest.mark.once]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (ids(), {}),
        (ids(), {"maxlen": 10, "value": -1}),
        (ids(), {"maxlen": 10, "padding": "post", "truncating": "post"}),
        (ids(lengths=(0, 0)), {"maxlen": 2, "dtype": np.int64}),
        (floats(2), {"maxlen": 14, "dtype": "float32", "value": 0.5}),
        ([np.array([b"a", b"b"]), np.array([b"c"])], {"dtype": object, "value": b""}),
    ],
)
def test_pad_sequences(rows, options):
    actual = on_batch(lambda x: utils.pad_sequences(x, **options), rows)
    assert_array_equal(actual, utils.pad_sequences(rows, **options), strict=True)


def test_pad_sequences_of_a_dense_batch_and_of_a_list():
    def pad(x):
        return utils.pad_sequences(x, 4), utils.pad_sequences([x[0], [7]], 2)

    batch = np.arange(6).reshape(2, 3)
    for actual, expected in zip(mapped(pad, batch), pad(batch), strict=True):
        assert_array_equal(actual, expected, strict=True)


def test_padded_batch_has_a_static_length():
    rows = Dataset.range(3).map(tf.range).ragged_batch(2)
    padded = rows.map(lambda x: utils.pad_sequences(x, 5))
    assert padded.element_spec.shape.as_list() == [None, 5]


def test_pad_sequences_refuses_what_it_would_damage():
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not fit int32"):
        on_batch(utils.pad_sequences, [np.int64([2**40])])
    with pytest.raises(ValueError, match="To pad one"):
        mapped(utils.pad_sequences, [1, 2])
    with pytest.raises(ValueError, match="`padding` must be"):
        mapped(lambda x: utils.pad_sequences(x, padding="left"), [[1]])


PICTURE = np.random.default_rng(0).integers(0, 256, (4, 5, 3), "uint8")


@pytest.mark.parametrize(
    ("fn", "array"),
    [
        (utils.img_to_array, PICTURE),
        (lambda x: utils.img_to_array(x, "channels_first", "int32"), PICTURE),
        (utils.img_to_array, PICTURE[..., 0]),
        (utils.to_categorical, np.float32([[0], [2]])),
        (lambda x: utils.to_categorical(x, 4), np.uint16([1, 3])),
        (utils.normalize, np.float32([[3, 4], [0, 0]])),
        pytest.param(
            utils.normalize,
            PICTURE,
            marks=pytest.mark.skipif(
                IS_BEFORE_3_16,
                reason="this Keras normalises no tensor of integers",
            ),
        ),
        (lambda x: utils.normalize(x, 0, 1), np.float32([[3, 4], [1, 0]])),
    ],
)
def test_helper_gives_what_it_gives_for_an_array(fn, array):
    actual, expected = mapped(lambda x: fn(x), array), fn(array)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "options", [{"target_size": (2, 3)}, {"color_mode": "grayscale"}]
)
def test_load_img(options, tmp_path):
    pytest.importorskip("PIL")
    path = str(tmp_path / "picture.png")
    tf.io.write_file(path, tf.io.encode_png(PICTURE))

    def load(path):
        return utils.img_to_array(utils.load_img(path, **options))

    assert_array_equal(mapped(load, path), load(path), strict=True)


def test_image_of_pillows_is_refused():
    with pytest.raises(TypeError, match=r"tf\.io\.encode_png"):
        mapped(lambda x: utils.save_img("unwritten.png", x), PICTURE)


def make_layer(**options):
    return layers.TextVectorization(vocabulary=["a", "é"], **options)


TEXTS = Dataset.from_tensor_slices(["A,É", "x", "é,a,a"])


@pytest.mark.parametrize(
    "split",
    [
        lambda texts: np.char.split(texts, ","),
        lambda texts: tf.ragged.constant([x.split(b",") for x in texts.numpy()]),
        lambda texts: tf.strings.split(texts, ","),
    ],
)
def test_callables_in_numpy(split):
    layer = make_layer(standardize=np.char.lower, split=split)
    (tokens,) = collect(TEXTS.batch(4).map(layer))
    assert tokens.tolist() == [[2, 3, 0], [1, 0, 0], [3, 2, 2]]


def test_callables_in_numpy_before_the_batch():
    layer = make_layer(
        standardize=lambda text: np.char.lower(text),
        split=lambda text: np.char.split(text, ","),
    )
    tokens = [x.tolist() for x in TEXTS.map(layer).as_numpy_iterator()]
    assert tokens == [[2, 3], [1], [3, 2, 2]]


def test_callable_that_reads_a_graph_tensor_as_text_is_not_frozen():
    layer = make_layer(standardize=lambda text: str(text).lower()[0], split=None)
    assert collect(TEXTS.map(layer)).tolist() == [2, 1, 3]


@pytest.mark.parametrize(
    ("standardize", "in_python"), [(np.char.lower, True), (tf.strings.lower, False)]
)
def test_explain_says_what_runs_in_python(standardize, in_python):
    dataset = TEXTS.batch(2).map(make_layer(standardize=standardize))
    text = " ".join(str(keras_tfdata_patch.explain(dataset)).split())
    assert ("runs in Python" in text) is in_python


def test_error_of_a_callable_is_shown():
    def fail(texts):
        raise KeyError("no such word")

    with pytest.raises(tf.errors.OpError, match="no such word"):
        collect(TEXTS.map(make_layer(standardize=fail)))


@pytest.mark.skipif(keras.config.backend() == "tensorflow", reason="It is not routed.")
def test_saved_model_refuses_python_code(tmp_path):
    module, layer = tf.Module(), make_layer(standardize=np.char.lower)
    module.serve = tf.function(lambda x: layer(x), [tf.TensorSpec([None], tf.string)])
    with pytest.raises(ValueError, match="SavedModel cannot hold"):
        tf.saved_model.save(module, str(tmp_path))
