"""Operators give the eager call's answer, and NumPy's for 64-bit elements."""

import operator

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, foreign_only, mapped, run_python, to_numpy
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

import keras_tfdata_patch
from keras_tfdata_patch import _testing
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._operators.dtypes import NARROWED

pytestmark = pytest.mark.core
PIXELS = np.uint8([[1, 2, 200]])
MEAN = np.float32([0.5, 1.5, 123.68])


def layer_of(fn, base=keras.Layer, **kwargs):
    class Apply(base):
        def call(self, x):
            return fn(x)

    return Apply(**kwargs)


def assert_as_natively(layer, array):
    _testing.check(layer, (array,), static=True, rtol=1e-6, atol=0, exact_dtypes=True)


@foreign_only
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x / 255.0,
        lambda x: 1.5 - x,
        lambda x: x > 1.5,
        lambda x: (x > 1) * 0.5,
        lambda x: ops.sqrt(x) * x,
        lambda x: x + ops.cast(x, "int32") * 1000,
        lambda x: x - MEAN,
        lambda x: x / MEAN[1],
        lambda x: x == MEAN[1],
        lambda x: x + np.int32([1, 2, 100]),
        lambda x: x + ops.array([1, 2, 100], "int32"),
        lambda x: ops.array(MEAN) - x,
        lambda x: (x > 1) * ops.array(MEAN),
        lambda x: (x > 1) * x,
        lambda x: x & ops.array([1, 256, 255], "int32"),
        lambda x: ops.cast(x, "int32") / 2,
        lambda x: 2 / ops.cast(x, "int32"),
        lambda x: ops.cast(x, "float32") * (ops.shape(x)[0] / 2),
        lambda x: ops.cond(ops.sum(x) > 0, lambda: x - MEAN, lambda: x + MEAN),
    ],
)
def test_operators_in_a_layer_promote_as_they_do_natively(fn):
    assert_as_natively(layer_of(fn), PIXELS)
    assert_as_natively(keras.layers.Lambda(fn, output_shape=(3,)), PIXELS)


@foreign_only
@pytest.mark.parametrize(
    "constant", [lambda: ops.array(MEAN), lambda: MEAN[1], lambda: 1.5]
)
def test_constant_widens_half_precision_as_it_does_natively(constant):
    layer = layer_of(lambda x: x * constant(), dtype="mixed_bfloat16")
    assert_as_natively(layer, np.float32([1, 2, 4]))


@foreign_only
@pytest.mark.parametrize("base", [keras.Layer, keras_tfdata_patch.DataLayer])
def test_float64_array_is_not_truncated_and_counts_as_float32(base):
    weights = np.array([[0.299], [0.587], [0.114]])
    actual = mapped(layer_of(lambda x: x @ weights, base), PIXELS)
    assert_allclose(actual, np.float32(PIXELS @ weights), 1e-6, strict=True)


@foreign_only
def test_variable_promotes_and_is_followed():
    offset = keras.Variable(MEAN)
    dataset = tf.data.Dataset.from_tensors(PIXELS).map(layer_of(lambda x: x - offset))
    offset.assign(MEAN * 2)
    assert_array_equal(dataset.get_single_element(), PIXELS - MEAN * 2, strict=True)


@pytest.mark.parametrize(
    ("element", "constant"),
    [(np.int64(2**53 + 1), np.int32(2)), (np.float64(1), np.float64(2**-40))],
)
def test_64_bit_elements_keep_their_bits(element, constant):
    layer = layer_of(lambda x: x + constant + 1, autocast=False)
    assert_array_equal(mapped(layer, element), element + constant + 1, strict=True)


def test_quotient_that_was_float64_without_the_import_stays_so():
    def halve(x):
        return tf.cast(x, tf.int32) / 2

    unconverted = layer_of(halve)
    unconverted._convert_input_args = False
    for fn in halve, unconverted, layer_of(halve, keras_internals.KerasDataLayer):
        assert mapped(fn, PIXELS).dtype == np.float64


