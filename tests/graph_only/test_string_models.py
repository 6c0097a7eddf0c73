"""`fit`, `evaluate` and `predict` on a model that starts with strings.

The oracle is the model without its front, given what the front makes in a pipeline.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, foreign_only, mapped
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core
TEXTS = np.array(["up up", "down", "up down down", "", "what up", "down down"] * 2)
LABELS = np.arange(12, dtype="float32")[:, None] % 5
WEIGHTS = np.linspace(0.5, 2, 12, dtype="float32")
QUIET = {"shuffle": False, "verbose": 0, "epochs": 2}


def tokenizer(**options):
    options = options or {"output_sequence_length": 3}
    return layers.TextVectorization(vocabulary=["up", "down"], **options)


def head():
    fixed = {"embeddings_initializer": keras.initializers.RandomNormal(seed=1)}
    return [
        layers.Embedding(4, 2, **fixed),
        layers.GlobalMaxPooling1D(),
        layers.Dense(1, kernel_initializer="ones"),
    ]


def compiled(model, **options):
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse", **options)
    return model


def raw():
    return keras.Input((), dtype="string")


def nested():
    text = raw()
    inner = keras.Sequential([raw(), tokenizer(), *head()])
    return keras.Model(text, inner(text))


MODELS = {
    "sequential": lambda: keras.Sequential([raw(), tokenizer(), *head()]),
    "no input": lambda: keras.Sequential([tokenizer(), *head()]),
    "nested": nested,
}
#: The arguments of `fit`, given the column.
DATA = {
    "dataset": lambda x: {
        "x": Dataset.from_tensor_slices((x, LABELS, WEIGHTS)).batch(5),
        "validation_data": Dataset.from_tensor_slices((x, LABELS)).batch(7),
    },
    "arrays": lambda x: {
        "x": x,
        "y": LABELS,
        "batch_size": 5,
        "sample_weight": WEIGHTS,
        "validation_data": (x[:3], LABELS[:3]),
    },
    "split": lambda x: {"x": x, "y": LABELS, "validation_split": 0.25},
}


@pytest.mark.parametrize(
    ("kind", "data"),
    [*(("sequential", x) for x in DATA), ("no input", "dataset"), ("nested", "split")],
)
def test_model_trains_as_its_back_does_on_tokens(kind, data):
    model, back = compiled(MODELS[kind]()), compiled(keras.Sequential(head()))
    texts, tokens = TEXTS.astype(object), mapped(tokenizer(), TEXTS)
    got = model.fit(**DATA[data](texts), **QUIET).history
    expected = back.fit(**DATA[data](tokens), **QUIET).history
    for name in ("loss", "val_loss"):
        assert_allclose(got[name], expected[name], rtol=1e-5)
    assert_allclose(
        model.predict(texts, verbose=0), back.predict(tokens, verbose=0), rtol=1e-5
    )
    assert_allclose(
        model.evaluate(texts, LABELS, verbose=0),
        back.evaluate(tokens, LABELS, verbose=0),
        rtol=1e-5,
    )


def test_columns_of_strings_large_ids_and_numbers():
    ids = 2**40 + 2**32 * (np.arange(12)[:, None] % 3)
    table = {"text": TEXTS.astype(object), "user": ids, "price": LABELS / 2}
    text = keras.Input((), dtype="string", name="text")
    user = keras.Input((1,), dtype="int64", name="user")
    price = keras.Input((1,), name="price")
    known = layers.IntegerLookup(vocabulary=ids[:2, 0], output_mode="one_hot")
    scale = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    features = [tokenizer(output_mode="count")(text), known(user), scale(price)]
    inputs = {"text": text, "user": user, "price": price}
    model = compiled(keras.Model(inputs, layers.Concatenate()(features)))
    got = model.predict(table, verbose=0)
    assert_array_equal(
        got[:3, :6], [[0, 2, 0, 0, 1, 0], [0, 0, 1, 0, 0, 1], [0, 1, 2, 1, 0, 0]]
    )
    model.fit(table, np.zeros_like(got), **QUIET)
    assert scale.get_weights()[0] < 1  # It reads no string, so it trains.


def test_callbacks_saving_and_backups_see_the_whole_model(tmp_path):
    def fit(model, *callbacks):
        batches = Dataset.from_tensor_slices((TEXTS, LABELS)).shuffle(12, seed=1)
        compiled(model).fit(batches.batch(4), callbacks=list(callbacks), **QUIET)
        return model

    def kill(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    make, path = MODELS["sequential"], tmp_path / "model.keras"
    unbroken = fit(make(), keras.callbacks.ModelCheckpoint(path))
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    with pytest.raises(KeyboardInterrupt):
        fit(make(), backup, keras.callbacks.LambdaCallback(on_epoch_begin=kill))
    resumed = fit(make(), keras.callbacks.BackupAndRestore(str(tmp_path / "backup")))
    texts = Dataset.from_tensors(TEXTS)
    for model in (resumed, keras.saving.load_model(path)):
        assert_array_equal(*(m.predict(texts, verbose=0) for m in (model, unbroken)))


@foreign_only
def test_front_that_would_have_to_train_is_refused_until_it_is_frozen():
    embed, text = layers.Embedding(4, 2), raw()
    mean = layers.Lambda(lambda x: tf.reduce_mean(x, 1), output_shape=(2,))
    ids = layers.Lambda(lambda x: keras.ops.cast(x > 0, "int32"))
    features = layers.Hashing(3)(ids(mean(embed(tokenizer()(text)))))
    model = keras.Model(text, layers.Dense(1)(features))
    with pytest.raises(ValueError, match=r"would train '.*embeddings'.*`trainable`"):
        compiled(model).fit(TEXTS, LABELS, **QUIET)
    embed.trainable = False
    assert len(compiled(model).fit(TEXTS, LABELS, **QUIET).history["loss"]) == 2


@foreign_only
def test_subclassed_model_is_told_what_to_write():
    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.tokenize, self.rest = tokenizer(), keras.Sequential(head())

        def call(self, texts):
            return self.rest(self.tokenize(texts))

    with pytest.raises(TypeError, match=r"subclassed one.*keras.Sequential"):
        compiled(Classifier()).fit(Dataset.from_tensors((TEXTS, LABELS)), **QUIET)


def test_input_with_one_text_in_each_row():
    text, score = keras.Input((1,), dtype="string"), head()[-1]
    model = keras.Model(text, score(tokenizer(output_mode="count")(text)))
    texts = Dataset.from_tensors([["up up"], ["down"]])
    assert model.predict(texts, verbose=0).tolist() == [[2], [1]]


def test_model_that_is_all_front_predicts():
    model = keras.Sequential([raw(), tokenizer()])
    texts = Dataset.from_tensors(["down what"])
    assert model.predict(texts, verbose=0).tolist() == [[3, 1, 0]]


@foreign_only
def test_model_that_returns_strings_is_refused():
    model = keras.Sequential(
        [raw(), tokenizer(), layers.StringLookup(vocabulary=["a"], invert=True)]
    )
    with pytest.raises(TypeError, match="returns strings"):
        model.predict(TEXTS, verbose=0)


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
@pytest.mark.parametrize("bad", [0, 3])
def test_bad_element_leaves_the_model_its_weights(method, bad, tmp_path):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    before = model.get_weights()
    rows = [["1"]] * bad + [["one"], ["1"]]
    numbers = Dataset.from_tensor_slices(rows).map(tf.strings.to_number).batch(1)
    with pytest.raises(Exception, match="could not correctly convert"):
        getattr(model, method)(numbers.map(lambda x: (x, x)), verbose=0)
    model.save(tmp_path / "model.keras")
    for kept in (model, keras.saving.load_model(tmp_path / "model.keras")):
        for got, expected in zip(kept.get_weights(), before, strict=True):
            assert_array_equal(got, expected)
