"""Which route an endpoint takes, what the archive holds, and what it refuses."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import foreign_only, mapped, only_on, to_numpy
from keras import layers
from numpy.testing import assert_allclose

from keras_tfdata_patch._export import internals

pytestmark = pytest.mark.core
STRINGS = [tf.TensorSpec((None,), tf.string)]
TEXTS = tf.constant(["b a", "a"])


def text_model(*rest):
    tokenize = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)
    inputs = keras.Input((), dtype="string")
    return keras.Sequential([inputs, tokenize, layers.Embedding(4, 64), *rest])


def endpoint_of(model, fn=None):
    archive = keras.export.ExportArchive()
    archive.track(model)
    return archive, archive.add_endpoint("serve", fn or model.__call__, STRINGS)


@only_on("jax")
def test_what_jax2tf_converts_keeps_that_route():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    signature = [tf.TensorSpec((None, 2))]
    endpoint = keras.export.ExportArchive().track_and_add_endpoint(
        "f", model, signature
    )
    operations = endpoint.get_concrete_function().graph.get_operations()
    assert "XlaCallModule" in {operation.type for operation in operations}


@only_on("torch")
def test_torch_xla_is_tried_first_if_it_is_installed(monkeypatch):
    tried = []

    def export(resource, *args, **kwargs):
        tried.append(resource)
        raise RuntimeError("It cannot convert this model.")

    monkeypatch.setattr("torch.export.export", export)
    monkeypatch.setattr(
        internals.module_utils,
        "torch_xla",
        types.SimpleNamespace(available=True),
    )
    lookup = layers.IntegerLookup(vocabulary=[5, 7])
    model = keras.Sequential([keras.Input((), dtype="int32"), lookup])
    signature = [tf.TensorSpec((None,), tf.int32)]
    endpoint = keras.export.ExportArchive().track_and_add_endpoint(
        "f", model, signature
    )
    assert tried == [model]
    assert endpoint([7, 6]).numpy().tolist() == [2, 0]


@foreign_only
def test_weights_are_stored_once_as_variables(tmp_path):
    text_model(layers.Dropout(0.5)).export(str(tmp_path), verbose=False)
    stored = tf.train.list_variables(str(tmp_path / "variables" / "variables"))
    assert [shape for _, shape in stored].count([4, 64]) == 1
    loaded = tf.saved_model.load(str(tmp_path))
    assert [v.name for v in loaded.trainable_variables] == ["embeddings:0"]
    loaded.trainable_variables[0].assign(tf.ones((4, 64)))
    assert_allclose(loaded.serve(TEXTS), 1)


@foreign_only
def test_training_endpoint_draws_and_updates_the_archive_only():
    norm = layers.BatchNormalization(momentum=0.0)
    model = text_model(norm, layers.Dropout(0.5))
    archive, endpoint = endpoint_of(model, lambda x: model(x, training=True))
    assert np.any(endpoint(TEXTS) != endpoint(TEXTS))
    mean = model.get_weights()[0][[3, 2, 2, 0]].mean(0)
    assert_allclose(archive.non_trainable_variables[0], mean, atol=1e-6)
    assert not norm.moving_mean.numpy().any()


@foreign_only
def test_update_of_an_untracked_weight_is_refused():
    model, archive = (
        text_model(layers.BatchNormalization()),
        keras.export.ExportArchive(),
    )
    with pytest.raises(ValueError, match="of which it has no copy"):
        archive.add_endpoint("serve", lambda x: model(x, training=True), STRINGS)


def test_request_names_its_input_after_the_parameter(tmp_path):
    model = text_model()
    archive, _ = endpoint_of(model, lambda reviews: {"vectors": model(reviews)})
    archive.write_out(str(tmp_path), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    answer = loaded.signatures["serving_default"](reviews=TEXTS)
    assert_allclose(answer["vectors"], mapped(model, TEXTS))


@foreign_only
def test_function_that_an_endpoint_calls_still_follows_the_model():
    model = text_model()
    function = tf.function(lambda x: model(x), STRINGS)
    _, endpoint = endpoint_of(model, lambda x: function(x))
    assert_allclose(endpoint(TEXTS), mapped(model, TEXTS))
    model.set_weights([np.ones((4, 64))])
    assert_allclose(function(TEXTS), 1)


@foreign_only
def test_python_code_is_refused_and_leaves_the_name_free():
    model, archive = text_model(), keras.export.ExportArchive()

    def with_python(x):
        return model(tf.ensure_shape(tf.numpy_function(np.flip, [x], x.dtype), [None]))

    with pytest.raises(ValueError, match="cannot hold Python code"):
        archive.add_endpoint("serve", with_python, STRINGS)
    endpoint = archive.add_endpoint("serve", model.call, STRINGS)
    assert_allclose(endpoint(TEXTS), mapped(model, TEXTS))


@only_on("jax")
def test_options_of_jax2tf_are_not_dropped_in_silence(tmp_path):
    with pytest.raises(ValueError, match=r"Leave out \['is_static'\]"):
        text_model().export(str(tmp_path), is_static=True)


@foreign_only
def test_subclassed_model_needs_a_signature(tmp_path):
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.lookup = layers.StringLookup(vocabulary=["a"])
            self.embed = layers.Embedding(2, 3)

        def call(self, words):
            return self.embed(self.lookup(words))

    model = Tagger()
    assert model(keras.Input((), dtype="string")).shape == (None, 3)
    with pytest.raises(ValueError, match="Pass an `input_signature`"):
        model.export(str(tmp_path))
    _, endpoint = endpoint_of(model)
    assert_allclose(to_numpy(endpoint(TEXTS)), model.get_weights()[0])


@foreign_only
def test_module_stores_the_weights_of_its_layers_as_variables(tmp_path):
    module = tf.Module()
    module.model = model = text_model()
    module.serve = tf.function(lambda x: model(x), STRINGS)
    tf.saved_model.save(module, str(tmp_path))
    stored = tf.train.list_variables(str(tmp_path / "variables" / "variables"))
    assert [shape for _, shape in stored].count([4, 64]) == 1


def test_endpoint_does_not_train_unless_it_asks_to():
    noise = keras.Sequential([keras.Input((8, 8, 1)), layers.RandomInvert((1, 1))])
    archive, images = keras.export.ExportArchive(), np.zeros((1, 8, 8, 1), "float32")
    archive.track(noise)
    signature = [tf.TensorSpec((None, 8, 8, 1))]
    plain = archive.add_endpoint("plain", lambda x: noise(x), signature)
    assert plain(images).numpy().max() == 0
    assert mapped(lambda x: noise(x, training=True), images).max() == 255


def test_session_finds_the_weights_of_a_module_whose_layers_could_draw(tmp_path):
    module = tf.Module()
    module.model = model = text_model(layers.Dropout(0.5))
    module.serve = tf.function(lambda texts: {"y": model(texts)}, STRINGS)
    tf.saved_model.save(module, str(tmp_path), signatures=module.serve)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        signature = graph.signature_def["serving_default"]
        request = {signature.inputs["texts"].name: ["b a"]}
        got = session.run(signature.outputs["y"].name, request)
    assert_allclose(got[0], model.get_weights()[0][[3, 2]])


@only_on("torch")
@pytest.mark.parametrize(
    "make", [lambda: layers.IntegerLookup(vocabulary=[3]), lambda: layers.Hashing(3)]
)
def test_export_that_would_lose_its_input_is_refused(make, tmp_path):
    model = keras.Sequential([keras.Input((1,), dtype="int64"), make()])
    with pytest.raises(ValueError, match="would hold a constant"):
        model.export(str(tmp_path / "model.onnx"), format="onnx")
    assert not list(tmp_path.iterdir())
