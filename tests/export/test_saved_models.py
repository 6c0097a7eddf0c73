"""Exports take raw input, and are served by a process that has only TensorFlow.

Each case writes a SavedModel, and returns its inputs and how the pipeline and the
native model answer them.
"""

import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import mapped, run_python, to_numpy
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core
TEXTS = np.array(["the cat sat", "", "A dog, and THE cat ran off", "čaj"], object)
STRINGS = [tf.TensorSpec((None,), tf.string)]
CASES = []
# It replaces the requests for each folder with the answers.
SERVER = """
import pathlib, pickle, sys
sys.modules.update(dict.fromkeys(["jax", "keras", "keras_tfdata_patch", "torch"]))
import tensorflow as tf

def answer(folder, requests):
    served = tf.saved_model.load(folder)
    outputs = [served.serve(tf.nest.map_structure(tf.constant, x)) for x in requests]
    return [y.numpy() if isinstance(y, tf.Tensor) else y.to_list() for y in outputs]

path = pathlib.Path("jobs")
jobs = pickle.loads(path.read_bytes())
path.write_bytes(pickle.dumps({name: answer(name, jobs[name]) for name in jobs}))
"""


def case(export, *marks):
    CASES.append(pytest.param(export, marks=marks, id=export.__name__))
    return export


def slow_case(export):
    return case(export, pytest.mark.slow)


def tokenizer(**options):
    tokenize = layers.TextVectorization(**options)
    tokenize.adapt(TEXTS[:3])
    return tokenize


def classifier():
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(12, 4),
            layers.Dropout(0.5),
            layers.GlobalMaxPooling1D(),
            layers.BatchNormalization(),
        ]
    )


def joined(prepare, model, inputs):
    return keras.Model(inputs, model(prepare(inputs)))


def in_turn(prepare, model):
    return lambda x: to_numpy(model(mapped(prepare, x)))


def raw_text():
    return keras.Input((), dtype="string")


@case
def text_after_saving_and_loading(folder):
    tokenize, model = tokenizer(output_sequence_length=5), classifier()
    joined(tokenize, model, raw_text()).save(f"{folder}.keras")
    loaded = keras.saving.load_model(f"{folder}.keras")
    loaded.export(folder, verbose=False)
    answer = in_turn(tokenize, model)
    if isinstance(loaded.input, list):  # Keras 3.10 loads one input as a list of one.
        return [TEXTS], lambda inputs: answer(*inputs)
    return TEXTS, answer


@slow_case
def masked_text_in_a_recurrent_layer(folder):
    tokenize = tokenizer()
    model = keras.Sequential([layers.Embedding(12, 4, mask_zero=True), layers.GRU(3)])
    joined(tokenize, model, raw_text()).export(folder, verbose=False)
    return TEXTS, in_turn(tokenize, model)


@slow_case
def sparse_tf_idf(folder):
    options = {"output_mode": "tf_idf", "ngrams": 2}
    dense = layers.Dense(2)
    model = keras.Sequential([raw_text(), tokenizer(sparse=True, **options), dense])
    model.export(folder, verbose=False)
    return TEXTS, in_turn(tokenizer(**options), dense)


@case
def ragged_tokens(folder):
    tokenize = layers.TextVectorization(vocabulary=["the", "cat"], ragged=True)
    keras.Sequential([raw_text(), tokenize]).export(folder, verbose=False)
    return TEXTS, lambda x: [[2, 3, 1], [], [1, 1, 1, 2, 3, 1, 1], [1]][: len(x)]


@case
def lookup_of_64_bit_ids_in_an_own_layer(folder):
    class Known(keras.Layer):
        def __init__(self):
            super().__init__()
            self.lookup = layers.IntegerLookup(vocabulary=[2**40, 2**40 + 2**32, 0])

        def call(self, ids):
            return self.lookup(ids)

    embed = layers.Embedding(4, 2)
    joined(Known(), embed, keras.Input((), dtype="int64")).export(folder, verbose=False)
    ids = np.array([2**40 + 2**32, 0, 7, 2**40])
    return ids, lambda x: embed.get_weights()[0][[2, 3, 0, 1][: len(x)]]


