"""A pipeline reads current weights, and never damages them."""

import copy
import gc
import pickle
import threading
import weakref
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, foreign_only, mapped, only_on, to_numpy
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal
from reading import first, unbuffered

from keras_tfdata_patch._weights import mirrors

pytestmark = pytest.mark.core
X = np.ones((2, 1), "float32")
ONE = Dataset.from_tensors(1.0)


def linear_model():
    dense = layers.Dense(1, kernel_initializer="zeros", use_bias=False)
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.mark.parametrize(
    "use",
    [
        lambda x, v: x * v,
        lambda x, v: v * x,
        lambda x, v: np.ones((), "float32") * v,
        lambda x, v: ops.ones(()) * v,
        lambda x, v: ops.abs(v),
        # On its own backend, TensorFlow raises on a list of Keras variables.
        pytest.param(lambda x, v: tf.stack([v, v])[0], marks=foreign_only),
        lambda x, v: ops.cond(x > 0, lambda: v * 1, lambda: x),
        lambda x, v: tf.function(lambda: v * 1)(),
        lambda x, v: v,
    ],
)
def test_assignment_reaches_a_running_iterator(use):
    variable = keras.Variable(1.0)
    iterator = iter(unbuffered(ONE.repeat().map(lambda x: use(x, variable))))
    assert next(iterator) == 1
    variable.assign(2.0)
    assert next(iterator) == 2


def test_loaded_weights(tmp_path):
    model, donor = linear_model(), linear_model()
    dataset = Dataset.from_tensors(X).map(model)
    donor.set_weights([np.full((1, 1), 3.0)])
    donor.save_weights(tmp_path / "donor.weights.h5")
    model.load_weights(tmp_path / "donor.weights.h5")
    assert_allclose(first(dataset), X * 3)


def test_weights_read_on_constants_inside_a_layer():
    class Positions(layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(1, 1, embeddings_initializer="zeros")

        def call(self, x):
            return x + self.table(ops.arange(1))

    layer = Positions()
    dataset = ONE.map(layer)
    layer.set_weights([np.ones((1, 1))])
    assert first(dataset) == 2


@pytest.mark.parametrize("endless", [False, True])
def test_trained_weights_are_current_at_each_epoch(endless):
    model, read, at_start = linear_model(), [], []

    def label(x):
        seen = model(x)
        return x, tf.ensure_shape(
            tf.numpy_function(lambda y: read.append(y[0, 0]) or y + 1, [seen], x.dtype),
            X.shape,
        )

    dataset = Dataset.from_tensors(X).repeat(None if endless else 3).map(label)
    callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: at_start.append(model.get_weights()[0][0, 0])
    )
    model.fit(
        unbuffered(dataset),
        epochs=3,
        steps_per_epoch=3 if endless else None,
        callbacks=[callback],
        shuffle=False,
        verbose=0,
    )
    assert len(set(at_start)) == 3
    assert set(at_start) <= set(read)


@pytest.mark.parametrize("where", ["callback", "thread"])
def test_model_can_be_traced_while_it_is_fitted(where):
    model, results = linear_model(), []

    def trace():
        results.append(mapped(model, X)[0, 0])

    thread = threading.Thread(target=trace)

    def after_batch(batch, logs):
        if batch == 1:
            trace() if where == "callback" else thread.start()

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)
    data = np.ones((300, 1), "float32")
    model.fit(data, data, batch_size=1, callbacks=[callback], verbose=0)
    if where == "thread":
        thread.join()
    assert 0.3 < results[0] < 1.001


@only_on("torch")
@pytest.mark.parametrize("through_data", [False, True])
def test_in_place_updates_by_pytorch(through_data):
    import torch

    variable = keras.Variable(1.0)
    dataset = ONE.map(lambda x: x * variable)
    function = tf.function(lambda: variable * 1)
    iterate = tf.function(lambda: next(iter(dataset)))
    for read in (lambda: first(dataset), dataset.get_single_element, function, iterate):
        before = float(read())
        with torch.no_grad():
            (variable.value.data if through_data else variable.value).add_(1)
        assert read() == before + 1


@only_on("torch")
@pytest.mark.parametrize("size", [1, 512, 1024])
def test_write_through_data_is_seen_at_any_size(size):
    variable = keras.Variable(np.ones(size, "float32"))
    dataset = ONE.map(lambda x: x * variable)
    first(dataset)
    variable.value.data.mul_(0.5)
    assert_array_equal(first(dataset), np.full(size, 0.5))


@foreign_only
def test_iterator_refreshes_only_the_weights_that_it_reads():
    read, unread = keras.Variable(1.0, name="read"), keras.Variable(1.0, name="unread")
    datasets = [ONE.map(lambda x, v=v: x * v) for v in (read, unread)]
    with mock.patch.object(mirrors.Copy, "refresh", autospec=True) as refresh:
        first(datasets[0]), first(ONE)
    assert {call.args[0].name for call in refresh.call_args_list} == {"read"}


