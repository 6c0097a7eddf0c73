"""Gives `tf.random` the element's key, in pipeline functions that call Keras.

A seeded op of TensorFlow keeps a counter in its kernel. Each iterator has new
kernels, so every epoch would repeat the first, and parallel calls race for the
counter. Such an op is replaced by its stateless form. An op without any seed is
left alone, and so is a function that calls no Keras.
"""

import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Generator, Graph, Tensor
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._compat.keras_internals import global_seed_generator
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._dispatch.context import Trace
from keras_tfdata_patch._patching import Function, around, replacing
from keras_tfdata_patch._random import generators

_raw = tf.raw_ops


def _shuffle(value: Any, seed: Tensor) -> Tensor:
    return tf.random.experimental.stateless_shuffle(value, seed)


def _gamma(shape: Any, alpha: Any, seed: Tensor) -> Tensor:
    shape = tf.concat([tf.cast(shape, tf.int32), tf.shape(alpha)], 0)
    return _raw.StatelessRandomGammaV2(shape=shape, seed=seed, alpha=alpha)


def _poisson(shape: Any, rate: Any, seed: Tensor, dtype: Any = tf.int64) -> Tensor:
    shape = tf.concat([tf.cast(shape, tf.int32), tf.shape(rate)], 0)
    return _raw.StatelessRandomPoisson(shape=shape, seed=seed, lam=rate, dtype=dtype)


def _bounded_normal(stdevs: Any, **others: Any) -> Tensor:
    return _raw.StatelessParameterizedTruncatedNormal(stddevs=stdevs, **others)


#: The name of each op's Python function, and its stateless form.
_OPS: dict[str, Function] = {
    "random_uniform": _raw.StatelessRandomUniform,
    "random_uniform_int": _raw.StatelessRandomUniformInt,
    "random_standard_normal": _raw.StatelessRandomNormal,
    "truncated_normal": _raw.StatelessTruncatedNormal,
    "parameterized_truncated_normal": _bounded_normal,
    "multinomial": _raw.StatelessMultinomial,
    "random_shuffle": _shuffle,
    "random_gamma": _gamma,
    "random_poisson_v2": _poisson,
    "sample_distorted_bounding_box_v2": _raw.StatelessSampleDistortedBoundingBox,
}
_OP_TYPES = {name.title().replace("_", "") for name in _OPS}
*RANDOM_OPS, IMAGE_OP = _OPS

_shared_generators: weakref.WeakKeyDictionary[object, Generator]
_shared_generators = weakref.WeakKeyDictionary()


class _Counted(int):
    """An op's seed that TensorFlow has counted out, because none was given."""


def _is_keyed() -> bool:
    if not context.routing() or tf.executing_eagerly():
        return False
    trace = next((x for x in context.open_traces() if x.per_element), None)
    is_wanted = trace and (trace.calls_keras or _keys_every_draw())
    return bool(trace and is_wanted and trace.in_pipeline and trace.gets_keys)


def _keys_every_draw() -> bool:
    return any(trace.keys_every_draw for trace in context.open_traces())


@around("tensorflow.python.framework.random_seed", "get_seed", while_tracing=True)
def mark_counted_seed(original: Function, op_seed: Any) -> tuple[Any, Any]:
    """An op cannot tell a seed that was given from one that was counted out.

    TensorFlow counts from 0 in each `map` alike, so such a seed is marked.
    """
    seed, seed2 = original(op_seed)
    is_counted = op_seed is None and seed2 is not None and _is_keyed()
    return seed, _Counted(seed2) if is_counted else seed2


def _new_generator(*seeds: int) -> Generator:
    seed = generators.mix(*map(int, seeds)) % 2**31
    return keras.random.SeedGenerator(seed, name="tf.random")


def _generator_for(seed: int, seed2: int) -> Generator:
    """Ops with one `seed=` get equal generators, and ops without it share one."""
    if not isinstance(seed2, _Counted):
        return _new_generator(seed, seed2)
    if (seeding := tf_internals.last_seeding()) not in _shared_generators:
        _shared_generators[seeding] = _new_generator(seed)
    return _shared_generators[seeding]


@replacing(
    "tensorflow.python.ops.gen_random_ops",
    tuple(RANDOM_OPS),
    also=(("tensorflow.python.ops.gen_image_ops", IMAGE_OP),),
    while_tracing=True,
    by_name=True,
)
def take_key(original: Function, name: str) -> Function:
    """A seeded op of `tf.random` would repeat its numbers in every epoch."""

    def draw(*args: Any, **kwargs: Any) -> Any:
        if not _is_keyed():
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        seed, seed2 = given.pop("seed", None), given.pop("seed2", None)
        if not (seed or seed2):  # Some ops of `tf.image` ignore the global seed.
            seed, seed2 = tf_internals.global_seed(), _Counted()
        if _keys_every_draw():  # The global seed is another in a worker process.
            has_seed = not isinstance(seed2, _Counted)
            generator = _new_generator(seed2) if has_seed else global_seed_generator()
        elif seed is None:
            return original(*args, **kwargs)
        else:
            generator = _generator_for(seed, seed2)
        with tf.name_scope(given.pop("name", None) or name):
            return _OPS[name](**given, seed=generator.next())

    return draw


@around(
    "tensorflow.python.eager.polymorphic_function.function_context",
    "make_function_context",
    while_tracing=True,
)
def trace_apart(original: Function, *args: Any, **kwargs: Any) -> Any:
    """A `tf.function` would bring the stateful draws of an earlier trace."""
    found = original(*args, **kwargs)
    apart = found.context, __name__, _keys_every_draw()
    return type(found)(apart, *found[1:]) if _is_keyed() else found


def _seeded_ops(graph: Graph) -> Iterator[str]:
    """The types of the seeded ops in `graph`, and in all that it calls."""
    seeded = (op for op in graph.get_operations() if _has_state(op.type))
    nodes = [op.node_def for op in seeded]
    for callee in graph._functions.values():
        nodes += (x for x in callee.cached_definition.node_def if _has_state(x.op))
    all_are = tf_internals.global_seed() is not None
    return (x.op for x in nodes if all_are or x.attr["seed"].i or x.attr["seed2"].i)


def _has_state(op_type: str) -> bool:
    return op_type in _OP_TYPES or op_type.endswith("CandidateSampler")


@around(tf_internals.WRAPPER, "__init__")
def key_earlier_draws(
    original: Function, wrapper: Any, *args: Any, **kwargs: Any
) -> None:
    """Whether a function calls Keras is known only once it has been traced.

    So it is traced again if it drew before its first call of Keras.
    """
    new_trace, traces = context.current().new_trace, list[Trace]()

    def recorded() -> Trace:
        assert new_trace is not None
        traces.append(trace := new_trace())
        trace.calls_keras = traces[0].calls_keras
        return trace

    with context.changed(new_trace=recorded):
        original(wrapper, *args, **kwargs)
        if tf_internals.debug_mode.DEBUG_MODE:
            return
        first = traces[0]
        if not (first.in_pipeline and first.gets_keys and first.calls_keras):
            return
        op_types = set(_seeded_ops(wrapper.function.graph))
        for op_type in sorted(op_types - _OP_TYPES):
            raise ValueError(
                f"`{op_type}` would draw the same numbers in every epoch, because it "
                "is seeded and TensorFlow has no stateless form of it. Draw with "
                "`keras.random.categorical`, or call it in the model."
            )
        if op_types:
            original(wrapper, *args, **kwargs)
