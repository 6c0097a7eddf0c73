"""Checks that a function gives the same answer in a pipeline as eagerly."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._datasets.stages import stage_of
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._dispatch.context import Topic
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators.dtypes import NARROWED
from keras_tfdata_patch._patching import Function

_HALF_PRECISION_RTOL = {"float16": 4e-3, "bfloat16": 3e-2}
_RANDOM_OP = re.compile("Random|Multinomial|TruncatedNormal|StatelessShuffle")
_DRAWS = (
    "`fn` draws random numbers, and a draw in a pipeline keeps its distribution "
    "but not its values. Check it with the randomness turned off: pass "
    "`training=False`, or give each range equal ends, as in `factor=(0.2, 0.2)`."
)
_MENDED = (
    "`fn` calls code whose eager result can be wrong in Keras, and which is mended in "
    "a pipeline. If one of these faults is the cause, the pipeline is right:"
)
#: For each backend, the ops that are wrong there. Fixes of layers note their own.
_EAGER_FAULTS = {
    "jax": {
        "adaptive_average_pool average_pool": "It adds uint8 in uint8, which wraps.",
        "shuffle": "It shuffles each column by itself.",
        "sobel_edges": "It pads with zeros, and so finds edges at the border.",
    },
    "torch": {
        "affine_transform": "It rounds ties to even, and so drops columns.",
        "argpartition": "It truncates floats before it compares them.",
        "associative_scan": "It gives integers the dtype float32.",
        "dot inner tensordot vdot": "It multiplies integers as float32.",
        "istft": "It may fade the ends of a clip.",
        "nonzero": "It stacks the indices of all axes.",
        "perspective_transform": "It casts the corners to the dtype of the pixels.",
        "scale_and_translate": "It fills the outside of integers with their minimum.",
        "sobel_edges": "It pads with zeros, and so finds edges at the border.",
        "top_k": "Its indices are int64.",
    },
    "tensorflow": {
        "affine_transform": 'With `fill_mode="wrap"` it takes the wrong pixels.',
        "digitize dot": "It rounds integers to float32.",
        "hsv_to_rgb": "It gives a hue outside 0 to 1 the wrong colour.",
        "median": "It gives NaN beside an infinity.",
        "moments": "It truncates the mean of integers.",
        "vstack": "It joins vectors end to end.",
    },
}


def assert_matches_eager(
    fn: Function, *samples: Any, rtol: float | None = None, atol: float | None = None
) -> None:
    """Asserts that `fn` gives the same answer in `Dataset.map` as eagerly.

    It cannot compare random draws, so turn them off, as with `training=False`.
    Cast images to floats first: in a pipeline Keras's image layers do so, and
    eagerly some of them round back to uint8.

    `fn` is mapped over the samples twice: with the leading dimension of every
    array unknown, as after `Dataset.batch`, and with static shapes. Both
    results must have the structure, shapes, dtypes and values of
    `fn(*samples)` on native tensors. These differences are allowed:

    - A Python number or string may become a tensor, and a list a tuple or one
      stacked tensor, because `tf.data` converts them.
    - Where JAX or PyTorch narrows 64 bits to 32, the pipeline may keep them:
      for integers, such as vocabulary indices, and for any output if a sample
      has 64 bits.

    Args:
        fn: A function, layer or model.
        *samples: The positional arguments of `fn`, which together are one
            dataset element. Each is an array, or a tuple or dictionary of
            arrays. A list counts as an array, as it does in `tf.data`.
        rtol: The relative tolerance for floats. Defaults to 1e-4, or 4e-3 for
            float16 and 3e-2 for bfloat16. Other dtypes must be equal.
        atol: The absolute tolerance for floats. Defaults to a tenth of `rtol`
            times the largest magnitude in the output.

    Raises:
        AssertionError: If an output differs. The message gives its path and
            says how, and names each fault of the eager call that the pipeline
            has mended. An error that `fn` raises is passed on, with a note that
            says in which call.

    Example:

    >>> def standardize(sample):
    ...     images = keras.ops.cast(sample["images"], "float32")
    ...     return {**sample, "images": images - keras.ops.mean(images)}
    >>> sample = {"images": np.arange(6).reshape(2, 3), "name": ["a.png", "b.png"]}
    >>> assert_matches_eager(standardize, sample)

    >>> def count_rows(x):
    ...     return {"rows": x.shape[0] or 1}
    >>> assert_matches_eager(count_rows, np.zeros((4, 3)))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: ... output['rows'] differs ...: 1 in the pipeline, 4 eagerly.
    """
    for static in (False, True):
        check(fn, samples, static, rtol=rtol, atol=atol)


def check(
    fn: Function,
    samples: tuple[Any, ...],
    static: bool,
    rtol: float | None = None,
    atol: float | None = None,
    exact_dtypes: bool = False,
) -> None:
    """Compares the two calls once, with static or with unknown leading dimensions."""
    if not samples:
        raise TypeError("Pass at least one sample, as in `(fn, images, labels)`.")
    shapes = "static shapes" if static else "an unknown leading dimension"
    dataset = one_element(samples, static)
    # The pipeline goes first, so that it is the one to build any layer.
    try:
        mapped = dataset.map(fn)
        actual = mapped.get_single_element()
    except Exception as error:
        error.add_note(f"Raised in `Dataset.map`, with {shapes}.")
        raise
    faults = _mended_faults(mapped)
    mended = [_MENDED, *(f"- {fault}" for fault in faults)] if faults else []
    try:
        expected = call_eagerly(fn, samples)
    except Exception as error:
        error.add_note(f"Raised by the eager call on the '{native.name}' backend.")
        for line in mended:
            error.add_note(line)
        raise
    wide = () if exact_dtypes else dtypes_that_may_stay_wide(dataset.element_spec)
    found = differences(actual, expected, wide, rtol, atol)
    report = [f"With {shapes}, {difference}." for difference in found]
    if report:
        if _draws(fn, samples, mapped, expected):
            report.append(_DRAWS)
        raise AssertionError("\n".join(report + mended))


def _mended_faults(mapped: Any) -> list[str]:
    stage = stage_of(mapped._variant_tensor)
    notes = [note for trace in stage.traces for note in trace.notes] if stage else []
    return [text for topic, text in notes if topic is Topic.MENDS] + [
        f"`{name}`: {fault}"
        for names, fault in _EAGER_FAULTS[native.name].items()
        for name in names.split()
        if (Topic.CALLS, name) in notes
    ]


def differences(
    actual: Any,
    expected: Any,
    wide: Container[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
) -> list[str]:
    """Says where and how a pipeline's outputs differ from the eager ones."""
    return [
        f"{path} {difference}"
        for path, one, other in _pairs("output", actual, expected)
        if (difference := _difference(one, other, wide, rtol, atol))
    ]