@slow_case
def class_names_from_a_file(folder):
    Path(f"{folder}.txt").write_text("low\nhigh\n")
    name = layers.StringLookup(
        vocabulary=f"{folder}.txt", invert=True, num_oov_indices=0
    )
    scores = keras.Input((2,))
    keras.Model(scores, name(ops.argmax(scores, -1))).export(folder, verbose=False)
    Path(f"{folder}.txt").unlink()
    x = np.array([[0, 1], [1, 0], [2, 3], [5, 4]], "float32")
    return x, lambda x: np.array([b"low", b"high"], object)[x.argmax(-1)]


@case
def feature_space(folder):
    table = {
        "city": np.array([["Oslo"], ["Rome"], ["Oslo"], ["Lima"]], object),
        "user": np.array([["a"], ["b"], ["c"], ["d"]], object),
        "floor": np.array([[1], [3], [2], [3]], "int32"),
        "area": np.array([[30], [55], [120], [70]], "float32"),
        "age": np.array([[3], [80], [12], [41]], "float32"),
    }
    kinds = "string_categorical string_hashed integer_categorical float_normalized"
    space = keras.utils.FeatureSpace(
        dict(zip(table, [*kinds.split(), "float_discretized"], strict=True)),
        crosses=[("city", "floor")],
        num_discretization_bins=3,
    )
    space.adapt(tf.data.Dataset.from_tensors(table))
    dense = layers.Dense(2)
    model = keras.Model(space.get_inputs(), dense(space.get_encoded_features()))
    model.export(folder, verbose=False)
    return table, in_turn(space, dense)


@case
def jpeg_bytes(folder):
    crop = layers.CenterCrop(8, 8)  # It resizes an image that is too small.
    normalize = layers.Normalization(mean=[120, 110, 100], variance=[900, 800, 700])

    def decode(files):
        def one(file):
            return crop(tf.cast(tf.io.decode_jpeg(file, channels=3), "float32"))

        return normalize(tf.map_fn(one, files, fn_output_signature=tf.float32))

    class Decode(keras.Layer):
        def call(self, files):
            return decode(files)

    model = keras.Sequential([layers.Conv2D(2, 3), layers.GlobalMaxPooling2D()])
    joined(Decode(), model, raw_text()).export(folder, verbose=False)
    random = np.random.default_rng(0)
    shapes = (9, 14, 3), (20, 11, 1), (8, 8, 3), (5, 30, 3)
    files = [tf.io.encode_jpeg(random.integers(0, 256, s, "uint8")) for s in shapes]
    return to_numpy(tf.stack(files)), in_turn(decode, model)


@slow_case
def archive_with_a_function_of_untracked_layers(folder):
    tokenize, model = tokenizer(), classifier()
    archive = keras.export.ExportArchive()
    archive.add_endpoint("serve", lambda texts: model(tokenize(texts)), STRINGS)
    archive.write_out(folder, verbose=False)
    return TEXTS, in_turn(tokenize, model)


@slow_case
def archive_that_calls_its_other_endpoint(folder):
    tokenize, embed = tokenizer(output_sequence_length=3), layers.Embedding(12, 2)
    embed.build()
    archive = keras.export.ExportArchive()
    ids = [tf.TensorSpec((None, 3), tf.int32)]
    on_ids = archive.track_and_add_endpoint("on_ids", embed, ids)
    archive.add_endpoint(
        "serve", lambda x: on_ids(tf.cast(tokenize(x), "int32")), STRINGS
    )
    archive.add_variable_collection("table", embed.weights)
    archive.write_out(folder, verbose=False)
    return TEXTS, in_turn(tokenize, embed)


@case
def module_that_is_saved_again_with_other_weights(folder):
    module = tf.Module()
    module.steps = tokenize, model = [tokenizer(), classifier()]
    module.serve = tf.function(lambda texts: model(tokenize(texts)), STRINGS)
    module.serve(TEXTS)
    tf.saved_model.save(module, folder, signatures=module.serve.get_concrete_function())
    model.set_weights([weight * 2 for weight in model.get_weights()])
    tf.saved_model.save(module, folder)
    return TEXTS, in_turn(tokenize, model)


@slow_case
def numbers_only(folder):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(3, activation="gelu")])
    model.export(folder, verbose=False)
    return np.arange(8, dtype="float32").reshape(4, 2), lambda x: to_numpy(model(x))


