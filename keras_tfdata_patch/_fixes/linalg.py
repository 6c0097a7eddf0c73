"""Faults in linear algebra."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core import context
from keras_tfdata_patch._core.aliases import TensorLike
from keras_tfdata_patch._fixes.common import (
    arguments_of,
    as_tensor,
    is_static,
    promoted,
    shape_of,
)
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._patching import Function, Patch, around


@around
def allow_unknown_sizes(original: Function, *matrices: Any) -> None:
    """Keras's shape checks take an unknown size for a wrong one."""
    # TensorFlow's kernels make the same checks when the graph runs.
    if not (context.routing() and any(None in tuple(x.shape) for x in matrices)):
        original(*matrices)


@fixes("linalg", "lstsq")
def _lstsq(original: Function, a: TensorLike, b: TensorLike, rcond: Any = None) -> Any:
    """Keras takes the default `rcond` from the static shape."""
    a, b = as_tensor(a), as_tensor(b)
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


@fixes("linalg", "lu_factor", wrong_by_numpy=True)
def _lu_factor(_: Function, a: TensorLike) -> Any:
    """Keras returns a permutation, where it promises LAPACK's row swaps."""
    lu, wanted = tf.linalg.lu(a)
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


def _matrices(function: Function, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """The arguments of a call, and those that are matrices as tensors."""
    given = arguments_of(function, *args, **kwargs)
    return given, {name: as_tensor(given[name]) for name in given.keys() & set("abx")}


@fixes("math", "logdet")
@fixes("linalg", "cholesky", "cholesky_inverse", "det", "eig", "eigh", "inv", "lstsq")
@fixes("linalg", "lu_factor", "matrix_rank", "pinv", "qr", "solve", "svd")
@fixes("linalg", "solve_triangular")
@fixes("numpy", "slogdet")
def _of_integers(original: Function, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow decomposes floats only."""
    given, matrices = _matrices(original, *args, **kwargs)
    if any(x.dtype.is_integer for x in matrices.values()):
        given |= zip(matrices, promoted(*matrices.values(), 1.0), strict=False)
    return original(**given)


@fixes("linalg", "cholesky_inverse", "det", "solve_triangular")
def _of_halves(original: Function, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow has no kernel for half precision."""
    given, matrices = _matrices(original, *args, **kwargs)
    dtype, *others = {x.dtype for x in matrices.values()}
    if others or dtype not in (tf.float16, tf.bfloat16):
        return original(**given)
    given |= {name: tf.cast(x, tf.float32) for name, x in matrices.items()}
    return tf.cast(original(**given), dtype)


PATCHES = (
    Patch(
        "keras.src.ops.linalg",
        ("_assert_square", "_assert_a_b_compat"),
        allow_unknown_sizes,
        reason="It takes an unknown size for a wrong one.",
        while_tracing=True,
    ),
)