def dtypes_that_may_stay_wide(specs: Any) -> Container[str]:
    if not native.is_foreign:
        return ()
    dtypes = [getattr(spec, "dtype", None) for spec in tf.nest.flatten(specs)]
    if any(dtype is not None and dtype.name in NARROWED for dtype in dtypes):
        return NARROWED
    return ("int64", "uint64")


def _map_arrays(convert: Function, samples: Any) -> Any:
    """Maps over a structure in which, as in `tf.data`, a list is one array."""
    if isinstance(samples, Mapping):
        return {key: _map_arrays(convert, value) for key, value in samples.items()}
    if isinstance(samples, tuple):
        items = [_map_arrays(convert, item) for item in samples]
        return type(samples)(*items) if hasattr(samples, "_fields") else tuple(items)
    return convert(samples)


def _as_element(sample: Any) -> Any:
    if sample is None or isinstance(sample, tf.RaggedTensor | tf.SparseTensor):
        return sample
    return tf.convert_to_tensor(tensors.map_leaves(tensors.to_tensorflow, sample))


def one_element(samples: tuple[Any, ...], static: bool) -> Any:
    """A dataset whose only element is `samples`."""

    def batched(sample: Any) -> Any:
        if not sample.shape.rank or not sample.shape[0]:
            return tf.data.Dataset.from_tensors(sample)
        return tf.data.Dataset.from_tensor_slices(sample).batch(sample.shape[0])

    element = _map_arrays(_as_element, samples)
    if static:
        return tf.data.Dataset.from_tensors(element)
    arrays = [leaf for leaf in tf.nest.flatten(element) if leaf is not None]

    @tf.autograph.experimental.do_not_convert
    def assemble(*batches: Any) -> Any:
        rest = iter(batches)
        return tf.nest.map_structure(lambda x: x if x is None else next(rest), element)

    if len(arrays) == len(tf.nest.flatten(element)):
        return tf.data.Dataset.zip(_map_arrays(batched, element))
    # `None` cannot be a dataset of its own.
    return tf.data.Dataset.zip(tuple(map(batched, arrays))).map(assemble)


