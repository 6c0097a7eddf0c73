"""Ops take a ragged batch on its values or row by row, or say why they cannot."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, foreign_only
from keras import ops
from ragged_batches import assert_like_each_row, batch_of, floats, ids, on_batch

from keras_tfdata_patch import tensorflow_scope

pytestmark = pytest.mark.core
KERNEL = np.random.default_rng(0).normal(size=(3, 2, 2)).astype("float32")
VALUES, STEPS = floats(), floats(2)


def centred(x):
    return ops.maximum(x, ops.mean(x, axis=1, keepdims=True))


def first_half(x):
    return ops.map(lambda row: row[: ops.shape(row)[0] // 2], x)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("fn", "rows", "empty"),
    [
        (lambda x: ops.where(x > 0.5, ops.gelu(x), 3), VALUES, None),
        slow(centred, VALUES, 0),
        (lambda x: ops.argmax(x, axis=1), VALUES, 0),
        (lambda x: ops.argmax(x, axis=-1), STEPS, None),
        slow(lambda x: ops.median(x, axis=1), VALUES, np.nan),
        (lambda x: ops.pad(x, ((0, 0), (1, 2)), constant_values=7), ids(), None),
        slow(lambda x: ops.stft(x, 4, 2, 4), VALUES, 0),
        slow(lambda x: ops.one_hot(x, 4), ids(), None),
        slow(lambda x: ops.take(KERNEL, x % 3, axis=0), ids(), None),
        (lambda x: ops.reshape(x, (ops.shape(x)[0], -1)), STEPS, 0),
        slow(lambda x: ops.full(ops.shape(x), 2.0), STEPS, None),
        (first_half, VALUES, None),
        slow(lambda x: ops.multi_hot(x, 4), ids(), 0),
        slow(lambda x: ops.multi_hot(x, 4), ids(2), 0),
        slow(lambda x: ops.conv(x, KERNEL), STEPS, 0),
        slow(lambda x: ops.matmul(x, KERNEL[0]), STEPS, None),
        slow(lambda x: ops.matmul(x, ops.transpose(x, (0, 2, 1))), STEPS, None),
        slow(lambda x: ops.einsum("btd,de->bte", x, KERNEL[0]), STEPS, None),
        slow(lambda x: ops.take_along_axis(x, ops.argsort(x), 1), VALUES, None),
        slow(lambda x: ops.take(x, np.array([[1, 0]]), axis=-1), STEPS, None),
        slow(lambda x: ops.top_k(x, 1)[1], VALUES, 0),
        slow(lambda x: ops.cumsum(ops.flip(x, 1), axis=1), STEPS, None),
        slow(lambda x: ops.roll(ops.tile(x, (1, 2)), 3, axis=1), VALUES, None),
        slow(lambda x: ops.normalize(x, axis=1), STEPS, None),
        slow(lambda x: ops.split(x, 2, axis=-1), STEPS, None),
        slow(lambda x: ops.stack([x, -x], axis=-1), VALUES, None),
        slow(lambda x: ops.reshape(x, (*ops.shape(x)[:2], 1, 2)), STEPS, None),
        slow(lambda x: ops.digitize(x, np.float32([0.3, 0.5])), VALUES, None),
    ],
)
def test_op_gives_each_row_its_own_result(fn, rows, empty):
    assert_like_each_row(fn, rows, empty)


@pytest.mark.parametrize("axis", [None, (0, 1)])
def test_reduction_over_all_steps(axis):
    actual = on_batch(lambda x: ops.std(x, axis), STEPS)
    np.testing.assert_allclose(actual, np.concatenate(STEPS)[None].std(axis), rtol=1e-5)


def test_masking_of_tokens():
    def mask(tokens):
        chosen = keras.random.uniform(ops.shape(tokens)) < 0.25
        words = keras.random.randint(ops.shape(tokens), 1, 4)
        return ops.where(chosen, words, tokens)

    rows = [np.full(n, 2**40) for n in (3000, 0, 1000)]
    dataset = Dataset.from_tensor_slices(batch_of(rows)).map(lambda x: x[:])
    (masked,) = dataset.ragged_batch(4).map(mask)
    assert masked.row_lengths().numpy().tolist() == [3000, 0, 1000]
    assert set(masked.flat_values.numpy()) == {1, 2, 3, 2**40}
    assert np.mean(masked.flat_values < 4) == pytest.approx(0.25, abs=0.03)


@pytest.mark.slow
def test_draw_with_a_parameter_for_each_row():
    means = np.float32([[0], [5], [10]])
    drawn = on_batch(lambda x: keras.random.normal(ops.shape(x), means, 0.01), VALUES)
    np.testing.assert_allclose(drawn.flat_values, [0] * 9 + [10] * 12, atol=0.1)


@pytest.mark.slow
def test_each_row_is_shuffled_in_its_own_way():
    rows = [np.arange(n) for n in (20, 0, 20)]
    first, _, last = on_batch(lambda x: keras.random.shuffle(x, axis=1), rows).to_list()
    assert sorted(first) == sorted(last) == list(range(20)) and first != last


@pytest.mark.slow
def test_batch_without_rows_and_batch_of_empty_rows():
    def fn(x):
        return ops.argmax(x, axis=1), ops.sort(x), ops.argmax(x[:0], axis=1)

    largest, in_order, none = on_batch(fn, floats(lengths=(0, 0)))
    assert largest.numpy().tolist() == [0, 0] and none.shape == (0,)
    assert in_order.to_list() == [[], []]


@foreign_only
def test_eager_tensorflow_gives_the_same_kind_of_result():
    with tensorflow_scope():
        result = ops.sort(tf.ragged.constant([[2, 1], [4, 3]]))
    assert result.to_list() == [[1, 2], [3, 4]]


def test_shape_with_another_batch_size_is_refused():
    def draw(x):
        return keras.random.uniform((ops.size(x), ops.shape(x)[1]))

    with pytest.raises(tf.errors.InvalidArgumentError, match="size of that batch"):
        on_batch(draw, VALUES)


def test_rows_of_other_lengths_are_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match="same lengths"):
        on_batch(lambda x: ops.logaddexp(x, x[::-1]), VALUES)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: ops.argmax(x, axis=0),
        lambda x: ops.transpose(x),
        lambda x: ops.einsum("bt,ct->bc", x, x),
        lambda x: ops.quantile(x, [0.2, 0.5], axis=1),
        lambda x: ops.arange(ops.shape(x)[1]),
        lambda x: x[:, : ops.shape(x)[1] // 2],
        lambda x: keras.random.uniform((ops.shape(x)[1],)),
    ],
)
def test_what_has_no_meaning_for_a_row_names_the_cure(fn):
    with pytest.raises(Exception, match=r"keras\.ops\.map\(fn, batch\)"):
        on_batch(fn, VALUES)
