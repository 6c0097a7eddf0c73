"""Indices pick from a graph tensor what they pick in the eager call."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, foreign_only, mapped, to_numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from numpy.testing import assert_array_equal

pytestmark = pytest.mark.core
X = np.arange(2 * 3 * 4 * 2, dtype="int32").reshape(2, 3, 4, 2)
BOXES = np.arange(12, dtype="float32").reshape(3, 4)


@st.composite
def indices(draw):
    """An index into `X`, as NumPy takes it."""
    length = draw(st.integers(1, 2))  # Of the arrays, which must broadcast.
    forms = ["int", "slice", "array", "column", "mask", "none"]
    kinds = draw(st.lists(st.sampled_from(forms), min_size=1, max_size=X.ndim))
    widths = [int(kind != "none") for kind in kinds]
    if "mask" in kinds and sum(widths) < X.ndim:
        widths[kinds.index("mask")] = draw(st.integers(1, 2))
    dots = draw(st.none() | st.integers(0, len(kinds)))
    parts, axis = [], 0
    for position, (kind, width) in enumerate(zip(kinds, widths, strict=True)):
        axis += (X.ndim - sum(widths)) * (position == dots)
        sizes, axis = X.shape[axis : axis + width], axis + width
        integers = st.integers(-sizes[0], sizes[0] - 1) if sizes else None
        if kind == "slice":
            bounds = st.none() | integers
            parts.append(slice(draw(bounds), draw(bounds), draw(st.integers(1, 2))))
        elif kind == "mask":
            order = np.array(draw(st.permutations(range(np.prod(sizes)))))
            parts.append((order < length).reshape(sizes))
        elif kind in ("array", "column"):
            dtype = draw(st.sampled_from(["int32", "int64"]))
            array = np.array([draw(integers) for _ in range(length)], dtype)
            parts.append(array[:, None] if kind == "column" else array)
        else:
            parts.append(draw(integers) if kind == "int" else None)
    if dots is not None:
        parts.insert(dots, ...)
    return parts


def eager_answer(parts):
    if NATIVE != "tensorflow":
        # Native masks, since PyTorch takes a NumPy one of two axes for one of one.
        key = [ops.array(x) if isinstance(x, np.ndarray) else x for x in parts]
        return to_numpy(ops.convert_to_tensor(X)[tuple(key)])
    # TensorFlow takes no arrays eagerly. In its NumPy mode, integers go first.
    if not any(isinstance(part, np.ndarray) for part in parts):
        return X[tuple(parts)]
    widths = [(getattr(x, "dtype", None) == "bool" and x.ndim) or 1 for x in parts]
    first, second = [], []
    for part, width in zip(parts, widths, strict=True):
        is_array = isinstance(part, np.ndarray)
        first += [slice(None)] * width if is_array else [part]
        if not isinstance(part, int):
            second.append(part if is_array or part is ... else slice(None))
    taken = sum(w for x, w in zip(parts, widths, strict=True) if x is not None)
    if taken > X.ndim:
        second = [part for part in second if part is not ...]
    return X[tuple(first)][tuple(second)]


def check_index(data):
    parts = data.draw(indices())
    forms = st.sampled_from(["as_is", "list", "native", "element"])
    written, element = [], {}
    for position, part in enumerate(parts):
        form = data.draw(forms) if isinstance(part, int | np.ndarray) else "as_is"
        if form == "element":
            element[position] = part
        elif form == "list":
            part = np.asarray(part).tolist()
        elif form == "native":
            part = ops.convert_to_tensor(part)
        written.append(part)
    is_static = data.draw(st.booleans())

    def pick(x, element):
        if not is_static:
            x = tf.compat.v1.placeholder_with_default(x, [None] * X.ndim)
        return x[tuple(element.get(i, part) for i, part in enumerate(written))]

    assert_array_equal(mapped(pick, (X, element)), eager_answer(parts), strict=True)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_index_picks_what_it_does_eagerly(data):
    check_index(data)


@pytest.mark.slow
@settings(max_examples=800, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_many_indices_pick_what_they_do_eagerly(data):
    check_index(data)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x[:, [1, 0, 3, 2]],
        lambda x: x[x[:, 0] > -1, np.int32([0, 1, 2])],
        lambda x: x[:, x[0] > 1],
        lambda x: x[x > 4],
        lambda x: x[x[:, 0] > 100, 1:],
        lambda x: x[:, []],
        lambda x: x[:, range(2)],
        lambda x: x[np.uint8([2, 0])],
        lambda x: x[True],
        lambda x: x[:, False],
        lambda x: x[:, [0, ops.shape(x)[0] - 1]],
        lambda x: x[()],
    ],
)
def test_everyday_indices(pick):
    dataset = Dataset.from_tensor_slices(BOXES).batch(4).map(pick)
    assert_array_equal(dataset.get_single_element(), pick(BOXES), strict=True)


def test_lone_list_picks_rows_unless_tensorflow_is_the_backend():
    expected = BOXES[0, 2] if NATIVE == "tensorflow" else BOXES[[0, 2]]
    assert_array_equal(mapped(lambda x: x[[0, 2]], BOXES), expected, strict=True)


def test_list_with_slices_is_still_a_tuple():
    assert_array_equal(mapped(lambda x: x[[slice(None), 1]], BOXES), BOXES[:, 1])


def test_strings_and_unknown_rank():
    words = np.array([[b"a", b"b"], [b"c", b"d"]], object)
    assert mapped(lambda x: x[[1, 0], [0, 1]], words).tolist() == [b"c", b"b"]

    def pick(x):
        x = tf.numpy_function(np.copy, [x], tf.int32)
        return x[..., [1, 0]], x[:, [0, 2], [1, -1]]

    for one, other in zip(
        mapped(pick, X), (X[..., [1, 0]], X[:, [0, 2], [1, -1]]), strict=True
    ):
        assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize(
    ("pick", "expected"),
    [
        (lambda x: x[1, 0], BOXES[1]),  # TensorFlow passes `[0]` on as a list.
        (lambda x: x[1, 1, 2], BOXES[2, 2]),
        (lambda x: x[..., [1, 0, 3, 2]].values, BOXES[:, [1, 0, 3, 2]]),
        (lambda x: x[:, :1, [-1]].values, BOXES[:2, [-1]]),
        (lambda x: x[np.int32([-1, 0])].values, BOXES[[1, 2, 0]]),
        (lambda x: x[x.row_lengths() > 1].values, BOXES[1:]),
        (lambda x: x[ops.convert_to_tensor(1)], BOXES[1:]),
    ],
)
def test_ragged_tensor(pick, expected):
    ragged = tf.RaggedTensor.from_row_lengths(BOXES, [1, 2])
    assert_array_equal(mapped(pick, ragged), expected, strict=True)


@foreign_only
@pytest.mark.parametrize("make", [ops.convert_to_tensor, keras.Variable])
def test_native_table_takes_a_list_of_graph_tensors(make):
    table = make(BOXES)
    actual = mapped(lambda i: table[:, [i, i + 1]], 1)
    assert_array_equal(actual, BOXES[:, [1, 2]])


@pytest.mark.parametrize(
    ("pick", "message"),
    [
        (lambda x: x[:, np.array([True, False])], "does not match"),
        (lambda x: x[:, np.float32([1])], "integers or booleans"),
        (lambda x: x[[0], [0], [0]], "Too many"),
    ],
)
def test_bad_index_is_refused(pick, message):
    with pytest.raises(IndexError, match=message):
        mapped(pick, BOXES)


@pytest.mark.parametrize(
    ("pick", "message"),
    [
        (lambda x: x[x[1:, 0] > 0, 1:], "mask_must_match"),
        (lambda x: x[[0], [4]], "is not in"),
        (lambda x: x[[1], [-5]], "is not in"),
    ],
)
def test_index_that_does_not_fit_is_refused_when_the_graph_runs(pick, message):
    dataset = Dataset.from_tensor_slices(BOXES).batch(4).map(pick)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        list(dataset)


def test_empty_tensor_takes_index_arrays():
    assert mapped(lambda x: x[:, [0, 1], [1, 0]], X[:0]).shape == (0, 2, 2)
