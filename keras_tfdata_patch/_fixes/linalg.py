"""Faults in linear algebra."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.registry import fixes, patches
from keras_tfdata_patch._graph_helpers import (
    arguments_of,
    as_tensor,
    is_static,
    shape_of,
)
from keras_tfdata_patch._operators.dtypes import promoted
from keras_tfdata_patch._patching import Function

_NO_HALVES = ("cholesky_inverse", "det", "solve_triangular")


@patches(
    "keras.src.ops.linalg",
    ("_assert_square", "_assert_a_b_compat"),
    when=context.routing,
)
def _allow_unknown_sizes(original: Function, *matrices: Any) -> None:
    """Keras's shape checks take an unknown size for a wrong one."""
    # TensorFlow's kernels make the same checks when the graph runs.
    if not any(None in tuple(x.shape) for x in matrices):
        original(*matrices)


def _as_floats(*matrices: TensorLike) -> list[Any]:
    """TensorFlow decomposes floats only."""
    tensors = list(map(as_tensor, matrices))
    has_integers = any(x.dtype.is_integer for x in tensors)
    return promoted(*tensors, 1.0)[:-1] if has_integers else tensors


@fixes("linalg", "lstsq")
def _lstsq(original: Function, a: TensorLike, b: TensorLike, rcond: Any) -> Any:
    """Keras takes the default `rcond` from the static shape."""
    a, b = _as_floats(a, b)
    if (is_static(a) and a.shape[0] == b.shape[0]) or a.shape.rank != 2:
        return original(a, b, rcond)
    s, u, v = tf.linalg.svd(a)
    epsilon = np.finfo(s.dtype.as_numpy_dtype).eps
    if rcond is None:
        rcond = epsilon * tf.cast(tf.reduce_max(tf.shape(a)), s.dtype)
    rcond = tf.cast(rcond, s.dtype)
    cutoff = tf.where(rcond < 0, epsilon, rcond) * s[0]
    inverse = tf.where(s >= cutoff, tf.math.reciprocal_no_nan(s), tf.zeros_like(s))
    pseudo_inverse = tf.matmul(v * tf.cast(inverse, a.dtype), u, adjoint_b=True)
    return tf.tensordot(pseudo_inverse, b, axes=1)


@fixes("linalg", "lu_factor")
def _lu_factor(_: Function, a: TensorLike) -> Any:
    """Keras returns a permutation, where it promises LAPACK's row swaps."""
    lu, wanted = tf.linalg.lu(*_as_floats(a))
    if not context.in_non_native_graph():  # The model must agree with its eager calls.
        return lu, wanted
    size = shape_of(wanted)[-1]
    places = tf.range(size)

    def swap(step: Any, rows: Any, pivots: Any) -> Any:
        row = tf.gather(wanted, [step], axis=-1)
        pivot = tf.argmax(rows == row, axis=-1, output_type=tf.int32)[..., None]
        rows = tf.where(places == pivot, tf.gather(rows, [step], axis=-1), rows)
        rows = tf.where(places == step, row, rows)
        pivots = tf.where(places == step, pivot, pivots)
        return step + 1, *(tf.ensure_shape(x, wanted.shape) for x in (rows, pivots))

    start = tf.ensure_shape(tf.zeros_like(wanted) + places, wanted.shape)
    return lu, tf.while_loop(lambda step, *_: step < size, swap, (0, start, start))[2]


@fixes("math", "logdet")
@fixes("linalg", "cholesky", "eig", "eigh", "inv", "matrix_rank", "pinv", "qr", "svd")
@fixes("linalg", "solve", *_NO_HALVES)
@fixes("numpy", "slogdet")
def _decompose(original: Function, *args: Any) -> Any:
    """TensorFlow has no kernels for integers, and some of these none for halves."""
    given = arguments_of(original, *args)
    names = sorted(given.keys() & set("abx"))
    given |= zip(names, _as_floats(*map(given.get, names)), strict=True)
    dtype, *others = {given[name].dtype for name in names}
    if others or dtype.size != 2 or original.__name__ not in _NO_HALVES:
        return original(**given)
    given |= {name: tf.cast(given[name], tf.float32) for name in names}
    return tf.cast(original(**given), dtype)
