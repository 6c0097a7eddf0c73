"""The streams of keys that give each element of a dataset its own draws.

A stream counts upward from a 64-bit start, which it takes from random sources.
Each pass over the stream, as under `repeat()`, takes their next numbers. So a
stream is wholly described by the seeds and the positions of its sources.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset, Tensor, TensorLike
from keras_tfdata_patch._compat import dataset_internals, tf_internals
from keras_tfdata_patch._compat.dataset_internals import INT64_SCALARS
from keras_tfdata_patch._dispatch import scopes
from keras_tfdata_patch._dispatch.context import Trace
from keras_tfdata_patch._random import keys
from keras_tfdata_patch._weights import captures

_NAME = "keras_keys"
_METADATA = tf_internals.Metadata(name=_NAME.encode()).SerializeToString()
_INT64_PAIRS = {"output_types": [tf.int64], "output_shapes": [[2]]}


class EpochCount:
    """Counts the epochs that a stage which draws or shuffles has been read in."""

    def __init__(self) -> None:
        self.draws: list[Any] = []
        #: The epoch of the next iterator that is not given one.
        self.next_epoch = 0
        #: `set_epoch` or `fit` has chosen that epoch, or one before it.
        self.is_chosen = False
        #: What the last `fit` added to its own numbers, to get epochs.
        self.fit_offset = 0
        #: The epoch after the last that a `fit` has begun, and whether that `fit`
        #: came to its end.
        self.fitted, self.fit_ended = 0, False
        #: `set_epoch` has put `fitted` where the next `fit` must start.
        self.starts_fit = False
        #: The last restored state of a generator that it has taken its epoch from.
        self.restored: object = None


class KeyStream(EpochCount):
    """The keys of one stage that draws. All iterators of its dataset share this."""

    def __init__(self, trace: Trace, shards: frozenset[tuple[int, int]]) -> None:
        super().__init__()
        self.draws, self.shards = trace.draws, shards


def random_source(seed: TensorLike, seed2: int = 1) -> Tensor:
    """A dataset of 32-bit numbers that differ at each pass. It owns its state."""
    return tf.raw_ops.RandomDatasetV2(
        seed=seed,
        seed2=seed2,  # `Dataset.random` would mix in `tf.random.set_seed`.
        seed_generator=tf.raw_ops.DummySeedGenerator(name=captures.OUR_OPS),
        rerandomize_each_iteration=True,
        **INT64_SCALARS,
    )


def with_options(variant: Tensor, **options: Any) -> Tensor:
    serialized = dataset_internals.OptionsProto(**options).SerializeToString()
    return tf.raw_ops.OptionsDataset(
        input_dataset=variant, serialized_options=serialized, **INT64_SCALARS
    )


def _pairs(*sources: Tensor) -> Tensor:
    """Two numbers at a time from each source."""
    source, types = sources[0], [tf.int64] * len(sources)
    if len(sources) > 1:
        source = tf.raw_ops.ZipDataset(
            input_datasets=sources, output_types=types, output_shapes=[[]] * len(types)
        )
    return tf.raw_ops.BatchDatasetV2(
        input_dataset=source,
        batch_size=2,
        drop_remainder=True,
        output_types=types,
        output_shapes=[[2]] * len(types),
    )


def _as_int64(pair: Tensor) -> Tensor:
    return tf.bitcast(tf.cast(pair, tf.int32), tf.int64)


def counting_from(start: TensorLike) -> Tensor:
    """Keys that can be read in any order. Unlike random ones, they cannot collide."""
    start = tf.bitwise.bitwise_and(tf.cast(start, tf.int64), np.int64(2**62 - 1))
    return tf.raw_ops.RangeDataset(
        start=start, stop=start + np.int64(2**61), step=1, **INT64_SCALARS
    )


def _worker_entropy() -> Tensor:
    """A random number that all streams in one task of a service worker share."""
    entropy = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=_NAME)
    lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=f"{_NAME}_lock"))

    def read() -> Tensor:
        return tf.raw_ops.ReadVariableOp(resource=entropy, dtype=tf.int64)

    def create() -> Tensor:
        # With two zeros it seeds itself, and it may do so under op determinism.
        first = tf.raw_ops.TakeDataset(
            input_dataset=_pairs(random_source(0, 0)), count=1, **_INT64_PAIRS
        )
        (pair,) = tf.raw_ops.DatasetToSingleElement(dataset=first, **_INT64_PAIRS)
        tf.raw_ops.AssignVariableOp(resource=entropy, value=_as_int64(pair))
        return read()

    with tf.control_dependencies([lock]):
        value = tf.cond(tf.raw_ops.VarIsInitializedOp(resource=entropy), read, create)
    with tf.control_dependencies([value]):
        tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
    return tf.reshape(value, ())


@functools.cache
def counter(sources: int, is_nested: bool, on_worker: bool) -> Any:
    """Returns a traced function that turns random numbers into one pass's keys."""

    def count(*pairs: Tensor) -> Dataset:
        if not is_nested:  # There it would make the user's stage pass for a reader.
            dataset_internals.pose_as_file_reader()  # Each shard gets other starts.
        start = sum(map(_as_int64, pairs), _worker_entropy() if on_worker else 0)
        return tf_internals.VariantDataset(counting_from(start), keys.KEY_SPEC)

    with scopes.outside_graph():
        return tf_internals.Wrapper(
            tf.autograph.experimental.do_not_convert(count),
            "Dataset.flat_map()",
            input_structure=(tf.TensorSpec([2], tf.int64),) * sources,
            # Runs it as it is. Placing and optimising it would cost each new
            # iterator as much as all else that it does.
            defun_kwargs={} if on_worker else {"experimental_ints_on_device": True},
        ).function


def keys_from(
    *sources: Tensor, is_nested: bool = False, on_worker: bool = False
) -> Tensor:
    """Endless int64 keys. Iterator checkpoints name these stages, in this order."""
    function = counter(len(sources), is_nested, on_worker)
    if not tf.executing_eagerly():
        function.add_to_graph()
    counted = tf.raw_ops.FlatMapDataset(
        input_dataset=_pairs(*sources),
        other_arguments=[],
        f=function,
        metadata=_METADATA,
        **INT64_SCALARS,
    )
    return tf.raw_ops.AssertCardinalityDataset(
        input_dataset=counted, cardinality=tf.data.INFINITE_CARDINALITY, **INT64_SCALARS
    )


def is_stream(node: Any) -> bool:
    """Whether this node of a dataset's graph is the stage that calls `counter`."""
    return node.op == "FlatMapDataset" and node.attr["metadata"].s == _METADATA


@functools.cache
def require_sharding_by_file() -> None:
    """Raises if TensorFlow could not shard by file beside a key stream."""
    dataset_internals.require_sharding_by_file(keys_from(random_source(0)))


def take_key_as_argument(function: Any, key: Tensor) -> Any:
    """A copy of a traced function that takes `key` after its other arguments."""
    graph = function.graph
    position = len(tf.nest.flatten(graph.structured_input_signature))
    graph.inputs.insert(position, key)
    arguments, _ = graph.structured_input_signature
    graph.structured_input_signature = ((*arguments, keys.KEY_SPEC), {})
    keyed = tf_internals.ConcreteFunction.from_func_graph(graph, None, function._attrs)
    keyed._tfdata_unkeyed = function  # It dismantles the shared graph when it is freed.
    if not tf.executing_eagerly():
        keyed.add_to_graph()
    return keyed
