"""64-bit elements and lists, in ops, branches, loops and the layers for features."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, foreign_only, mapped, only_on
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core
SECONDS = np.int64([1_700_000_000, 1_700_000_030, 1_700_000_060])
STARTS = SECONDS + 0.25
EDGES = [1.7e9 + 10, 1.7e9 + 40]


def at_any_size(fn, array):
    @tf.autograph.experimental.do_not_convert
    def call(x):
        return fn(tf.compat.v1.placeholder_with_default(x, [None] * array.ndim))

    return mapped(call, array)


def assert_like_numpy(fn, array):
    """`fn` takes `keras.ops` or `numpy`, and the element."""
    actual, expected = at_any_size(lambda x: fn(ops, x), array), fn(np, array)
    assert_allclose(actual, expected, rtol=1e-14)
    assert actual.dtype == expected.dtype or expected.dtype.kind == "i"


@pytest.mark.parametrize("element", [SECONDS, STARTS], ids=["int64", "float64"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda m, t: m.clip(t, *EDGES),
        lambda m, t: m.where(t > EDGES[0], t, EDGES[1]),
        lambda m, t: m.digitize(t, EDGES),
        lambda m, t: m.searchsorted(EDGES, t),
        lambda m, t: m.concatenate([[EDGES[0]], t, [2]]),
        lambda m, t: m.stack([t[0], EDGES[0]]),
        lambda m, t: m.array([[t[0], 0.1], [m.shape(t)[0], 1]]),
        lambda m, t: m.multiply(t, m.shape(t)[0] * 0.1),
        lambda m, t: m.average(t, weights=[0.1, 0.2, 0.7]),
        lambda m, t: m.round(t + 5, -1),
        lambda m, t: m.quantile(t, 0.3),
        lambda m, t: m.linspace(t[0], t[1], 4),
        lambda m, t: m.einsum("i,i->i", t, t // 2**30),
        lambda m, t: m.einsum("i,i->i", t, t > t[0]),
        lambda m, t: m.matmul(t, t == t[1]),
        lambda m, t: m.isclose(t, t[0], 0, 40),
        lambda m, t: m.full((2,), t[1]),
        lambda m, t: m.mean(t) + m.sqrt(t),
        lambda m, t: t - m.max(STARTS),
        lambda m, t: t - m.max(m.array(EDGES)),
        lambda m, t: m.subtract(t, m.mean(m.add(m.array(STARTS), 0.5))),
    ],
)
def test_64_bit_element_keeps_its_bits(fn, element):
    assert_like_numpy(fn, element)


@pytest.mark.parametrize("element", [SECONDS, STARTS], ids=["int64", "float64"])
def test_keras_composes_ops_of_64_bit_constants(element):
    limits = 1.7e9 + 1, 1.7e9 + 70
    counts = mapped(lambda t: ops.histogram(t, 2, limits)[0], element)
    assert_array_equal(counts, np.histogram(element, 2, limits)[0])


@pytest.mark.parametrize("element", [SECONDS * 1000, STARTS], ids=["int64", "float64"])
def test_updates_widen_what_they_go_into(element):
    def fn(t):
        zeros = ops.zeros(3, "int32" if t.dtype.is_integer else None)
        return ops.slice_update(zeros, [0], t), ops.scatter_update(
            zeros, [[0], [1], [2]], t
        )

    for actual in mapped(fn, element):
        assert_array_equal(actual, element, strict=True)


def test_draws_between_64_bit_bounds():
    draws = mapped(lambda t: keras.random.uniform((99,), t[0], t[2]) - t[0], STARTS)
    assert 0 <= draws.min() < 15 and 45 < draws.max() < 60
    with pytest.raises(tf.errors.InvalidArgumentError, match="Pass int64 as `dtype`"):
        mapped(lambda t: keras.random.randint((), t[0], t[2]), SECONDS * 1000)


@pytest.mark.parametrize("layer", [layers.Dense, layers.GRU])
def test_layer_with_weights_computes_int64_in_its_own_dtype(layer):
    counts, layer = np.int64([[[1], [2]]]), layer(2)
    expected = mapped(layer, counts.astype("float32"))
    assert_allclose(mapped(layer, counts), expected, rtol=1e-6, strict=True)


def test_64_bit_index_widens_nothing():
    def weigh(labels):
        return ops.take([0.5, 2.0], labels), ops.take(ops.array([0.5, 2.0]), labels)

    for weights in mapped(weigh, np.int64([1, 0])):
        assert_array_equal(weights, np.float32([2, 0.5]), strict=True)


@foreign_only
def test_result_of_float64_constants_is_native_and_widens_nothing():
    def fn(x):
        scale = ops.sqrt(np.float64([4.0]))
        assert not tf.is_tensor(scale)
        return x * scale

    x = np.float32([1])
    # Float32, but for an older Keras on PyTorch, which keeps a constant's 64 bits.
    eager = ops.convert_to_numpy(fn(ops.convert_to_tensor(x)))
    assert_array_equal(mapped(fn, x), eager, strict=True)


def test_sizes_of_two_dtypes_in_one_shape():
    def fn(lengths):
        rows, columns = lengths[0], ops.shape(lengths)[0]
        ones = ops.reshape(ops.ones((rows, columns)), (columns, rows))
        return ops.slice(ones, (rows - 2, 0), (columns - 1, rows))

    assert at_any_size(fn, np.int64([2, 0, 0])).shape == (2, 2)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: ops.concatenate([[101], x, [102]]), np.int32([101, 1, 2, 102])),
        (lambda x: ops.stack([x, [3, 4]]), np.int32([[1, 2], [3, 4]])),
        (lambda x: ops.sum([x, x * 0.5], 0), np.float32([1.5, 3])),
        (
            lambda x: ops.array([x[0] * 0.5, 0, ops.shape(x)[0]]),
            np.float32([0.5, 0, 2]),
        ),
        (lambda x: ops.where([True, False], x, [0.5, 1.5]), np.float32([1, 1.5])),
        (
            lambda x: ops.image.map_coordinates(
                [[0.0, 1], [2, 3]], [x - 1, x * 0.25], 1
            ),
            np.float32([0.25, 2.5]),
        ),
    ],
)
def test_list_is_an_operand(fn, expected):
    assert_array_equal(at_any_size(fn, np.int32([1, 2])), expected, strict=True)


def test_list_of_strings_is_an_operand():
    actual = mapped(lambda words: ops.concatenate([["<s>"], words]), ["a"])
    assert actual.tolist() == [b"<s>", b"a"]


@pytest.mark.parametrize("element", [SECONDS * 1000, STARTS], ids=["int64", "float64"])
@pytest.mark.parametrize(
    "other",
    [lambda x: ops.argmax(x), lambda x: ops.ones(()) * 2, lambda x: 2, lambda x: 2.0],
)
def test_branches_widen_to_meet_a_64_bit_element(other, element):
    def fn(x):
        first, second = lambda: x[1], lambda: other(x)
        return (
            ops.cond(x[0] > 0, first, second),
            ops.cond(x[0] < 0, second, first),
            ops.switch(ops.argmin(x) + 1, [second, first, second]),
            ops.cond(x[0] < 0, first, second),
        )

    assert [x.item() for x in mapped(fn, element)] == [element[1]] * 3 + [2]


@pytest.mark.parametrize("element", [SECONDS * 1000, STARTS], ids=["int64", "float64"])
@pytest.mark.parametrize("zero", [lambda: 0, lambda: ops.zeros(())])
def test_carries_widen_to_meet_a_64_bit_element(zero, element):
    def fn(x):
        def shift(i, latest, before):  # `before` widens only once `latest` has.
            return i + 1, x[i], latest

        return (
            ops.fori_loop(0, 3, lambda i, total: total + x[i], zero()),
            ops.scan(lambda total, row: (total + row,) * 2, zero(), x)[1][-1],
            ops.while_loop(lambda i, *_: i < 3, shift, (0, zero(), zero()))[2],
        )

    assert [x.item() for x in mapped(fn, element)] == [element.sum()] * 2 + [element[1]]


def test_branches_that_agree_are_traced_once():
    traced = []

    def fn(x):
        return ops.cond(x > 0, lambda: traced.append(0) or 0.0, lambda: x)

    assert mapped(fn, np.float32(-1)) == -1
    assert len(traced) == 1


@pytest.mark.parametrize("element", [SECONDS, STARTS], ids=["int64", "float64"])
def test_features_keep_their_bits_until_they_are_scaled_or_binned(element):
    column = element[:, None]
    normalize = layers.Normalization(mean=1.7e9 + 30, variance=100.0)
    rescale = layers.Rescaling(0.5, offset=-0.85e9)
    for layer, expected in (
        (normalize, np.float32((column - (1.7e9 + 30)) / 10)),
        (keras.Sequential([normalize]), np.float32((column - (1.7e9 + 30)) / 10)),
        (rescale, np.float32((column - 1.7e9) / 2)),
    ):
        assert_array_equal(mapped(layer, column), expected, strict=True)
    bins = mapped(layers.Discretization(EDGES), column)
    assert_array_equal(bins, np.digitize(column, EDGES))


def test_64_bit_feature_of_unknown_rank_is_binned():
    def bin_of(x):
        unknown = tf.compat.v1.placeholder_with_default(x, None)
        return layers.Discretization(EDGES)(unknown)

    assert_array_equal(mapped(bin_of, SECONDS), np.digitize(SECONDS, EDGES))


def test_normalization_of_several_64_bit_features_and_its_inverse():
    rows, options = (
        np.stack([STARTS, STARTS + 7]),
        {"mean": SECONDS, "variance": [4.0] * 3},
    )
    scores = mapped(layers.Normalization(**options), rows)
    assert_array_equal(scores, (rows - SECONDS) / 2)
    inverse = layers.Normalization(**options, invert=True)
    assert_array_equal(mapped(inverse, np.float64(scores)), rows, strict=True)


def test_adapted_bins_take_tied_float64_values_as_the_eager_call_does():
    prices = np.repeat([0.1, 0.2, 0.3, 0.7], 50)
    layer = layers.Discretization(num_bins=5)
    layer.adapt(prices)
    assert_array_equal(mapped(layer, prices), ops.convert_to_numpy(layer(prices)))


def test_feature_space_takes_64_bit_columns():
    ids = np.int64([2**40 + 1, 2**40 + 2, 1])
    rows = Dataset.from_tensors({"id": ids, "n": ids % 4, "time": SECONDS})
    space = keras.utils.FeatureSpace(
        {"id": "integer_categorical", "n": "float", "time": "float_normalized"}
    )
    space.adapt(rows.unbatch())
    normalization = space.preprocessors["time"]
    normalization.set_weights([np.float32([1.7e9]), np.float32([100]), np.array(3)])
    normalization.finalize_state()
    encoded = rows.map(space).get_single_element().numpy()
    assert encoded.dtype == np.float32
    assert sorted(encoded[:, :4].argmax(1)) == [1, 2, 3]
    assert encoded[:, 4:].tolist() == [[1, 0], [2, 3], [1, 6]]


@only_on("torch")
def test_constant_that_is_written_in_place_has_its_new_value():
    def fn(t):
        return t - ops.convert_to_tensor(STARTS).zero_()

    assert_array_equal(mapped(fn, STARTS), STARTS)
