"""Faults in loops and slices."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor, TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import (
    as_tensor,
    between,
    int32_vector,
    outputs_without_running,
    shape_of,
)
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import dtypes
from keras_tfdata_patch._operators.dtypes import promoted
from keras_tfdata_patch._patching import Function


@fixes("core", "fori_loop")
def _fori_loop(
    original: Function, lower: Any, upper: Any, body_fun: Function, init_val: Any
) -> Any:
    """Keras compares an int32 counter with a bound that may be int64."""
    if tf.is_tensor(upper) and as_tensor(lower).dtype != upper.dtype:
        lower, upper = promoted(lower, upper)
    return original(lower, upper, body_fun, init_val)


@fixes("core", "remat")
def _remat(original: Function, f: Function) -> Function:
    """TensorFlow's version refuses keyword arguments, such as `training`."""
    # A pipeline keeps no activations for a backward pass, so nothing is lost.
    return f if context.in_pipeline() else original(f)


def _row_of_zeros(x: Tensor) -> Tensor:
    """Stands for `x[0]`, which an empty `x` does not have."""
    return tf.zeros(shape_of(x)[1:], x.dtype)


@fixes("core", "map")
def _map(original: Function, f: Function, xs: Any) -> Any:
    """Keras calls `f` on the first row to see its outputs, and there may be none."""
    xs = tf.nest.map_structure(as_tensor, xs)
    first = tf.nest.flatten(xs)[0].shape
    if not (context.in_non_native_graph() and first.rank) or first[0]:
        return original(f, xs)
    model = outputs_without_running(lambda: f(tf.nest.map_structure(_row_of_zeros, xs)))
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, model)
    return tf.map_fn(f, xs, fn_output_signature=specs)


@fixes("core", "scan")
def _scan(
    original: Function,
    f: Function,
    init: Any,
    xs: Any,
    length: Any,
    reverse: bool,
    unroll: Any,
) -> Any:
    """Keras gives the outputs the carry's structure, and drops any beyond it."""
    if not (callable(f) and context.in_non_native_graph()) or (
        xs is None and length is None
    ):
        return original(f, init, xs, length, reverse, unroll)

    def each(convert: Function, *structures: Any) -> Any:
        return tf.nest.map_structure(
            lambda x, *rest: None if x is None else convert(x, *rest),
            *structures,
            check_types=False,
        )

    init, xs = each(as_tensor, init), each(as_tensor, xs)
    count = shape_of(tf.nest.flatten(xs)[0])[0] if length is None else length
    static_count = count if isinstance(count, int) else None
    count = tf.cast(count, tf.int32)
    model = outputs_without_running(
        lambda: each(as_tensor, f(init, each(_row_of_zeros, xs))[1])
    )
    if model is None and not native.is_foreign:
        return original(f, init, xs, length, reverse, unroll)  # It gives zeros.

    def step(done: Any, carry: Any, arrays: Any) -> Any:
        index = count - 1 - done if reverse else done
        carry, y = f(carry, each(lambda x: x[index], xs))
        carry = each(lambda x, new: tf.ensure_shape(new, x.shape), init, carry)
        return done + 1, carry, each(lambda a, y: a.write(index, y), arrays, y)

    arrays = each(
        lambda y: tf.TensorArray(y.dtype, count, element_shape=y.shape), model
    )
    _, carry, arrays = tf.while_loop(
        lambda done, *_: done < count, step, (0, init, arrays)
    )
    return carry, each(
        lambda y, a: tf.ensure_shape(a.stack(), [static_count, *y.shape]), model, arrays
    )


