"""Ops in `tf.data` functions, and constants beside them."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    NATIVE,
    Dataset,
    collect,
    count_distinct,
    foreign_only,
    graph_of,
    mapped,
    needs,
    only_on,
    to_numpy,
)
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core
X = np.array([1.0, 2.0, 4.0], "float32")


def standardize(x):
    return (x - ops.mean(x)) / ops.std(x)


def test_same_function_runs_in_a_map_a_tf_function_and_a_model():
    expected = (X - X.mean()) / X.std()
    model = keras.Sequential([keras.layers.Lambda(standardize)])
    assert_allclose(mapped(standardize, X), expected, rtol=1e-5)
    assert_allclose(tf.function(standardize)(tf.constant(X)), expected, rtol=1e-5)
    assert_allclose(to_numpy(model(X[None]))[0], expected, rtol=1e-5)


def test_ops_become_graph_ops_on_the_cpu():
    graph = graph_of(Dataset.from_tensors(X).map(lambda x: ops.tanh(ops.sqrt(x))))
    devices = {op.type: op.device for op in graph.get_operations()}
    assert "CPU" in devices["Sqrt"] and "CPU" in devices["Tanh"]
    assert not [name for name in devices if "PyFunc" in name]


def test_device_chosen_by_the_function_is_kept():
    def on_second_cpu(x):
        with tf.device("CPU:1"):
            return ops.tanh(x)

    graph = graph_of(Dataset.from_tensors(X).map(on_second_cpu))
    assert [op.device for op in graph.get_operations() if op.type == "Tanh"] == [
        "/device:CPU:1"
    ]


@pytest.mark.parametrize(
    "fn",
    [
        keras.activations.softmax,
        lambda x: keras.losses.MeanSquaredError()(x, x * 3),
        pytest.param(
            lambda x: keras.utils.to_categorical(ops.cast(x, "int32"), 5),
            marks=pytest.mark.xfail(
                "int" in str(keras.utils.to_categorical(ops.arange(2), 2).dtype),
                reason="Keras after 3.10 gives integers on PyTorch, floats elsewhere.",
                raises=AssertionError,
            ),
        ),
        lambda x: keras.applications.densenet.preprocess_input(x[None, None]),
        lambda x: ops.cond(ops.sum(x) > 1, lambda: ops.ones(3), lambda: x),
        lambda x: ops.fori_loop(0, 3, lambda i, total: total + x, ops.zeros(3)),
        lambda x: ops.while_loop(lambda y: ops.sum(y) < 50, lambda y: y * 2, x),
    ],
)
def test_result_and_dtype_match_the_native_call(fn):
    expected, actual = to_numpy(fn(ops.convert_to_tensor(X))), mapped(fn, X)
    assert actual.dtype == expected.dtype
    assert_allclose(actual, expected, rtol=1e-5)


def test_float64_array_is_promoted_by_the_native_rule():
    def scale(x):
        return ops.multiply(x, np.array([0.5, 1.0, 2.0]))

    actual = mapped(scale, X)
    # Not the eager dtype: in Keras 3.14, PyTorch multiplies by a rule of its own.
    # Nor the rule's answer as it is: an older Keras says float64, which JAX narrows.
    promoted = ops.cast(X, keras.backend.result_type("float32", "float64"))
    assert actual.dtype == keras.backend.standardize_dtype(promoted.dtype)
    assert_allclose(actual, [0.5, 2.0, 8.0])


def test_function_decorated_before_the_trace():
    @ops.custom_gradient
    def double(x):
        return x * 2, lambda *args, upstream=None: upstream

    assert_allclose(mapped(double, X), X * 2)
    assert_allclose(to_numpy(double(ops.convert_to_tensor(X))), X * 2)


@pytest.mark.parametrize("made", ["before", "inside"])
def test_vectorized_function_runs_on_both_sides(made):
    def make():
        return ops.vectorize(lambda row: row / ops.sum(row), signature="(n)->(n)")

    functions = [make()] if made == "before" else []

    def fn(x):
        functions.append(functions[0] if functions else make())
        return functions[0](x)

    rows = np.stack([X, X * X])
    expected = rows / rows.sum(1, keepdims=True)
    assert_allclose(mapped(fn, rows), expected, rtol=1e-6)
    if NATIVE == "tensorflow":
        return  # Outside a pipeline, Keras's own version refuses every array.
    natively = functions[0](ops.convert_to_tensor(rows))
    assert ops.is_tensor(natively)
    assert_allclose(to_numpy(natively), expected, rtol=1e-6)


def test_op_nodes_of_a_functional_model():
    inputs = keras.Input((3,))
    model = keras.Model(inputs, ops.stop_gradient(ops.leaky_relu(-inputs, 0.5)) * 2)
    assert_allclose(mapped(model, X[None]), -X[None])


def test_64_bit_elements_keep_their_bits():
    big, fine = np.int64(2**53 + 1), np.float64(1 + 2**-40)
    assert mapped(lambda x: ops.add(x, 2), big) == big + 2
    assert mapped(lambda x: ops.multiply(x, 2), fine) == fine * 2
    assert mapped(lambda x: ops.add(x, ops.ones((), x.dtype)), big) == big + 1


STAMPS = np.int64([1_700_000_000_123, 1_700_000_000_456, 1_700_090_000_789])
FINE = 1 + np.arange(3) * 2.0**-40


@pytest.mark.parametrize("table", [STAMPS, FINE, np.int64([1, 5, 9])])
@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda table, x: ops.searchsorted(table, x), [0, 1, 2]),
        (lambda table, x: ops.subtract(x, ops.convert_to_tensor(table)), [0, 0, 0]),
        (lambda table, x: x - ops.array(table.tolist()), [0, 0, 0]),
        (lambda table, x: ops.cast(table, table.dtype.name) == x[1], [0, 1, 0]),
        pytest.param(
            lambda table, x: ops.isin(x, table[1:]), [0, 1, 1], marks=needs("ops.isin")
        ),
    ],
)
def test_64_bit_constant_keeps_its_bits_until_it_meets_the_element(fn, expected, table):
    if NATIVE == "tensorflow" and "tolist" in fn.__code__.co_names:
        return_type = tf.convert_to_tensor(table.tolist()).dtype
        table = table.astype(return_type.as_numpy_dtype)  # It has no other eagerly.
    assert_array_equal(mapped(lambda x: fn(table, x), table), expected)


def test_table_of_timestamps_is_looked_up_exactly():
    assert mapped(lambda i: ops.take(STAMPS, i), np.int32(1)) == STAMPS[1]


def test_ops_on_wide_integers_alone_do_not_wrap_around():
    def since_first(x):
        return x - ops.min(ops.flip(STAMPS, 0))

    assert_array_equal(mapped(since_first, STAMPS), STAMPS - STAMPS[0])


@foreign_only
def test_narrowed_constant_does_not_follow_a_write_to_its_source():
    def fn(x):
        source = FINE.copy()
        constant = ops.convert_to_tensor(source)
        source += 1
        return x * constant

    assert_allclose(mapped(fn, np.ones(3)), 1)


def test_string_ragged_and_sparse_elements():
    words = mapped(lambda x: ops.stack([x, x]), "a")
    assert words.tolist() == [b"a", b"a"]
    ragged = Dataset.from_tensors(tf.ragged.constant([[1.0], [4.0, 9.0]]))
    assert ragged.map(ops.sqrt).get_single_element().to_list() == [[1], [2, 3]]
    sparse = Dataset.from_tensors(tf.sparse.from_dense([0.0, 4.0])).map(ops.sqrt)
    assert_allclose(tf.sparse.to_dense(sparse.get_single_element()), [0, 2])


TABLE = np.arange(12, dtype="float32").reshape(4, 3)


@pytest.mark.parametrize(
    "use",
    [
        lambda table, x, i: table[i],
        lambda table, x, i: table[i, 1:],
        lambda table, x, i: table[i : i + 2],
        lambda table, x, i: table[ops.stack([i, -i])],
        lambda table, x, i: table[0] - x,
        lambda table, x, i: x / (table[1] + 1),
        lambda table, x, i: table @ x[:, None],
        lambda table, x, i: x[ops.argmax(table[0])],
        lambda table, x, i: ops.concatenate([table[0], x]),
        lambda table, x, i: table,
    ],
)
@pytest.mark.parametrize("kind", ["tensor", "variable"])
def test_captured_values_mix_with_graph_tensors(use, kind):
    table = ops.convert_to_tensor(TABLE) if kind == "tensor" else keras.Variable(TABLE)
    if NATIVE == "torch" and kind == "tensor":
        table.requires_grad_()
    actual = mapped(lambda x, i: use(table, x, i), (X, 1))
    numpy_ops = {"stack": np.stack, "argmax": np.argmax, "concatenate": np.concatenate}
    with pytest.MonkeyPatch.context() as patch:
        for name, function in numpy_ops.items():
            patch.setattr(ops, name, function)
        assert_allclose(actual, use(TABLE, X, 1), rtol=1e-6)


def test_raw_tensorflow_functions_take_native_tensors():
    half = ops.cast(ops.convert_to_tensor(X), "bfloat16")
    actual = mapped(lambda x: tf.stack([x, tf.cast(half, tf.float32)]), X)
    assert_allclose(actual, [X, X])


@foreign_only
def test_constant_is_not_truncated_to_the_dtype_of_the_element():
    half = ops.convert_to_tensor(0.5)
    assert mapped(lambda x: x * half, 3) == 1.5
    with pytest.raises(TypeError, match=r"keras\.ops\.cast"):
        Dataset.range(2).map(lambda x: tf.multiply(x, half))


@foreign_only
@pytest.mark.parametrize("where", ["function", "layer"])
def test_constants_are_computed_natively_once(where):
    scale = keras.Variable(3.0)
    cached = functools.cache(lambda: ops.linspace(0.0, 1.0, 3))

    def fn(x):
        count = int(ops.sum(ops.arange(3)))
        fixed = keras.random.normal((3,), seed=3)
        return x[:count] * float(scale) * scale.numpy() + fixed + cached()

    actual = mapped(fn if where == "function" else keras.layers.Lambda(fn), X)
    assert_allclose(actual, to_numpy(fn(ops.convert_to_tensor(X))), rtol=1e-6)
    assert ops.is_tensor(cached())


def test_function_is_traced_once():
    calls, dense = [], keras.layers.Dense(1)

    def fn(x):
        calls.append(x)
        return dense(x[None]) + keras.random.normal(()) + keras.Variable(1.0)

    assert mapped(fn, X).shape == (1, 1)
    assert len(calls) == 1


def test_autograph_still_converts_the_function():
    def fn(x):
        total = ops.zeros(())
        for value in x:
            if value > 1:
                total += value
        return total

    assert mapped(fn, X) == 6


def test_python_callbacks_stay_native():
    seen = []

    def record(x):
        seen.append(keras.config.backend())
        return x

    def generate():
        yield record(1.0)

    dataset = Dataset.from_generator(generate, output_signature=tf.TensorSpec(()))
    list(dataset.map(lambda x: tf.numpy_function(record, [x], tf.float32)))
    assert seen == [NATIVE, NATIVE]


TRANSFORMATIONS = {
    "filter": (lambda d: d.filter(lambda x: ops.greater(x, 1)), [2, 3]),
    "take_while": (lambda d: d.take_while(lambda x: ops.less(x, 2)), [0, 1]),
    "flat_map": (
        lambda d: d.flat_map(lambda x: Dataset.range(ops.floor_divide(x, 2))),
        [0, 0],
    ),
    "interleave": (
        lambda d: d.interleave(lambda x: Dataset.from_tensors(x).map(ops.square)),
        [0, 1, 4, 9],
    ),
    "scan": (
        lambda d: d.scan(np.int64(0), lambda s, x: (ops.add(s, x), s)),
        [0, 0, 1, 3],
    ),
    "reduce": (lambda d: [d.reduce(np.int64(0), ops.maximum)], [3]),
    "group_by_window": (
        lambda d: d.group_by_window(
            lambda x: ops.mod(x, 2), lambda _, w: w.batch(2).map(ops.sum), 2
        ),
        [2, 4],
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(name):
    transform, expected = TRANSFORMATIONS[name]
    assert_array_equal([int(x) for x in transform(Dataset.range(4))], expected)


@only_on("jax")
def test_jax2tf_inside_a_map():
    from jax.experimental import jax2tf

    dense = keras.layers.Dense(2)
    expected = to_numpy(standardize(dense(X[None])))
    converted = jax2tf.convert(lambda x: standardize(dense(x)))
    assert_allclose(mapped(converted, X[None]), expected, rtol=1e-5)


@only_on("jax")
@pytest.mark.parametrize("make_key", ["PRNGKey", "key"])
def test_jax_key_as_the_seed_stays_native(make_key):
    import jax

    key = getattr(jax.random, make_key)(1)
    expected = to_numpy(keras.random.normal((3,), seed=key))
    assert_allclose(
        mapped(lambda x: x + keras.random.normal((3,), seed=key), X), X + expected
    )


@only_on("jax")
@pytest.mark.parametrize("make_key", ["PRNGKey", "key"])
def test_jax_key_seeds_a_draw_on_a_graph_tensor(make_key):
    import jax

    def shuffled(seed):
        key = getattr(jax.random, make_key)(seed)
        return mapped(lambda x: keras.random.shuffle(x, seed=key), np.arange(20))

    assert_array_equal(np.sort(shuffled(1)), np.arange(20))
    assert_array_equal(shuffled(1), shuffled(1))
    assert not np.array_equal(shuffled(1), shuffled(2))


def test_image_op_without_a_seed_draws_anew_on_a_constant():
    ramp = ops.reshape(ops.arange(64, dtype="float32"), (8, 8, 1))
    dataset = Dataset.range(3).map(lambda _: ops.image.elastic_transform(ramp, 2, 1))
    assert count_distinct(collect(dataset)) == 3


@pytest.mark.parametrize("wrapped", ["before", "inside"])
def test_remat(wrapped):
    dense = keras.layers.Dense(2, activation="tanh")
    expected = to_numpy(dense(X[None]))

    def fn(x):
        return ops.sin(dense(x))

    remat = keras.remat(fn) if wrapped == "before" else lambda x: keras.remat(fn)(x)
    assert_allclose(mapped(remat, X[None]), np.sin(expected), rtol=1e-5)


@pytest.mark.parametrize("mode", ["full", "activations", "list_of_layers"])
def test_layer_made_in_a_remat_scope(mode):
    with keras.RematScope(mode, layer_names=["inner"]):
        dense = keras.layers.Dense(2, activation="tanh", name="inner")

    actual = mapped(lambda x: dense(x, training=False), X[None])

    assert_allclose(actual, np.tanh(X[None] @ dense.kernel.numpy()), rtol=1e-5)
    assert_allclose(actual, to_numpy(dense(X[None])), rtol=1e-5)