def test_tensorflows_own_code_keeps_its_rules_in_a_layer():
    def mean_of_rows(x):  # TensorFlow divides the sums by the counts with `/`.
        return tf.reduce_mean(tf.RaggedTensor.from_row_lengths(x, [2, 1]), axis=1)

    ids = np.int32([1, 2, 2**24 + 1])
    actual = mapped(layer_of(mean_of_rows), ids)
    assert_array_equal(actual, np.float64([1.5, 2**24 + 1]), strict=True)


def with_unknown_size(fn, array):
    dataset = Dataset.from_tensor_slices(array).batch(len(array) + 1)
    return to_numpy(dataset.map(fn).get_single_element())


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x / 255.0,
        lambda x: x / 256,
        lambda x: x - MEAN,
        lambda x: x - np.float32([124, 117, 104]),
        lambda x: np.float32([124, 117, 104]) - x,
        lambda x: x - [0.5, 1.5, 2.5],
        lambda x: x * np.float32(1 / 255),
        lambda x: x * np.float32(2),
        lambda x: (x / 4) * (x > 1),
        lambda x: (x > 1) * 2.0,
        lambda x: x @ MEAN,
    ],
)
def test_bare_function_does_not_damage_pixels(fn):
    expected = fn(PIXELS.astype("float32")).astype("float32")
    assert_allclose(mapped(fn, PIXELS), expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("fn", "element", "dtype"),
    [
        (lambda x: x + np.ones(3), np.int32([1, 2, 3]), "float32"),
        (lambda x: x * np.float32(1000), np.int32([5, 3_000_000]), "float32"),
        (lambda x: x * np.float32([0, 1, 1]) - 128, PIXELS, "float32"),
        (lambda x: x * np.float32([0.5]), np.float16([1, 2]), "float32"),
        (lambda x: x // np.int64([2]), PIXELS, "int32"),
        (lambda x: x * np.float64(2), np.int64([1, 2, 2**40 + 1]), "float64"),
        (lambda x: x - 1.7e9, np.int64([1_700_000_030]), "float64"),
        (lambda x: x / 2, np.int32([1, 2**24 + 1]), "float64"),
        (lambda x: x / 2 * 3 + 0.25, np.int32([1, 2**24 + 1]), "float64"),
        (lambda x: x // 0.1, np.float32([1, 2, -3]), "float32"),
        (lambda x: 1 // x, np.float32([0.1, -0.1, np.inf]), "float32"),
    ],
)
def test_dtypes_decide_and_values_do_not(fn, element, dtype):
    assert_array_equal(mapped(fn, element), fn(element).astype(dtype), strict=True)


@pytest.mark.parametrize("count", [10, 100])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x / n,
        lambda x, n: x * (224 / n),
        lambda x, n: x * -(n * 0.15),
        lambda x, n: x * (n * 0.29 >= 29),
        lambda x, n: ops.cast(x, "float16") * (n * 0.5),
        # 28 in Python, and 29 in float32, which TensorFlow's eager cast goes through.
        pytest.param(lambda x, n: ops.cast(n * 0.29, "int32"), marks=foreign_only),
        lambda x, n: ops.cast(n * np.float64(0.57), "int32"),
        lambda x, n: x[: ops.cast(n / 3, "int32")],
    ],
)
def test_unknown_size_is_a_python_number(fn, count):
    x = np.linspace(1, 2, count, dtype="float32")
    expected = mapped(lambda x: fn(x, count), x)
    actual = with_unknown_size(lambda x: fn(x, ops.shape(x)[0]), x)
    assert_array_equal(actual, expected, strict=True)


@foreign_only
def test_quotient_of_integers_does_not_widen_what_it_meets():
    def fn(x):
        ramp = ops.arange(ops.shape(x)[0]) / 8
        return x * ramp, x * ops.sin(ramp), x * -ramp[1], ops.stack([x, ramp])

    x = np.float32([1, 2, 3])
    expected = to_numpy(fn(ops.convert_to_tensor(x)))
    for one, other in zip(with_unknown_size(fn, x), expected, strict=True):
        assert_allclose(one, other, rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", ["resnet", "densenet", "mobilenet_v2"])
def test_preprocess_input_takes_uint8(name):
    preprocess = getattr(keras.applications, name).preprocess_input
    expected = preprocess(PIXELS[None])
    assert_allclose(mapped(preprocess, PIXELS[None]), expected, 1e-5, strict=True)


def test_timestamps_compare_with_floats_exactly():
    stamps = np.int64([1_700_000_000_000, 1_700_000_000_001])
    assert mapped(lambda x: x > 1.7e12 + 0.5, stamps).tolist() == [False, True]


def test_python_integer_out_of_range_does_not_wrap_around():
    assert mapped(lambda x: x != -1, np.uint8(255))
    assert mapped(lambda x: x * 300, np.uint8(2)) == 600
    assert mapped(lambda x: x + 2**40, np.int32(1)) == 2**40 + 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, convert: x * convert(MEAN),
        lambda x, convert: convert(MEAN) - x,
        lambda x, convert: x + convert(np.uint8([1, 2, 3])),
        lambda x, convert: (x / 2) * (x > convert(MEAN)),
        lambda x, convert: x & convert(np.int32([1, 2, 255])),
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, ops.convert_to_tensor])
def test_ragged_tensor_is_like_its_values(fn, convert):
    rows = np.concatenate([PIXELS] * 3)
    ragged = Dataset.from_tensors(tf.RaggedTensor.from_row_lengths(rows, [1, 2]))
    actual = ragged.map(lambda x: fn(x, convert)).get_single_element()
    assert actual.row_lengths().numpy().tolist() == [1, 2]
    assert_allclose(actual.values, fn(rows, np.asarray), rtol=1e-6)


