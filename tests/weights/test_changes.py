"""A pipeline follows what its layers hold, or raises when it is read."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, collect, foreign_only, only_on, to_numpy
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal
from reading import READERS, first, unbuffered

from keras_tfdata_patch import explain, native_scope

pytestmark = pytest.mark.core
X = np.ones((1, 2), "float32")
ONE = Dataset.from_tensors(1.0)
WORDS = Dataset.from_tensors(["a", "b"])


def dense(value=1.0):
    layer = layers.Dense(1, use_bias=False, name="dense")
    layer.build(X.shape)
    layer.set_weights([np.full((2, 1), value)])
    return layer


@pytest.mark.parametrize("kind", [layers.StringLookup, layers.TextVectorization])
def test_new_iterator_follows_a_new_vocabulary(kind):
    layer = kind()
    layer.adapt(["a", "a", "b"])
    dataset = WORDS.map(layer).prefetch(1)
    nested = ONE.flat_map(lambda _: WORDS.map(layer))
    made_inside = tf.function(lambda: WORDS.map(layer).get_single_element())
    captured = tf.function(lambda: dataset.get_single_element())
    seen = []
    for change in (lambda: layer.set_vocabulary(["c", "b", "a"]), lambda: None):
        expected = to_numpy(layer(["a", "b"]))
        for got in (first(dataset), first(nested), made_inside(), captured()):
            assert_array_equal(got, expected)
        seen.append(expected)
        change()
    assert not np.array_equal(*seen)


def test_vocabulary_may_come_after_the_map():
    lookup = layers.StringLookup()
    dataset = WORDS.map(lookup)
    lookup.adapt(["b", "b", "a"])
    assert first(dataset).tolist() == [2, 1]


@pytest.mark.parametrize("reader", READERS)
def test_running_iterator_refuses_another_vocabulary(reader):
    lookup = layers.StringLookup(vocabulary=["a", "b"], name="words")
    read = READERS[reader](iter(WORDS.repeat().map(lookup)))
    lookup.set_vocabulary(["a", "b"])
    assert read().numpy().tolist() == [1, 2]
    lookup.set_vocabulary(["b", "a"])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"vocabulary of layer 'words'.*iter\("):
            read()


class Scale(layers.Layer):
    def adapt(self, data):
        self.scale = float(np.max(data))

    def call(self, x):
        return x / self.scale


@pytest.mark.parametrize("kind", ["bin_boundaries", "idf_weights", "scale"])
def test_adapted_constants_are_refused_once_they_differ(kind):
    layer, old, new = {
        "bin_boundaries": (layers.Discretization(num_bins=2), [1.0, 2.0], [5.0, 9.0]),
        "idf_weights": (
            layers.TextVectorization(output_mode="tf_idf"),
            ["a"],
            ["a"] * 3,
        ),
        "scale": (Scale(), [1.0], [2.0]),
    }[kind]
    layer.adapt(np.array(old))
    dataset = Dataset.from_tensors(old).map(layer)
    layer.adapt(np.array(old))
    first(dataset)
    layer.adapt(np.array(new))
    with pytest.raises(RuntimeError, match=f"another `{kind}.*`Dataset.map` again"):
        first(dataset)
    assert_allclose(
        first(Dataset.from_tensors(old).map(layer)), to_numpy(layer(np.array(old)))
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers[0].enable_lora(1),
        lambda model: model.quantize("int8"),
        lambda model: model.add(layers.ReLU()),
    ],
    ids=["lora", "quantize", "add"],
)
def test_layer_with_other_parts_is_refused(change):
    model = keras.Sequential([keras.Input((2,)), dense()])
    dataset = Dataset.from_tensors(X).repeat().map(model)
    running = iter(dataset)
    change(model)
    for read in (lambda: iter(dataset), lambda: next(running)):
        with pytest.raises(RuntimeError, match=r"gained, lost or replaced '.*map"):
            read()
    assert_allclose(first(Dataset.from_tensors(X).map(model)), to_numpy(model(X)))


def test_change_is_noticed_behind_a_function_that_was_traced_before():
    layer = dense()
    function = tf.function(lambda x: layer(x))
    first(Dataset.from_tensors(X).map(lambda x: function(x)))
    dataset = Dataset.from_tensors(X).map(lambda x: function(x))
    layer.enable_lora(1)
    with pytest.raises(RuntimeError, match=r"`tf\.function`"):
        first(dataset)


def test_change_is_noticed_in_a_layer_that_is_not_called():
    layer, norm = dense(), layers.Normalization(axis=None)
    lookup = layers.StringLookup(vocabulary=["a", "b"])
    norm.adapt(np.float32([-1, 1]))
    refused = [
        Dataset.from_tensors(X).map(layer.call),
        Dataset.from_tensors(X).map(lambda x: ops.matmul(x, layer.kernel)),
        ONE.batch(1).map(lambda x: norm(x) + norm.mean),
    ]
    followed = WORDS.map(lookup.call)
    layer.enable_lora(1)
    norm.adapt(np.float32([1, 3]))
    lookup.set_vocabulary(["b", "a"])
    assert first(followed).tolist() == [2, 1]
    for dataset in refused:
        with pytest.raises(RuntimeError, match=r"`Dataset\.map` again"):
            first(dataset)


def test_change_is_noticed_whatever_code_has_read_the_layer():
    held = {"dense": dense(), "norm": layers.Normalization(axis=None)}
    held["norm"].adapt(np.float32([-1, 1]))

    def read(layer, attribute):
        return getattr(held[layer], attribute)

    class Restore(layers.Layer):
        def call(self, x):
            return x * ops.sqrt(read("norm", "variance"))

    projected = Dataset.from_tensors(X).map(lambda x: x @ read("dense", "kernel"))
    restored = ONE.map(Restore())
    held["dense"].set_weights([np.full((2, 1), 3.0)])
    assert (first(projected), first(restored)) == (6, 1)
    held["dense"].enable_lora(1)
    held["norm"].adapt(np.float32([-2, 2]))
    with pytest.raises(RuntimeError, match="'dense' has gained"):
        first(projected)
    with pytest.raises(RuntimeError, match="another `variance`"):
        first(restored)


class Settings(layers.Layer):
    def __init__(self):
        super().__init__()
        self.rate, self._gain, self.activation = 1.0, 1.0, ops.abs
        self.sizes, self.table, self.unread, self.calls = [1.0], np.ones(1, "f"), 0, 0

    def call(self, x):
        self.calls += 1
        return self.activation(
            x * self.rate * self._gain * self.sizes[0] * self.table[0]
        )


@pytest.mark.parametrize("on_constants", [False, True])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rate", lambda layer: setattr(layer, "rate", 2.0)),
        ("_gain", lambda layer: setattr(layer, "_gain", 2.0)),
        ("activation", lambda layer: setattr(layer, "activation", ops.negative)),
        ("sizes", lambda layer: layer.sizes.insert(0, 2.0)),
        ("table", lambda layer: layer.table.fill(2.0)),
    ],
)
def test_setting_that_was_read_is_named_once_it_differs(name, change, on_constants):
    layer = Settings()
    dataset = ONE.map(lambda x: layer(ops.ones(()) if on_constants else x))
    layer.rate, layer.unread = float("1"), 1
    assert first(dataset) == to_numpy(layer(ops.ones(())))
    assert "the old value" not in str(explain(dataset))
    change(layer)
    assert f"the old value of {layer.name}.{name}," in str(explain(dataset))


def test_part_of_a_model_that_is_not_read_may_change():
    model = keras.Sequential([keras.Input((2,)), layers.Rescaling(2.0), dense()])
    dataset = Dataset.from_tensors(X).map(lambda x: model.layers[0](x))
    model.layers[1].enable_lora(1)
    assert_array_equal(first(dataset), X * 2)


def test_ordinary_use_of_a_model_is_no_change():
    model = keras.Sequential([dense(), layers.Dropout(0.5)])
    dataset = Dataset.from_tensors(X).map(model)
    model.build(X.shape)
    model.compile("sgd", "mse", metrics=["mae"])
    model.fit(X, X[:, :1], verbose=0)
    model.trainable = False
    assert_allclose(first(dataset), to_numpy(model(X)))


@pytest.mark.parametrize("reader", READERS)
def test_running_iterator_follows_normalization(reader):
    norm = layers.Normalization(axis=None)
    norm.adapt(np.float32([-1, 1]))
    read = READERS[reader](iter(unbuffered(ONE.repeat().batch(1).map(norm))))
    assert read() == 1
    norm.adapt(np.float32([-4, 4]))
    assert read() == 0.25


def test_fit_with_one_iterator_follows_normalization():
    norm = layers.Normalization(axis=None)
    norm.adapt(np.float32([-1, 1]))
    data = Dataset.from_tensors(X).repeat().map(lambda x: (x * 0, norm(x)[:, :1]))
    adapt = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: norm.adapt(np.float32([-2, 2]))
    )
    model = keras.Sequential([dense()])
    model.compile("sgd", "mae")
    options = {"epochs": 2, "steps_per_epoch": 20, "shuffle": False, "verbose": 0}
    history = model.fit(unbuffered(data), callbacks=[adapt], **options)
    assert history.history["loss"] == pytest.approx([1, 0.5], abs=0.06)


def test_generator_that_is_seeded_again_is_followed():
    def noise(generator):
        draw = Dataset.range(4).map(lambda _: keras.random.normal((), seed=generator))
        return unbuffered(draw)

    expected = collect(noise(keras.random.SeedGenerator(2)))
    for read_before in (0, 2):
        generator = keras.random.SeedGenerator(1)
        dataset = noise(generator)
        iterator = iter(dataset) if read_before else None
        before = [next(iterator) for _ in range(read_before)]
        generator.state.assign([2, 0])
        assert_array_equal(list(iterator or dataset), expected[read_before:])
        assert not np.isin(before, expected).any()


@pytest.mark.parametrize("kind", ["own", "unbuilt", "closure"])
def test_layer_on_constants_follows_its_weights(kind):
    outside = keras.Variable(np.zeros((3, 1), "float32"))
    layer = layers.Embedding(3, 1)
    if kind == "own":
        layer.build()
    elif kind == "closure":
        layer = layers.Lambda(lambda i: ops.take(outside, i, axis=0))
    dataset = ONE.map(lambda x: x * layer(ops.arange(3)))
    (layer.weights or [outside])[0].assign([[1.0], [2.0], [3.0]])
    assert first(dataset).ravel().tolist() == [1, 2, 3]


@foreign_only
def test_native_code_on_constants_is_refused_once_its_weights_differ():
    weight = keras.Variable([1.0, 2.0], name="gain")
    layer = layers.Lambda(lambda x: (x * weight).reshape(2, 1))
    dataset = ONE.map(lambda x: x * layer(ops.ones(2)))
    weight.assign([1.0, 2.0])
    assert first(dataset).tolist() == [[1], [2]]
    weight.assign([3.0, 4.0])
    with pytest.raises(RuntimeError, match=f"'gain', which '{NATIVE}' code has read"):
        first(dataset)


@foreign_only
@pytest.mark.parametrize("read", [ops.convert_to_numpy, lambda y: float(ops.sum(y))])
def test_python_may_read_a_layer_on_constants_until_its_weights_differ(read):
    layer = dense()
    dataset = ONE.map(lambda x: x * read(layer(X)))
    assert first(dataset) == 2
    layer.set_weights([np.zeros((2, 1))])
    with pytest.raises(RuntimeError, match="code has read, has changed"):
        first(dataset)


@foreign_only
def test_native_scope_asks_for_a_constant():
    layer = dense()
    dataset = ONE.map(lambda x: x * native_scope()(layer)(X))
    layer.set_weights([np.zeros((2, 1))])
    assert first(dataset) == 2


@only_on("torch")
@pytest.mark.parametrize(
    "use",
    [
        lambda x, p: x * p,
        lambda x, p: p * x,
        lambda x, p: ops.multiply(x, p),
        lambda x, p: ops.abs(p),
        lambda x, p: tf.multiply(x, p),
        lambda x, p: tf.stack([p, x])[0],
        lambda x, p: ops.cast(p, "float16"),
        lambda x, p: layers.ReLU()(p),
        lambda x, p: p,
    ],
)
def test_parameter_is_followed(use):
    import torch

    gain = torch.nn.Parameter(torch.tensor(1.0))
    iterator = iter(unbuffered(ONE.repeat().map(lambda x: use(x, gain))))
    assert next(iterator) == 1
    gain.data += 1
    assert next(iterator) == 2


@only_on("torch")
@pytest.mark.parametrize("use", [lambda p: p * 1, lambda p: p.data, lambda p: p.abs()])
def test_what_pytorch_computes_from_a_parameter_is_refused_once_it_differs(use):
    import torch

    gain = torch.nn.Parameter(torch.tensor(1.0))
    dataset = ONE.map(lambda x: x * use(gain))
    asked_for = ONE.map(lambda x: x * gain.item())
    assert first(dataset) == 1
    gain.data += 1
    with pytest.raises(RuntimeError, match=r"Parameter of shape \(\).*`keras.ops`"):
        first(dataset)
    assert first(asked_for) == 1


def test_snapshot_serves_only_what_the_present_weights_made(tmp_path):
    def stored(layer):
        return Dataset.from_tensors(X).repeat(3).map(layer).snapshot(str(tmp_path))

    dataset = stored(layer := dense(1))
    for value in (1, 2, 1):
        layer.set_weights([np.full((2, 1), value)])
        assert_array_equal(collect(dataset).ravel(), [2 * value] * 3)
    assert first(stored(dense(2))) == 4
    assert len(list(tmp_path.iterdir())) == 2


def test_snapshot_that_is_being_written_keeps_its_weights(tmp_path):
    layer = dense(1)
    dataset = Dataset.from_tensors(X).repeat(9).map(layer).snapshot(str(tmp_path))
    iterator = iter(unbuffered(dataset))
    next(iterator)
    layer.set_weights([np.zeros((2, 1))])
    with pytest.raises(RuntimeError, match="`snapshot`"):
        next(iterator)
    with pytest.raises(tf.errors.OutOfRangeError):
        while True:  # As a thread that fills a buffer would.
            tf.raw_ops.IteratorGetNext(
                iterator=iterator._iterator_resource,
                output_types=[tf.float32],
                output_shapes=[(1, 1)],
            )
    layer.set_weights([np.ones((2, 1))])
    assert_array_equal(collect(dataset).ravel(), [2] * 9)


@pytest.fixture(scope="module")
def distribute():
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    worker = service.WorkerServer(
        service.WorkerConfig(dispatcher.target.split("/")[-1])
    )
    yield lambda **kw: service.distribute("parallel_epochs", dispatcher.target, **kw)
    worker._stop(), dispatcher._stop()


def test_service_gets_new_weights_and_words_with_each_iterator(distribute):
    scale, lookup = keras.Variable(1.0), layers.StringLookup(vocabulary=["a", "b"])
    dataset = WORDS.repeat(2).map(lambda x: ops.cast(lookup(x), "float32") * scale)
    dataset = dataset.apply(distribute())
    running = iter(dataset)
    assert next(running).numpy().tolist() == [1, 2]
    scale.assign(5)
    with pytest.raises(RuntimeError, match="workers of the service"):
        next(running)
    assert first(dataset).tolist() == [5, 10]
    lookup.set_vocabulary(["b", "a"])
    assert first(dataset).tolist() == [10, 5]


def test_shared_job_of_the_service_is_refused_after_a_change(distribute):
    scale = keras.Variable(1.0, name="scale")
    dataset = ONE.map(lambda x: x * scale).apply(distribute(job_name="shared"))
    assert first(dataset) == 1
    scale.assign(5.0)
    with pytest.raises(RuntimeError, match=r"'scale.*`job_name`"):
        first(dataset)


@foreign_only
def test_fit_shows_one_set_of_weights_in_each_epoch_and_a_callback_at_once():
    norm, level, seen = layers.BatchNormalization(momentum=0.5), keras.Variable(0.0), []
    model = keras.Sequential([keras.Input((1,)), norm])
    model.compile("sgd", "mse")

    def note(*values):
        seen.append(tuple(value.item() for value in values))
        return np.float32([[5], [7]])

    def read(_):
        values = [
            ops.convert_to_tensor(x) for x in (norm.beta, norm.moving_mean, level)
        ]
        x = tf.ensure_shape(tf.numpy_function(note, values, "float32"), (2, 1))
        return x, x * 3

    class Raise(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            level.assign_add(len(self.model.layers))  # On JAX, it gets the weights.

    dataset = unbuffered(Dataset.range(6).map(read))
    model.fit(dataset, epochs=2, callbacks=[Raise()], shuffle=False, verbose=0)
    one, two = seen[-12:-6], seen[-6:]
    assert {row[:2] for row in one} == {(0, 0)}
    assert len({row[:2] for row in two}) == 1 and all(two[0][:2])
    assert one[0][2] < one[-1][2] < two[-1][2]
