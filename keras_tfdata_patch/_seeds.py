"""Turns seed generators into seeds that do not depend on thread timing.

A seed is the sum of two parts: a constant for the generator and the place in
the code, and a key for the epoch, the element and the loop iteration.
"""

import hashlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch import _compat, _graphs, _mirrors, _scope, _tensors
from keras_tfdata_patch._patching import Function, around

# Counted per generator: equal generators then draw alike, and one generator
# that is used twice does not.
_draw_sites: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


class UnexpectedDraw(BaseException):
    """Stops a native call that draws. Keras would rewrite an `Exception`."""


def mix(*values: int | None) -> int:
    """A signed 64-bit hash that is the same in every process."""
    digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _is_keyed(generator: Any) -> bool:
    """Whether a draw from `generator`, here and now, takes its seed from us."""
    if not _scope.routing():
        return False
    scope = _compat.get_stateless_scope()
    if scope is not None and scope.get_current_value(generator.state) is not None:
        return False  # The caller passes the state in and out.
    if _compat.ON_TENSORFLOW or tf.executing_eagerly():
        return _scope.in_pipeline()
    return True


def base_seed(generator: Any) -> int:
    with _scope.outside_graph():
        return int(_tensors.to_numpy(_mirrors.native_value(generator.state))[0])


def _keyed_seed(generator: Any) -> Any:
    seed = base_seed(generator)
    site = next(_draw_sites.setdefault(generator, itertools.count()))
    # As int32, because Keras would reduce each half of an int64 seed to 31 bits.
    return tf.bitcast(_graphs.execution_key() + mix(seed, site), tf.int32)


@around
def next_seed(original: Function, generator: Any, *args: Any, **kwargs: Any) -> Any:
    if _scope.state.expects_no_draw:
        raise UnexpectedDraw
    if _is_keyed(generator):
        return tf.cast(_keyed_seed(generator), tf.int64)
    if _scope.routing() and tf.executing_eagerly() and not _compat.ON_TENSORFLOW:
        with _scope.changed(mode=_scope.Mode.NATIVE):
            seed = _tensors.to_numpy(original(generator, *args, **kwargs))
        return tf.constant(seed.astype(np.int64))
    return original(generator, *args, **kwargs)


@around
def draw_seed(original: Function, seed: Any) -> Any:
    if not _scope.routing():
        return original(seed)
    if seed is None or isinstance(seed, keras.random.SeedGenerator):
        generator = _compat.global_seed_generator() if seed is None else seed
        return _keyed_seed(generator) if _is_keyed(generator) else original(seed)
    if not (tf.is_tensor(seed) or isinstance(seed, np.ndarray | list | tuple)):
        return original(seed)
    seed = tf.convert_to_tensor(seed)
    if not (seed.dtype.is_integer and seed.shape.is_compatible_with([2])):
        raise ValueError(
            "A tensor given as `seed` must hold two integers, such as "
            "`keras.ops.stack([element_id, epoch])`. Received a tensor of shape "
            f"{seed.shape} and dtype {seed.dtype.name}."
        )
    # Every bit of an int64 counts, and small values mean the same in any dtype.
    wide = tf.cast(seed, tf.int64)
    low = tf.cast(wide, tf.int32)
    high = tf.cast(tf.bitwise.right_shift(wide - tf.cast(low, tf.int64), 32), tf.int32)
    return low + tf.reverse(high, [0]) * 0x2545F491
