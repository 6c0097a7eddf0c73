"""Layers return and take Python values, in every kind of model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, mapped, to_numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from numpy.testing import assert_allclose

from keras_tfdata_patch import compute_output_spec

pytestmark = pytest.mark.core
register = keras.saving.register_keras_serializable("test_python_values")


@register
class Embed(layers.Layer):
    def __init__(self, stride=4, as_tensors=False, **kwargs):
        super().__init__(**kwargs)
        self.project = layers.Conv2D(8, 7, strides=stride, padding="same")
        self.norm = layers.LayerNormalization()
        self.as_tensors = as_tensors

    def call(self, x):
        x = self.project(x)
        batch, h, w, depth = ops.shape(x)
        x = self.norm(ops.reshape(x, (batch, h * w, depth)))
        if self.as_tensors:
            return x, ops.convert_to_tensor(h), ops.convert_to_tensor(w)
        return x, h, w


@register
class Block(layers.Layer):
    """Attention with spatial reduction, as in SegFormer."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.reduce = layers.Conv2D(8, 2, strides=2, padding="same")
        self.attend = layers.MultiHeadAttention(1, 4)

    def call(self, x, h, w):
        batch = ops.shape(x)[0]
        keys = self.reduce(ops.reshape(x, (batch, h, w, 8)))
        return x + self.attend(x, ops.reshape(keys, (batch, -1, 8)))


@register
class Grid(layers.Layer):
    def call(self, x, h=None, w=None):
        if h is None:
            x, h, w = x
        return ops.reshape(x, (-1, h, w, x.shape[-1]))


@register
class Mixed(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(1)

    def call(self, x):
        extras = {"flag": True, "name": "a", "none": None, "rate": 0.1, "shape": (2, 3)}
        return {"y": self.dense(x), **extras}


EXTRAS = {"flag": True, "name": "a", "none": None, "rate": 0.1, "shape": (2, 3)}


def extras_of(outputs):
    return {key: value for key, value in outputs.items() if key != "y"}


def images(*shape):
    return np.random.default_rng(0).random(shape, "float32")


def test_known_sizes_come_back_as_ints():
    x, h, w = Embed()(keras.Input((16, 24, 3)))
    assert (type(h), h, w) == (int, 4, 6)
    assert layers.Reshape((h, w, 8))(x).shape == (None, 4, 6, 8)


@pytest.mark.parametrize("size", [16, None])
def test_sizes_wrapped_in_tensors_leave_the_layer_built(size, recwarn):
    layer = Embed(as_tensors=True)
    inputs = keras.Input((size, size, 3))
    model = keras.Model(inputs, layer(inputs))
    assert layer.built and len(layer.weights) == 4
    assert not [w for w in recwarn if "unbuilt" in str(w.message)]
    assert int(model(images(1, 16, 16, 3))[1]) == 4


@pytest.mark.parametrize("stride", [4, 16, 32])
def test_unknown_sizes_are_never_frozen(stride):
    # PyTorch's two stand-in sizes, 83 and 89, give the same result over 16.
    inputs = keras.Input((None, 64, 3))
    x, h, w = Embed(stride)(inputs)
    assert isinstance(h, keras.KerasTensor) and h.shape == ()
    assert (x.shape, w) == ((None, None, 8), 64 // stride)
    _, h, _ = keras.Model(inputs, (x, h, w))(images(1, 160, 64, 3))
    assert h == 160 // stride


def test_static_shape_attribute_is_not_frozen_to_none():
    class Width(layers.Layer):
        def call(self, x):
            return x, x.shape

    inputs = keras.Input((None,))
    x, (batch, width) = Width()(inputs)
    assert isinstance(batch, keras.KerasTensor) and isinstance(width, keras.KerasTensor)
    model = keras.Model(inputs, (x, width))
    assert model(images(2, 5))[1] == 5
    with pytest.raises(ValueError, match=r"keras\.ops\.shape"):
        Dataset.from_tensor_slices(images(2, 5)).batch(2).map(model)


def encoder(size):
    inputs = x = keras.Input((size, size, 3))
    for stride in (4, 2):
        x, h, w = Embed(stride)(x)
        x = Grid()(Block()(x, h, w), h, w)
    return keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling2D()(x)))


