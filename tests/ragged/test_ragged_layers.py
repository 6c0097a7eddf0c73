"""Each built-in layer takes a ragged batch row by row, or says why it cannot."""

import inspect
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, Dataset
from keras import layers, ops
from ragged_batches import assert_like_each_row, batch_of, floats, ids, on_batch

from keras_tfdata_patch._compat import keras_internals

CASES = {}
#: They run by default, and stand for the others that take their route.
QUICK = "Conv1D Dense Embedding ZeroPadding1D".split()


def case(names, rows, *args, call=None, empty=0, **kwargs):
    for name in names.split():
        CASES[name] = rows, args, kwargs, call or (lambda layer, x: layer(x)), empty


def pair(layer, x):
    return layer([x, x * x])


STEPS = floats(4)
for rank in (1, 2, 3):
    x = floats(*[4] * rank)
    case(f"Conv{rank}D Conv{rank}DTranspose", x, 2, 3)
    case(f"DepthwiseConv{rank}D AveragePooling{rank}D MaxPooling{rank}D", x, 2)
    case(f"SeparableConv{rank}D", x, 2, 3)
    case(f"AdaptiveAveragePooling{rank}D AdaptiveMaxPooling{rank}D", x, 2)
    case(f"GlobalAveragePooling{rank}D GlobalMaxPooling{rank}D", x)
    case(f"UpSampling{rank}D", x)
    case(f"SpatialDropout{rank}D", x, 0.5)
    case(f"ZeroPadding{rank}D", x, empty=None)
    case(f"Cropping{rank}D", x, 1)
    case(f"ConvLSTM{rank}D", floats(*[3] * rank, 2), 2, 2)
case("ELU LeakyReLU ReLU Identity ActivityRegularization Masking Flatten", STEPS)
# These two are TensorFlow's reductions of a ragged tensor.
case("GlobalAveragePooling1D", STEPS, empty=np.nan)
case("GlobalMaxPooling1D", STEPS, empty=np.finfo("f4").min)
case("Softmax", floats())
case("PReLU", STEPS, "ones", shared_axes=[1])
case("Activation", floats(), "softmax")
case("Lambda", STEPS, ops.square)
case("Dense TernaryDense GRU SimpleRNN", STEPS, 3)
case("RepeatVector", floats(), 3)
case("LSTM", STEPS, 3, return_sequences=True, return_state=True)
case("RNN", STEPS, layers.GRUCell(3))
case("Bidirectional", STEPS, layers.GRU(3, return_sequences=True))
case("TimeDistributed", STEPS, layers.Dense(3))
case("SpectralNormalization", STEPS, layers.Dense(3))
case("EinsumDense", STEPS, "abc,cd->abd", (None, 3))
case("Embedding ReversibleEmbedding", ids(), 4, 3)
case("Permute", STEPS, (2, 1))
case("Reshape", STEPS, (-1, 2))
case("Add Average Concatenate Maximum Minimum Multiply Subtract", STEPS, call=pair)
case("AdditiveAttention Attention", STEPS, call=pair)
case("Dot", STEPS, 2, call=pair)
case("MultiHeadAttention", STEPS, 2, 2, call=lambda layer, x: layer(x, x))
case("GroupQueryAttention", STEPS, 2, 2, 1, call=lambda layer, x: layer(x, x))
case("BatchNormalization LayerNormalization RMSNormalization UnitNormalization", STEPS)
case("GroupNormalization", STEPS, 2)
case("AlphaDropout Dropout GaussianDropout GaussianNoise", STEPS, 0.5)
case("CategoryEncoding", ids(), 4, "count")
case("Discretization", STEPS, [0.3, 0.6])
case("Hashing", ids(), 7)
case("IntegerLookup", ids(), vocabulary=[3, 1])
case("Normalization", STEPS, mean=[0.0, 1, 2, 3], variance=[1.0, 2, 3, 4])
case("Rescaling", STEPS, 0.5, 1.0)
case("Pipeline", STEPS, [layers.Rescaling(0.5), layers.Cropping1D(1)])
case("MelSpectrogram", floats(lengths=(40, 0, 65)), 16, 8, num_mel_bins=4)
case("STFTSpectrogram", floats(1), "magnitude", 8, 4)

