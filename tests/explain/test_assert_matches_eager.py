"""`assert_matches_eager` passes what agrees, and names what does not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, foreign_only
from keras import layers, ops

from keras_tfdata_patch import assert_matches_eager

X = np.arange(6, dtype="float32").reshape(3, 2)


def two_faced(in_pipeline, eagerly):
    return lambda x: in_pipeline(x) if tf.is_symbolic_tensor(x) else eagerly(x)


def same(x):
    return x


@pytest.mark.parametrize(
    ("fn", "samples"),
    [
        (lambda x, y: (ops.sqrt(x), y), (X, [0, 1, 2])),
        (lambda s: {**s, "x": s["x"] * 2}, ({"x": X, "name": ["a", "b", "é"]},)),
        (lambda pair: ops.add(*pair), ((X, 1.0),)),
        (lambda x: (ops.shape(x), 3, "text", None), (X,)),
        (lambda x: ops.log(x - 1), (X,)),
        (lambda x: ops.cast(x / 7, "bfloat16") * 3, (X,)),
        (lambda ids: ops.add(ids, 1), (np.arange(3),)),
        (same, (np.array([2**40]),)),
        (same, (tf.ragged.constant([[1], [2, 3]]),)),
        (same, (tf.sparse.from_dense(X),)),
        (ops.sum, (X[:0],)),
        (lambda x, nothing: x, (X, None)),
        (layers.IntegerLookup(vocabulary=[3, 1]), (np.int32([1, 2, 3]),)),
    ],
)
def test_function_that_agrees_passes(fn, samples):
    assert assert_matches_eager(fn, *samples) is None


def test_native_sample_and_unbuilt_layer():
    dense = layers.Dense(4)
    assert_matches_eager(dense, ops.convert_to_tensor(X))
    assert dense.kernel.shape == (2, 4)


def test_both_an_unknown_and_a_static_batch_are_tried():
    shapes = set()

    def record(x):
        if tf.is_symbolic_tensor(x):
            shapes.add(tuple(x.shape))
        return x

    assert_matches_eager(record, X)
    assert shapes == {(None, 2), (3, 2)}


@pytest.mark.parametrize(
    ("in_pipeline", "message"),
    [
        (
            lambda x: ops.minimum(x, 3.0),
            r"2 of 6 values, first at \[2, 0\]: 3.0 in the pipeline, 4.0 eagerly",
        ),
        (lambda x: x * np.nan, "6 of 6 values"),
        (lambda x: x[:1], r"shape: \(1, 2\) in the pipeline, \(3, 2\) eagerly"),
        (lambda x: ops.cast(x, "float64"), "dtype: float64 in the pipeline, float32"),
        (lambda x: (x, x), "structure: a sequence of 2 in the pipeline, a tensor"),
    ],
)
def test_message_names_the_output_and_the_difference(in_pipeline, message):
    faulty = two_faced(in_pipeline, same)
    path = r"output\['b'\]\[1\] differs in "
    with pytest.raises(AssertionError, match=path + message) as error:
        assert_matches_eager(lambda x: {"a": x, "b": (x, faulty(x))}, X)
    assert len(str(error.value).splitlines()) == 1


def test_every_output_that_differs_is_named():
    with pytest.raises(AssertionError, match=r"(?s)output\[0\] .*output\[2\] "):
        assert_matches_eager(two_faced(lambda x: (-x, x, -x), lambda x: (x,) * 3), X)


def test_missing_key():
    with pytest.raises(AssertionError, match=r"keys \['a'\] in the pipeline"):
        assert_matches_eager(two_faced(lambda x: {"a": x}, lambda x: {"b": x}), X)


def test_tolerance_applies_to_floats_only():
    nearly = two_faced(lambda x: x * 1.01, same)
    assert_matches_eager(nearly, X, rtol=0.02)
    assert_matches_eager(nearly, X, atol=0.06)
    with pytest.raises(AssertionError, match="5 of 6 values"):
        assert_matches_eager(nearly, X)
    with pytest.raises(AssertionError, match="1000001 in the pipeline"):
        assert_matches_eager(two_faced(lambda x: x + 1, same), [10**6], rtol=0.5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: layers.GaussianNoise(1.0)(x, training=True),
        lambda x: x + np.random.default_rng().normal(),
    ],
)
def test_draws_are_explained(fn):
    with pytest.raises(AssertionError, match="draws random numbers"):
        assert_matches_eager(fn, X)


@foreign_only
def test_draw_with_a_fixed_seed_is_explained():
    with pytest.raises(AssertionError, match="draws random numbers"):
        assert_matches_eager(
            lambda x: keras.random.dropout(x, 0.5, seed=1), np.ones(99)
        )


def test_function_that_makes_a_layer_gets_its_report():
    def fn(x):
        return layers.Dense(1, kernel_initializer="ones")(x) * (x.shape[0] or 1)

    with pytest.raises(AssertionError, match="differs in 3 of 3 values"):
        assert_matches_eager(fn, X)


def test_error_in_the_pipeline_says_so():
    with pytest.raises(TypeError) as error:
        assert_matches_eager(lambda x: x / float(x.shape[0]), X)
    assert error.value.__notes__ == [
        "Raised in `Dataset.map`, with an unknown leading dimension."
    ]


@foreign_only
def test_error_in_the_eager_call_says_so():
    with pytest.raises(AttributeError) as error:
        assert_matches_eager(lambda x: x.set_shape([None, 2]) or x, X)
    assert error.value.__notes__ == [
        f"Raised by the eager call on the '{NATIVE}' backend."
    ]


def test_a_fault_of_an_eager_op_is_named():
    name, fn = "sobel_edges", lambda x: ops.image.sobel_edges(x[None, ..., None])
    if NATIVE == "tensorflow":
        name, fn = "vstack", lambda x: ops.vstack([x[0], x[1]])
    with pytest.raises(AssertionError, match=f"pipeline is right:\n- `{name}`: It"):
        assert_matches_eager(fn, X)


def test_no_sample():
    with pytest.raises(TypeError, match="at least one sample"):
        assert_matches_eager(keras.activations.relu)
