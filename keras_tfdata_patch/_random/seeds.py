"""Turns seed generators into seeds that do not depend on thread timing.

A seed is the sum of two parts: a constant for the generator and the place in
the dataset, and a key for the epoch, the element and the loop iteration.
"""

import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Generator
from keras_tfdata_patch._compat import keras_internals, tf_internals
from keras_tfdata_patch._dispatch import context, hooks, ops, scopes, tensors
from keras_tfdata_patch._dispatch.context import NativeCall, Topic
from keras_tfdata_patch._dispatch.layers import UnexpectedDraw
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._random import draws, generators, keys

_owners: weakref.WeakKeyDictionary[Generator, draws.DrawOwner] = (
    weakref.WeakKeyDictionary()
)


def _is_keyed(generator: Generator) -> bool:
    """Whether a draw from `generator`, here and now, takes its seed from us."""
    if not context.in_non_native_graph():
        return False
    scope = keras_internals.get_stateless_scope()
    if scope is not None and scope.get_current_value(generator.state) is not None:
        return False  # The caller passes the state in and out.
    return context.in_pipeline() or not tf.executing_eagerly()


def _drawer() -> str:
    return keras_internals.current_path() or "`keras.random`"


def _note_draw(generator: Generator) -> None:
    topic, how = Topic.DRAWS, f"repeatably, from seed {generator._initial_seed}"
    if generator._initial_seed is None and tf_internals.global_seed() is not None:
        how = "repeatably, if made after `set_random_seed`"
    elif generator._initial_seed is None:
        topic = Topic.UNSEEDED
        how = (
            "another run gets other numbers. Give it a `seed`, or call "
            "`keras.utils.set_random_seed` first"
        )
    context.note(topic, f"{_drawer()}; {how}")


def _note_fixed_seed(seed: object) -> None:
    """Tells `explain` of an op whose seed is an integer, or another constant."""
    context.note(
        Topic.FROZEN,
        f"{_drawer()} has the fixed seed {seed}, so every element gets the same "
        "numbers. Pass a `SeedGenerator`, or no seed",
    )


@around(*hooks.ROUTE_OP)
def note_native_seed(
    original: Function, native_op: Function, op: Function, args: Any, kwargs: Any
) -> Any:
    """`explain` must know of a draw whose seed is a constant."""
    if ops.is_native_seed(kwargs.get("seed")):
        _note_fixed_seed(kwargs["seed"])
    return original(native_op, op, args, kwargs)


def _keyed_seed(generator: Generator) -> Any:
    owner = _owners.setdefault(generator, draws.DrawOwner(generator))
    draw = draws.take(owner, generators.base_seed(generator))
    _note_draw(generator)
    # As int32, because Keras would reduce each half of an int64 seed to 31 bits.
    return tf.bitcast(keys.execution_key() + draw, tf.int32)


@around("keras.random:SeedGenerator", "next", while_tracing=True)
def next_seed(
    original: Function, generator: Generator, *args: Any, **kwargs: Any
) -> Any:
    """A generator's one counter is frozen in a graph, or raced for by threads."""
    if context.current().native_call is NativeCall.RUN_ONCE:
        raise UnexpectedDraw
    if _is_keyed(generator):
        return tf.cast(_keyed_seed(generator), tf.int64)
    if context.routing() and tf.executing_eagerly() and native.is_foreign:
        with scopes.natively():
            seed = tensors.to_numpy(original(generator, *args, **kwargs))
        return tf.constant(seed.astype(np.int64))
    return original(generator, *args, **kwargs)


@around("keras.src.backend.tensorflow.random", "draw_seed", when=context.routing)
def draw_seed(original: Function, seed: Any) -> Any:
    """Keras refuses a tensor as the seed, and would narrow our keys."""
    if seed is None or isinstance(seed, keras.random.SeedGenerator):
        generator = keras_internals.global_seed_generator() if seed is None else seed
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
    if (constant := tf.get_static_value(seed)) is not None:
        _note_fixed_seed(constant)
    else:
        context.note(
            Topic.DRAWS, f"{_drawer()}; from a seed that the function computes"
        )
    # Every bit of an int64 counts, and small values mean the same in any dtype.
    wide = tf.cast(seed, tf.int64)
    low = tf.cast(wide, tf.int32)
    high = tf.cast(tf.bitwise.right_shift(wide - tf.cast(low, tf.int64), 32), tf.int32)
    return low + tf.reverse(high, [0]) * 0x2545F491