@fixes("core", "associative_scan")
def _associative_scan(
    original: Function, f: Function, elems: Any, reverse: bool, axis: int
) -> Any:
    """For an unknown length Keras nests 48 `cond`s, which take a minute to build."""
    parts = [as_tensor(part) for part in tf.nest.flatten(elems)]
    if parts[0].shape[axis] is not None or not context.in_pipeline():
        return original(f, elems, reverse, axis)
    length = tf.shape(parts[0])[axis]

    def oriented(parts: Sequence[Any]) -> list[Any]:
        return [tf.reverse(part, [axis]) if reverse else part for part in parts]

    def double(reach: Any, parts: Sequence[Any]) -> Any:
        earlier, later = (
            tf.nest.pack_sequence_as(elems, [between(x, a, b, axis) for x in parts])
            for a, b in ((None, length - reach), (reach, None))
        )
        return 2 * reach, [
            tf.ensure_shape(
                tf.concat([between(x, None, reach, axis), y], axis), x.shape
            )
            for x, y in zip(parts, tf.nest.flatten(f(earlier, later)), strict=True)
        ]

    _, parts = tf.while_loop(lambda n, _: n < length, double, (1, oriented(parts)))
    return tf.nest.pack_sequence_as(elems, oriented(parts))


def _from_the_start(indices: Tensor, sizes: Tensor) -> Tensor:
    """Counts negative `indices` from the ends of the leading axes."""
    sizes = sizes[: shape_of(indices)[-1]]
    return tf.where(indices < 0, indices + tf.cast(sizes, indices.dtype), indices)


def _with_updates(inputs: TensorLike, updates: TensorLike) -> tuple[Tensor, Tensor]:
    """Casts both to the dtype of `inputs`, which 64-bit updates widen first."""
    inputs = as_tensor(inputs)
    if dtypes.widens_floats(updates) and context.in_non_native_graph():
        are_integers = inputs.dtype == tf.int32 and updates.dtype == tf.int64
        if are_integers or inputs.dtype == tf.float32:
            inputs, updates = promoted(inputs, updates)
    return inputs, as_tensor(updates, inputs.dtype)


def _scattered(indices: TensorLike, values: Tensor, sizes: Tensor) -> list[Tensor]:
    """Indices that TensorFlow takes, and one value for each place that they name."""
    indices = _from_the_start(tf.cast(as_tensor(indices), tf.int64), sizes)
    *count, depth = shape_of(indices)
    shape = tf.concat([int32_vector(count), sizes[depth:]], 0)
    return [indices, tf.broadcast_to(values, shape)]


@fixes("core", "scatter")
def _scatter(original: Function, indices: TensorLike, values: Any, shape: Any) -> Any:
    """Keras takes no negative or narrow index, and does not broadcast the values."""
    sizes = int32_vector(shape)
    places = _scattered(indices, as_tensor(values), sizes)
    return original(*places, tf.cast(sizes, tf.int64))


@fixes("core", "scatter_update")
def _scatter_update(
    original: Function,
    inputs: TensorLike,
    indices: TensorLike,
    updates: TensorLike,
    *args: Any,
) -> Any:
    """Keras has the faults of `scatter` here, and does not cast the updates."""
    inputs, updates = _with_updates(inputs, updates)
    places = _scattered(indices, updates, tf.shape(inputs))
    return original(inputs, *places, *args)


@fixes("core", "slice")
def _slice(
    original: Function, inputs: TensorLike, start_indices: Any, shape: Any
) -> Any:
    """TensorFlow refuses a negative start, and bounds of two dtypes."""
    inputs, start = as_tensor(inputs), int32_vector(start_indices)
    known = tf.get_static_value(start)
    if known is None or (known < 0).any():
        start = _from_the_start(start, tf.shape(inputs))
    return original(inputs, start, int32_vector(shape))


@fixes("core", "slice_update", wrong_by_numpy=True)
def _slice_update(
    _: Function, inputs: TensorLike, start_indices: Any, updates: TensorLike
) -> Any:
    """Keras's XLA op compiles anew for each shape, and takes a negative start for 0."""
    inputs, updates = _with_updates(inputs, updates)
    start, room = int32_vector(start_indices), tf.shape(inputs) - tf.shape(updates)
    start = tf.clip_by_value(_from_the_start(start, tf.shape(inputs)), 0, room)
    margins = tf.stack([start, room - start], axis=1)
    covered = tf.pad(tf.ones_like(updates, tf.bool), margins)
    padded = tf.pad(updates, margins, constant_values=tf.zeros((), inputs.dtype))
    return tf.ensure_shape(tf.where(covered, padded, inputs), inputs.shape)