def _as_native(sample: Any) -> Any:
    tensor = _as_element(sample)
    if not isinstance(tensor, tf.Tensor) or tensor.dtype == tf.string:
        return tensor
    array = np.asarray(tensor.numpy())
    converted = keras.ops.convert_to_tensor(array)
    if array.dtype.kind in "iu" and (tensors.to_numpy(converted) != array).any():
        return array  # JAX would wrap a large id that `fn` only passes on.
    return converted


def call_eagerly(fn: Function, samples: tuple[Any, ...]) -> Any:
    """Calls `fn` on native tensors, as a model would."""
    return fn(*_map_arrays(_as_native, samples))


def _pairs(path: str, actual: Any, expected: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields the leaves side by side, or the parts whose structures differ."""
    if not _is_nested(actual) or _outline(actual) != _outline(expected):
        yield path, actual, expected
        return
    for key in actual if isinstance(actual, Mapping) else range(len(actual)):
        yield from _pairs(f"{path}[{key!r}]", actual[key], expected[key])


def _is_nested(value: Any) -> bool:
    return isinstance(value, Mapping | tuple | list)


def _outline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dictionary with keys {sorted(value, key=repr)}"
    if _is_nested(value):
        return f"a sequence of {len(value)}"
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        return f"a {type(value).__name__}"
    return "None" if value is None else "a tensor"


def _as_array(value: Any) -> Any:
    if tensors.is_foreign(value):
        dtype = tf.as_dtype(keras.backend.standardize_dtype(value.dtype))
        return tensors.to_numpy(value).astype(dtype.as_numpy_dtype)
    if isinstance(value, list | tuple):
        return np.array([_as_array(item) for item in value])
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    if array.dtype.kind in "OSU":
        return np.asarray(tf.constant(array, tf.string).numpy(), dtype=object)
    return array


def _difference(
    actual: Any,
    expected: Any,
    wide: Container[str],
    rtol: float | None,
    atol: float | None,
) -> str | None:
    def sides(one: Any, other: Any) -> str:
        return f"{one!s} in the pipeline, {other!s} eagerly"

    if isinstance(expected, tf.TensorShape):
        expected = expected.as_list()
    stacked = isinstance(actual, tf.Tensor) and isinstance(expected, list)
    if not stacked and _outline(actual) != _outline(expected):
        return f"differs in structure: {sides(_outline(actual), _outline(expected))}"
    if actual is None:
        return None
    if isinstance(actual, tf.SparseTensor):
        actual, expected = (
            tf.sparse.to_dense(tf.sparse.reorder(x)) for x in (actual, expected)
        )
    if isinstance(actual, tf.RaggedTensor):
        rows = [
            [lengths.numpy().tolist() for lengths in x.nested_row_lengths()]
            for x in (actual, expected)
        ]
        if rows[0] != rows[1]:
            return f"differs in row lengths: {sides(*rows)}"
        actual, expected = actual.flat_values, expected.flat_values

    has_dtype = all(hasattr(leaf, "dtype") for leaf in tensors.leaves(expected))
    actual, expected = _as_array(actual), _as_array(expected)
    if actual.shape != expected.shape:
        return f"differs in shape: {sides(actual.shape, expected.shape)}"
    names = [
        "string" if x.dtype == object else x.dtype.name for x in (actual, expected)
    ]
    dtypes = f"differs in dtype: {sides(*names)}"
    if names.count("string") == 1:
        return dtypes
    allowed = (names[0], NARROWED[names[0]] if names[0] in wide else None)
    found = [dtypes] if has_dtype and names[1] not in allowed else []

    wrong = ~np.asarray(_close(actual, expected, rtol, atol))
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        place = f", first at {list(first)}" if first else ""
        values = sides(actual[first], expected[first])
        found.append(
            f"differs in {wrong.sum()} of {wrong.size} values{place}: {values}"
        )
    return ", and ".join(found) or None


def _close(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> Any:
    if not re.match("b?float|complex", actual.dtype.name):
        return actual == expected
    if rtol is None:
        rtol = _HALF_PRECISION_RTOL.get(actual.dtype.name, 1e-4)
    wide = np.complex128 if actual.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    if atol is None:
        # Cancellation leaves errors that scale with the largest value.
        atol = rtol / 10 * np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    return np.isclose(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def _draws(fn: Function, samples: tuple[Any, ...], mapped: Any, expected: Any) -> bool:
    """Whether `fn` has a random op, or draws in Python, as with `np.random`."""
    stage = stage_of(mapped._variant_tensor)
    # A draw with a fixed seed repeats, but each backend has its own stream.
    has_op = stage and any(_RANDOM_OP.search(node.op) for node in stage.own_nodes())
    return bool(has_op or differences(call_eagerly(fn, samples), expected))