def test_ragged_tensor_with_a_ragged_list_and_a_floored_quotient():
    ragged = Dataset.from_tensors(tf.ragged.constant([[1.0], [2.0, 3.0]]))
    actual = ragged.map(lambda x: x // 0.1 + [[1], [2, 3]]).get_single_element()
    assert actual.to_list() == [[10], [21, 32]]


def test_sparse_tensor_times_a_fraction():
    sparse = Dataset.from_tensors(tf.sparse.from_dense([0, 3]))
    actual = sparse.map(lambda x: x * np.float32(0.5)).get_single_element()
    assert actual.values.numpy().tolist() == [1.5]


def test_what_is_no_number_is_left_to_tensorflow():
    assert mapped(lambda x: x + "b", "a") == b"ab"
    assert not mapped(lambda x: x == None, 1)  # noqa: E711


def test_nothing_changes_outside_a_trace():
    with pytest.raises((TypeError, tf.errors.InvalidArgumentError)):
        tf.constant(PIXELS) / 255.0


@pytest.mark.slow
def test_numpy_mode_keeps_its_rules():
    run_python("""
        import keras_tfdata_patch, numpy as np, tensorflow as tf
        tf.experimental.numpy.experimental_enable_numpy_behavior()
        x, rows = np.arange(24, dtype="int32").reshape(2, 3, 4), np.array([0, 1])
        for fn in (
            lambda x: x * np.float64(0.5),
            lambda x: x / 3,
            lambda x: x[[0, 1]],
            lambda x: x[0, :, rows],
            lambda x: x[:, [2, 0], [1, -1]],
            lambda x: x[[[0, 1], [1, 2]]],
            lambda x: x[x[:, 0, 0] > 0, 1:],
        ):
            actual = tf.data.Dataset.from_tensors(x).map(fn).get_single_element()
            expected = fn(tf.constant(x)).numpy()
            np.testing.assert_array_equal(actual.numpy(), expected, strict=True)
    """)


@pytest.mark.slow
@pytest.mark.once
def test_draws_are_the_same_in_numpy_mode():
    run_python("""
        import keras, keras_tfdata_patch, numpy as np, tensorflow as tf

        def draws():
            seed = keras.random.SeedGenerator(1)

            def draw(_):
                ids = keras.random.randint((2,), [0, 5], [9, 7], seed=seed)
                return ids * keras.random.beta((2,), 0.1, 0.1, seed=seed)

            def nested(count):
                return tf.data.Dataset.range(count).map(draw)

            dataset = tf.data.Dataset.range(4).shard(2, 1).flat_map(nested).repeat(2)
            return np.stack(list(dataset.as_numpy_iterator()))

        expected = draws()
        tf.experimental.numpy.experimental_enable_numpy_behavior(
            dtype_conversion_mode="all"
        )
        np.testing.assert_allclose(draws(), expected, rtol=1e-6)
    """)


# Random operators on random operands.

OPS = {
    operator.add: ops.add,
    operator.sub: ops.subtract,
    operator.mul: ops.multiply,
    operator.truediv: ops.divide,
    operator.floordiv: ops.floor_divide,
    operator.mod: ops.mod,
    operator.pow: ops.power,
    operator.matmul: ops.matmul,
    operator.lt: ops.less,
    operator.ge: ops.greater_equal,
    operator.eq: ops.equal,
    operator.ne: ops.not_equal,
    operator.and_: ops.bitwise_and,
    operator.xor: ops.bitwise_xor,
}
DTYPES = ("bool", "uint8", "int8", "int16", "int32", "float16", "float32")


@st.composite
def arrays(draw, dtypes, shapes):
    dtype, shape = np.dtype(draw(st.sampled_from(dtypes))), draw(shapes)
    choices = {"b": [0, 1], "u": [1, 2, 3, 200], "i": [-3, 1, 2, 100]}
    values = st.sampled_from(choices.get(dtype.kind, [-1.5, 0.25, 1, 2, 3, 100]))
    return np.array([draw(values) for _ in np.ndindex(shape)], dtype).reshape(shape)


@st.composite
def expressions(draw):
    """An operator, the element, how to write the other operand, and its side."""
    op = draw(st.sampled_from(list(OPS)))
    x = draw(arrays(DTYPES, st.just((3,))))
    form = draw(st.sampled_from(["element", "native", "numpy", "python"]))
    if form == "python":
        other = draw(st.sampled_from([True, 1, 2, -3, 100, 0.25, 2.0, -1.5]))
    elif form == "numpy":
        dtypes = (*DTYPES, "int64", "float64")
        other = draw(arrays(dtypes, st.sampled_from([(3,), ()])))[()]
    else:
        other = draw(arrays(DTYPES, st.just((3,))))
    return op, x, form, other, draw(st.booleans())


def eager_answer(op, x, other, on_the_right):
    """The eager call, with NumPy's arrays as Keras would convert them."""
    is_weak = type(other) is int or (
        NATIVE == "torch" and isinstance(other, np.integer)
    )
    if is_weak and x.dtype.kind in "iu":
        if not np.iinfo(x.dtype).min <= other <= np.iinfo(x.dtype).max:
            x = x.astype("int32")  # JAX and PyTorch would wrap the constant around.
    if isinstance(other, np.ndarray | np.generic):
        other = np.asarray(other)
        other = other.astype(NARROWED.get(other.dtype.name, other.dtype))
        other = ops.convert_to_tensor(other)
    x = ops.convert_to_tensor(x)
    if NATIVE == "torch" and op is operator.matmul:  # It does not promote.
        dtype = keras.backend.result_type(x.dtype, other.dtype)
        x, other = ops.cast(x, dtype), ops.cast(other, dtype)
    if NATIVE == "tensorflow":  # Its own operators are what we are mending.
        op = OPS[op]
    return np.asarray(to_numpy(op(other, x) if on_the_right else op(x, other)))


def check_expression(expression, where):
    op, x, form, other, on_the_right = expression
    divisor, exponent = (x, x) if on_the_right else (other, other)
    assume(op not in (operator.floordiv, operator.mod) or np.all(divisor))
    assume(op is not operator.pow or np.all((exponent >= 0) & (exponent < 4)))
    assume(op is not operator.matmul or np.ndim(other))
    try:
        expected = eager_answer(op, x, other, on_the_right)
    except (TypeError, ValueError, RuntimeError, tf.errors.OpError):
        assume(False)
    constant = ops.convert_to_tensor(other) if form == "native" else other

    def fn(sample):
        y = sample.get("y", constant)
        return op(y, sample["x"]) if on_the_right else op(sample["x"], y)

    sample = {"x": x, "y": other} if form == "element" else {"x": x}
    if where == "ragged":
        assume(op is not operator.matmul)
        sample["x"] = tf.RaggedTensor.from_row_lengths(x[None], [0, 1])
        actual = mapped(lambda sample: fn(sample).values[0], sample)
    else:
        actual = mapped(
            layer_of(fn, autocast=False) if where == "layer" else fn, sample
        )

    is_half = "float16" in (x.dtype, actual.dtype, expected.dtype)
    assert_allclose(actual.astype(float), expected, rtol=2e-3 if is_half else 1e-6)
    if NATIVE != "tensorflow" and actual.dtype != expected.dtype:
        takes_scalars_dtype = (
            isinstance(other, np.generic) and expected.dtype == other.dtype != x.dtype
        )
        is_power_of_bools = op is operator.pow and expected.dtype == bool
        is_torchs_own = NATIVE == "torch" and (
            expected.dtype == "int64" or is_power_of_bools or takes_scalars_dtype
        )
        is_tensorflows = op is operator.truediv and actual.dtype == "float64"
        is_tensorflows &= where != "layer"
        assert is_torchs_own or is_tensorflows, (actual.dtype, expected.dtype)


PLACES = st.sampled_from(["function", "layer", "ragged"])


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(expressions(), PLACES)
@example((operator.floordiv, np.float32([1, 2, -3]), "python", 0.3, False), "ragged")
def test_operator_gives_the_eager_answer(expression, where):
    check_expression(expression, where)


@pytest.mark.slow
@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(expressions(), PLACES)
def test_many_operators_give_the_eager_answer(expression, where):
    check_expression(expression, where)


# With a 64-bit element, the eager call has too few bits to be the oracle.

WIDE = {
    "int64": [-(2**40) - 1, 3, 1_700_000_030, 2**53 + 1],
    "float64": [-1 / 3, 0.1, 1.7e9 + 30.5, 3.0],
}


@st.composite
def wide_expressions(draw):
    """As `expressions`, with an element of 64 bits and with lists."""
    op = draw(st.sampled_from([op for op in OPS if op is not operator.pow]))

    def wide():
        dtype = draw(st.sampled_from(list(WIDE)))
        return np.array([draw(st.sampled_from(WIDE[dtype])) for _ in range(3)], dtype)

    x = wide()
    form = draw(st.sampled_from(["element", "numpy", "converted", "list", "python"]))
    is_narrow = form in ("element", "numpy") and draw(st.booleans())
    other = draw(arrays(DTYPES, st.just((3,)))) if is_narrow else wide()
    other = {"list": other.tolist(), "python": other[0].item()}.get(form, other)
    return op, x, form, other, draw(st.booleans())


def check_wide_expression(expression, as_op):
    op, x, form, other, on_the_right = expression
    assume(op not in (operator.floordiv, operator.mod) or np.all(other))
    assume(op is not operator.matmul or np.ndim(other))
    try:
        with np.errstate(all="ignore"):
            expected = op(other, x) if on_the_right else op(x, other)
    except TypeError:
        assume(False)

    def fn(sample):
        y = ops.convert_to_tensor(other) if form == "converted" else other
        pair = sample["x"], sample.get("y", y)
        return (OPS[op] if as_op else op)(*(pair[::-1] if on_the_right else pair))

    actual = mapped(fn, {"x": x, "y": other} if form == "element" else {"x": x})
    if op is operator.matmul and expected.dtype.kind == "f":  # Its sum has no order.
        scale = np.abs(x.astype(float)) @ np.abs(other)
        assert_allclose(actual, expected, atol=1e-15 * scale, rtol=0, strict=True)
    else:
        assert_array_equal(actual, expected, strict=True)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(wide_expressions(), st.booleans())
def test_64_bit_element_gives_numpys_answer(expression, as_op):
    check_wide_expression(expression, as_op)


@pytest.mark.slow
@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(wide_expressions(), st.booleans())
def test_many_64_bit_elements_give_numpys_answer(expression, as_op):
    check_wide_expression(expression, as_op)