@pytest.mark.parametrize("size", [pytest.param(16, marks=pytest.mark.slow), None])
def test_segformer_encoder_trains_saves_and_reloads(size, tmp_path):
    model, x = encoder(size), images(4, 16, 16, 3)
    model.compile(keras.optimizers.SGD(1e-4), "mse", jit_compile=NATIVE != "torch")
    losses = model.fit(x, np.full((4, 1), 5.0), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    x = x if size else images(2, 24, 8, 3)
    expected = model.predict(x, verbose=0)
    assert_allclose(loaded.predict(x, verbose=0), expected, atol=1e-5)
    assert_allclose(mapped(loaded, x), expected, atol=1e-4)


def test_arithmetic_on_unknown_sizes_stays_usable_as_a_size():
    inputs = keras.Input((None, None, 3))
    x, h, w = Embed()(inputs)
    model = keras.Model(inputs, Grid()(x, h * w // 2, 2))
    assert model.output_shape == (None, None, 2, 8)
    assert model.predict(images(1, 8, 16, 3), verbose=0).shape == (1, 4, 2, 8)


@pytest.mark.parametrize("size", [16, None])
def test_nested_model_passes_its_values_on(size):
    inner_inputs = keras.Input((None, None, 3))
    inner = keras.Model(inner_inputs, Embed()(inner_inputs))
    inputs = keras.Input((size, size, 3))
    x, h, w = inner(inputs)
    assert h == 4 if size else isinstance(h, keras.KerasTensor)
    model = keras.Model(inputs, Grid()(x, h, w))
    assert tuple(model(images(1, 16, 16, 3)).shape) == (1, 4, 4, 8)


def test_sequential_passes_on_the_sizes_of_each_input():
    model = keras.Sequential([Embed(), Grid()])
    assert tuple(model(images(1, 16, 16, 3)).shape) == (1, 4, 4, 8)
    assert tuple(model(images(2, 8, 24, 3)).shape) == (2, 2, 6, 8)


def test_lambda_layer_returns_values():
    _, name, width = layers.Lambda(lambda x: (x, "a", x.shape[1]))(keras.Input((3,)))
    assert (name, width) == ("a", 3)


def test_number_that_depends_on_training_flows_on():
    class Phase(layers.Layer):
        def call(self, x, training=False):
            return x, 2.0 if training else 1.0

    class Scale(layers.Layer):
        def call(self, x, factor):
            return x * factor

    inputs = keras.Input((1,))
    model = keras.Model(inputs, Scale()(*Phase()(inputs)))
    assert to_numpy(model(np.ones((1, 1)), training=True)) == 2
    assert to_numpy(model(np.ones((1, 1)), training=False)) == 1


def test_constant_that_changes_is_an_error():
    class Mode(layers.Layer):
        def call(self, x, training=False):
            return x, "train" if training else "test"

    inputs = keras.Input((1,))
    model = keras.Model(inputs, Mode()(inputs))
    with pytest.raises(
        ValueError, match=r"returned 'test' when.*now it returns 'train'"
    ):
        model(np.ones((1, 1)), training=True)


def test_constant_size_is_checked_when_a_pipeline_runs():
    inputs = keras.Input((8, 8, 3))
    model = keras.Model(inputs, Grid()(*Embed()(inputs)))

    def run(size):
        sizes = Dataset.from_tensors(size)
        return next(iter(sizes.map(lambda n: model(tf.ones((1, n, n, 3))))))

    assert run(8).shape == (1, 2, 2, 8)
    with pytest.raises(tf.errors.InvalidArgumentError, match="took that as a constant"):
        run(16)


def make_model(kind):
    if kind == "sequential":
        return keras.Sequential([keras.Input((2,)), Mixed()])
    if kind == "subclassed":
        return Subclassed()
    inputs = keras.Input((2,))
    return keras.Model(inputs, Mixed()(inputs))


@register
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.mixed = Mixed()

    def call(self, x):
        return self.mixed(x)


KINDS = ["functional", "sequential", "subclassed"]


@pytest.mark.parametrize("kind", KINDS)
def test_values_as_model_outputs(kind, tmp_path):
    model, x = make_model(kind), images(5, 2)
    assert extras_of(model(x)) == EXTRAS
    assert extras_of(model(keras.Input((2,)))) == EXTRAS

    model.compile("sgd", {"y": "mse"}, jit_compile=NATIVE != "torch")
    losses = model.fit(x, {"y": x[:, :1] + 3}, epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]

    predicted = model.predict(x, batch_size=3, verbose=0)
    assert predicted["y"].shape == (5, 1) and predicted["none"] is None
    assert predicted["name"].tolist() == ["a", "a"]
    assert predicted["rate"].tolist() == [0.1, 0.1]
    assert extras_of(model.predict_on_batch(x)) == EXTRAS

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    # Keras's file format turns the tuples in a Functional model's outputs to lists.
    assert keras.tree.lists_to_tuples(extras_of(loaded(x))) == EXTRAS
    assert_allclose(to_numpy(loaded(x)["y"]), predicted["y"], atol=1e-6)
    assert extras_of(keras.models.clone_model(model)(x)) == EXTRAS
    lines = []
    model.summary(print_fn=lambda line, **_: lines.append(line))
    assert "Mixed" in "".join(lines)
    assert mapped(model, x)["name"] == b"a"


@pytest.mark.parametrize("size", [8, None])
def test_predict_gives_one_size_per_batch(size):
    inputs = keras.Input((size, size, 3))
    model = keras.Model(inputs, Embed()(inputs))
    x, h, _ = model.predict(images(5, 8, 8, 3), batch_size=2, verbose=0)
    assert (x.shape, h.tolist()) == ((5, 4, 8), [2, 2, 2])


@pytest.mark.parametrize("steps", [1, 2])
def test_predict_callbacks_see_the_values(steps):
    inputs, seen = keras.Input((8, 8, 3)), []
    model = keras.Model(inputs, (*Embed()(inputs), "name", None))
    model.compile(steps_per_execution=steps)
    try:
        model.make_predict_function()
    except ValueError as error:  # Older releases take only one step on PyTorch.
        assert "`steps_per_execution` must be 1" in str(error)
        pytest.skip(str(error))
    record = keras.callbacks.LambdaCallback()
    record.on_predict_batch_end = lambda _, logs: seen.append(logs["outputs"])
    model.predict(images(4, 8, 8, 3), batch_size=2, verbose=0, callbacks=[record])
    assert seen
    for _, h, _, name, nothing in seen:
        assert (set(h.flat), set(name.flat), nothing) == ({2}, {"name"}, None)


@pytest.mark.slow
def test_torch_compile_or_xla_with_values():
    inputs = keras.Input((8, 8, 3))
    x, h, w = Embed()(inputs)
    model = keras.Model(inputs, {"y": Grid()(x, h, w), "h": h})
    data = images(2, 8, 8, 3)
    expected = to_numpy(model(data)["y"])
    model.compile(jit_compile=True)
    predicted = model.predict(data, verbose=0)
    assert_allclose(predicted["y"], expected, atol=1e-4)
    assert predicted["h"] == 2


def test_export(tmp_path):
    inputs = keras.Input((8, 8, 3))
    x, h, w = Embed()(inputs)
    model, data = keras.Model(inputs, (Grid()(x, h, w), h)), images(2, 8, 8, 3)
    model.export(str(tmp_path), verbose=False)
    served = tf.saved_model.load(str(tmp_path))
    grid, h = served.serve(data)
    assert_allclose(to_numpy(grid), to_numpy(model(data)[0]), atol=1e-5)
    assert int(h) == 2


def test_mask_passes_a_leading_value():
    class Count(layers.Layer):
        def __init__(self):
            super().__init__()
            self.supports_masking = True

        def call(self, x):
            return 3, x * 2

    _, x = Count()(layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]])))
    assert to_numpy(x._keras_mask).tolist() == [[True, False]]