#: The arguments of the layers that refuse, and how each is called.
REFUSED = {
    "GRUCell": ((3,), lambda layer, x: layer(x, [ops.zeros((1, 3))])),
    "SimpleRNNCell": ((3,), lambda layer, x: layer(x, [ops.zeros((1, 3))])),
    "LSTMCell": ((3,), lambda layer, x: layer(x, [ops.zeros((1, 3))] * 2)),
    "StackedRNNCells": (
        ([layers.GRUCell(3)],),
        lambda layer, x: layer(x, [ops.zeros((1, 3))]),
    ),
    "HashedCrossing": ((5,), lambda layer, x: layer((ops.cast(x, "int64"),) * 2)),
}
#: They take strings, wrap code of another kind, or are never called as they stand.
OTHERS = """StringLookup TextVectorization FlaxLayer JaxLayer TorchModuleWrapper
    TFSMLayer InputLayer Layer Wrapper"""


def test_every_layer_is_swept():
    classes = {
        name
        for name, value in vars(keras.layers).items()
        if inspect.isclass(value) and issubclass(value, keras.Layer)
        if not issubclass(value, keras_internals.ImageLayer)
    }
    swept = {vars(layers).get(name) for name in (*CASES, *REFUSED, *OTHERS.split())}
    assert {name for name in classes if vars(layers)[name] not in swept} == set()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in CASES
        if hasattr(layers, name)
    ],
)
def test_layer_gives_each_row_its_own_result(name):
    rows, args, kwargs, call, empty = CASES[name]
    layer = getattr(layers, name)(*args, **kwargs)
    assert_like_each_row(lambda x: call(layer, x), rows, empty)


@pytest.mark.parametrize("name", REFUSED)
def test_layer_that_refuses_names_the_cure_and_is_listed(name):
    args, call = REFUSED[name]
    with pytest.raises(Exception, match=r"keras\.utils\.pad_sequences"):
        on_batch(lambda x: call(getattr(layers, name)(*args), x), floats())
    assert re.search(f"`{name}`", (ROOT / "docs/data.md").read_text())


@pytest.mark.parametrize("make", [layers.PReLU, lambda: layers.Dense(2)])
def test_weights_cannot_lie_along_the_ragged_axis(make):
    with pytest.raises(ValueError, match=r"(?s)rows of a ragged batch.*pad_sequences"):
        on_batch(make(), floats())


@pytest.mark.parametrize(
    ("name", "deviation"),
    [("Dropout", 1), ("GaussianDropout", 1), ("GaussianNoise", 0.5)],
)
def test_draws_differ_from_step_to_step_and_from_row_to_row(name, deviation):
    layer = getattr(layers, name)(0.5, seed=0)
    rows = [np.ones(n, "f4") for n in (2000, 0, 2000)]
    first, empty, last = on_batch(lambda x: layer(x, training=True), rows).to_list()
    assert empty == [] and first != last
    assert np.mean(first + last) == pytest.approx(1, abs=0.06)
    assert np.std(first + last) == pytest.approx(deviation, abs=0.06)


def test_each_row_drops_channels_of_its_own():
    layer = layers.SpatialDropout1D(0.5, seed=0)
    rows = [np.ones((n, 64), "f4") for n in (3, 0, 2)]
    first, _, last = on_batch(lambda x: layer(x, training=True), rows).numpy()
    assert (first == first[0]).all() and (last == last[0]).all()
    assert (first[0] != last[0]).any()


@pytest.mark.slow
def test_masks_reach_the_next_layer():
    model = keras.Sequential([layers.Embedding(4, 3, mask_zero=True), layers.GRU(2)])
    assert_like_each_row(model, ids(), empty=0)


@pytest.mark.slow
def test_dense_input_beside_a_ragged_one_has_a_row_for_each():
    rows, states = floats(2, lengths=(3, 5)), np.float32([[1, 2], [3, 4]])
    layer = layers.SimpleRNN(2)
    dataset = Dataset.from_tensors((batch_of(rows), states))
    (actual,) = dataset.map(lambda x, state: layer(x, initial_state=state))
    for y, row, state in zip(actual, rows, states, strict=True):
        expected = layer(row[None], initial_state=ops.convert_to_tensor(state[None]))
        np.testing.assert_allclose(y, ops.convert_to_numpy(expected)[0], atol=1e-5)


def test_own_layer_is_given_the_ragged_tensor():
    class Lengths(keras.Layer):
        def call(self, x):
            return x.row_lengths()

    assert on_batch(Lengths(), floats()).numpy().tolist() == [9, 0, 12]


def test_layer_along_the_batch_axis_still_mixes_rows():
    joined = on_batch(lambda x: layers.Concatenate(0)([x, x]), floats())
    assert joined.row_lengths().numpy().tolist() == [9, 0, 12] * 2


def test_rows_that_are_ragged_too_are_not_padded_in_silence():
    batch = tf.ragged.constant([[[1.0, 2.0], [3.0]]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="is ragged too"):
        next(iter(Dataset.from_tensors(batch).map(layers.Flatten())))