@case
def feature_space_of_wide_columns_after_saving_and_loading(folder):
    table = {
        "user": np.int64([[2**40 + 1], [3_000_000_000], [7], [2**40 + 2**32 + 1]]),
        "second": np.float64([[0], [1], [2], [3]]) + 1.7e9,
    }
    space = keras.utils.FeatureSpace(
        {
            "user": "integer_categorical",
            "second": keras.utils.FeatureSpace.float_rescaled(1.0, -1.7e9),
        }
    )
    space.adapt(tf.data.Dataset.from_tensors(table))
    space.save(f"{folder}.keras")
    loaded = keras.saving.load_model(f"{folder}.keras")
    model = keras.Model(loaded.get_inputs(), loaded.get_encoded_features())
    model.export(folder, verbose=False)
    return table, lambda x: mapped(space, x)


class Noisy(keras.Layer):
    def call(self, x, training=True):
        return x + 100 if training else x


class Holder(keras.Layer):
    """It does not pass `training` on."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


def random_column(random):
    """Returns four rows, and a layer or function that makes floats of them."""
    ids = random.integers(2**32, 2**50, (4, 1))
    words = random.choice(["a", "b c", "é", ""], (4, 1)).astype(object)
    images = random.integers(0, 256, (4, 6, 6, 3)).astype("uint8")
    augment = [layers.RandomFlip(), layers.RandomRotation(0.3), Noisy()]
    augment = keras.Sequential(list(random.permutation(augment)))
    one_hot = {"output_mode": "one_hot"}
    choices = [
        (ids, lambda x: x // 3_600_000 % 24),
        (ids, layers.IntegerLookup(vocabulary=ids[:3, 0], **one_hot)),
        (ids, layers.Hashing(7, **one_hot)),
        (ids / 1.0, lambda x: ops.mod(x, 16.0)),
        (1 + np.float64([[-1], [1], [0], [2]]) / 1e12, layers.Discretization([1.0])),
        (ids.astype("int32"), lambda x: x % 5),
        (words, layers.StringLookup(vocabulary=["a", "é"], **one_hot)),
        (words, layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")),
        (random.random((4, 3), "float32"), Holder(Holder(Noisy()))),
        (random.random((4, 3), "float32"), layers.GaussianNoise(0.9)),
        (images, keras.Sequential([Holder(augment), layers.Rescaling(1 / 255)])),
        (images, keras.Sequential([layers.Resizing(4, 3), layers.Rescaling(1 / 255)])),
    ]
    return choices[random.integers(len(choices))]


def random_model(seed):
    def export(folder):
        random = np.random.default_rng(seed)
        columns = {name: random_column(random) for name in "abc"[: 1 + seed % 3]}
        table = {name: rows for name, (rows, _) in columns.items()}
        inputs = {
            name: keras.Input(
                rows.shape[1:], dtype=tf.as_dtype(rows.dtype).name, name=name
            )
            for name, rows in table.items()
        }
        features = [columns[name][1](x) for name, x in inputs.items()]
        features = [layers.Flatten()(ops.cast(x, "float32")) for x in features]
        prepare = keras.Model(inputs, ops.concatenate(features, -1))
        model = keras.Sequential([layers.Dropout(0.5), layers.Dense(2, "tanh")])
        joined(prepare, model, inputs).export(folder, verbose=False)
        return table, in_turn(lambda x: prepare(x, training=False), model)

    export.__name__ = f"random_model_{seed}"
    return export


for seed in range(40):
    (case if seed < 6 else slow_case)(random_model(seed))


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """For each selected case, the served and the expected answers at two sizes."""
    root, jobs, expected = tmp_path_factory.mktemp("exports"), {}, {}
    for item in request.session.items:
        if item.path == request.path:
            export = item.callspec.params["export"]
            name = export.__name__
            inputs, reference = export(str(root / name))
            jobs[name] = [first(size, inputs) for size in (1, 4)]
            expected[name] = list(map(reference, jobs[name]))
    (root / "jobs").write_bytes(pickle.dumps(jobs))
    run_python(SERVER, cwd=root)
    served = pickle.loads((root / "jobs").read_bytes())
    return {name: zip(served[name], expected[name], strict=True) for name in jobs}


def first(size, inputs):
    return tf.nest.map_structure(lambda x: x[:size], inputs)


@pytest.mark.parametrize("export", CASES)
def test_export_answers_as_the_pipeline_and_the_model_do(export, results):
    for served, expected in results[export.__name__]:
        if isinstance(expected, list):
            assert served == expected
        elif expected.dtype == object:
            assert_array_equal(served, expected, strict=True)
        else:
            assert_allclose(served, expected, atol=1e-5, equal_nan=False, strict=True)