@pytest.mark.parametrize("value", [np.ones(2), object()], ids=["array", "object"])
def test_other_objects_are_refused_with_their_place(value):
    class Odd(layers.Layer):
        def call(self, x):
            return {"a": [x, value]}

    with pytest.raises(ValueError, match=r"at `outputs\['a'\]\[1\]`"):
        Odd()(keras.Input((1,)))


@pytest.mark.parametrize(
    ("call", "value"),
    [
        (lambda self, x, training=None: x, True),
        (lambda self, x, training=None: x, 1),
        (lambda self, x: x, True),
        (lambda self, x, scale=1.0: x, False),
        (lambda self, x, scores=False, training=None: x, True),
        (lambda self, x, other: x, object()),
    ],
)
def test_likely_mistakes_are_still_refused(call, value):
    layer = type("Custom", (layers.Layer,), {"call": call})()
    with pytest.raises(ValueError, match="keyword argument"):
        layer(ops.ones((1, 1)), value)


def test_required_bool_is_taken_by_position():
    class Negate(layers.Layer):
        def call(self, x, negate, training=None):
            return -x if negate else x

    assert to_numpy(Negate()(ops.ones(()), True)) == -1


def test_list_of_numbers_is_still_not_an_input():
    with pytest.raises(ValueError, match="convert_to_tensor"):
        layers.Dense(1)([[1.0, 2.0]])