def test_function_that_creates_a_tf_variable_draws_and_follows_weights():
    weight, made = keras.Variable(1.0), []

    def scale(x):
        made[:] = made or [tf.Variable(2.0)]
        return x * made[0] * weight, keras.random.normal(())

    dataset = ONE.repeat(3).map(scale)
    weight.assign(3.0)
    scaled, draws = zip(*dataset.as_numpy_iterator(), strict=True)
    assert (scaled, len(set(draws))) == ((6, 6, 6), 3)


@foreign_only
def test_tf_function_that_reads_weights_can_still_be_saved(tmp_path):
    variable, module = keras.Variable(2.0), tf.Module()
    module.scale = tf.function(lambda x: x * variable, [tf.TensorSpec(())])
    signature = module.scale.get_concrete_function()
    tf.saved_model.save(module, str(tmp_path), signatures=signature)
    loaded = tf.saved_model.load(str(tmp_path))
    assert loaded.scale(3.0) == 6


def test_stateless_call_uses_the_given_weights():
    norm = layers.BatchNormalization(momentum=0.0)
    norm.build(X.shape)

    def batch_mean(x):
        state = [ops.zeros(1), ops.ones(1)]
        return norm.stateless_call(state[::-1], state, x, training=True)[1][0]

    assert mapped(batch_mean, X * 5) == 5
    assert norm.moving_mean.numpy() == 0


def test_normalization_follows_adapt():
    norm = layers.Normalization(axis=None)
    dataset = ONE.batch(1).map(norm)
    norm.adapt(np.array([-4.0, 4.0], "float32"))
    assert first(dataset) == 0.25


def make_writer(kind):
    if kind == "variable":
        variable = keras.Variable(0.0, name="total")
        return (lambda x: variable.assign_add(ops.sum(x))), [variable]
    if kind == "metric":
        metric = keras.metrics.Mean()
        return metric, metric.variables
    layer = (
        layers.BatchNormalization()
        if kind == "batch_norm"
        else layers.SimpleRNN(1, stateful=True)
    )
    layer.build((2, 1, 1))
    return (lambda x: layer(x, training=True)), layer.variables + list(
        getattr(layer, "states", [])
    )


@pytest.mark.parametrize("kind", ["variable", "metric", "batch_norm", "stateful_rnn"])
def test_writing_a_graph_value(kind):
    write, variables = make_writer(kind)
    before = np.concatenate([v.numpy().ravel() for v in variables])
    if NATIVE == "tensorflow":
        mapped(write, X[..., None])
    else:
        with pytest.raises(ValueError, match=r"variable '.+' inside a `tf\.data`"):
            mapped(write, X[..., None])
    after = np.concatenate([v.numpy().ravel() for v in variables])
    assert np.array_equal(before, after) == (NATIVE != "tensorflow")


@foreign_only
def test_one_copy_per_variable_that_is_freed_with_it():
    gc.collect()
    others = set(mirrors.mirrors)
    model = linear_model()
    datasets = [Dataset.from_tensors(X).map(model) for _ in range(3)]
    (key,) = set(mirrors.mirrors) - others
    resource = weakref.ref(mirrors.mirrors[key]._resource)
    with mock.patch.object(resource(), "assign") as assign:
        for dataset in datasets:
            first(dataset)
    assert not assign.called
    del model, datasets, dataset, assign
    gc.collect()
    gc.collect()  # TensorFlow dismantles a graph when its function is collected.
    assert key not in mirrors.mirrors and resource() is None


def test_layer_can_be_copied_after_use_in_a_map():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1), layers.Dropout(0.5)])
    count = len(model.variables)
    mapped(lambda x: model(x, training=True), X)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert len(twin.variables) == count
        assert_array_equal(to_numpy(twin(X)), to_numpy(model(X)))


@foreign_only
def test_iterator_checkpoint_needs_no_option(tmp_path):
    scale = keras.Variable(2.0)
    iterator = iter(Dataset.from_tensor_slices([1.0, 2.0]).map(lambda x: x * scale))
    next(iterator)
    checkpoint = tf.train.Checkpoint(iterator=iterator)
    path = checkpoint.save(tmp_path / "state")
    next(iterator)
    checkpoint.restore(path)
    assert next(iterator) == 4


def test_iterator_checkpoint_still_refuses_other_state(tmp_path):
    scale, counter = keras.Variable(2.0), tf.Variable(0.0)
    iterator = iter(ONE.map(lambda x: counter.assign_add(x) * scale))
    with pytest.raises(tf.errors.FailedPreconditionError):
        tf.train.Checkpoint(iterator=iterator).save(tmp_path / "state")