def test_helper_builds_a_layer_and_adds_no_node():
    layer = Embed()
    x, h, w = compute_output_spec(layer, keras.Input((8, 12, 3)))
    assert (x.shape, h, w, layer.built) == ((None, 6, 8), 2, 3, True)
    assert np.any(layer.get_weights()[0]) and not layer._inbound_nodes


def test_own_output_spec_wins_and_may_use_the_helper():
    class Labelled(layers.Layer):
        def call(self, x):
            return x[:, :1], "label"

        def compute_output_spec(self, x):
            y, _ = compute_output_spec(self.call, x)
            return y, "own"

    for infer in (Labelled(), lambda x: compute_output_spec(Labelled(), x)):
        y, label = infer(keras.Input((3,)))
        assert (y.shape, label) == ((None, 1), "own")


TENSOR, BATCH, WIDTH = "<tensor>", "<batch>", "<width>"
LEAVES = st.one_of(
    st.sampled_from([TENSOR, BATCH, WIDTH, None]),
    st.booleans(),
    st.integers(-(2**40), 2**40),
    st.floats(allow_nan=False),
    st.text("ab", max_size=2),
)
NESTS = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("zyx"), inner, min_size=1)
    ),
    max_leaves=6,
)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(NESTS, st.sampled_from([3, None]))
def test_any_mixture_goes_through_a_model_as_through_the_call(template, width):
    class Make(layers.Layer):
        def call(self, x):
            parts = {TENSOR: x + 1, BATCH: ops.shape(x)[0], WIDTH: ops.shape(x)[1]}
            return x, keras.tree.map_structure(lambda k: parts.get(k, k), template)

    class Forward(layers.Layer):
        def call(self, both):
            return both[0] * 2, both[1]

    make, forward, x = Make(), Forward(), images(2, 3)
    inputs = keras.Input((width,))
    model = keras.Model(inputs, forward(make(inputs)))
    expected, actual = to_numpy(forward(make(x))), to_numpy(model(x))
    keras.tree.assert_same_structure(expected, actual)
    for want, got in zip(*map(keras.tree.flatten, (expected, actual)), strict=True):
        assert type(got) is type(want) and np.array_equal(got, want)
