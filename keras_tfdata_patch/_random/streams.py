"""The streams of keys that give each element of a dataset its own draws."""

import functools
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._core import captures, scopes
from keras_tfdata_patch._core.types import Dataset
from keras_tfdata_patch._random import keys

_NAME = "keras_keys"
# Each new iterator starts at a multiple of this many epochs.
_EPOCHS_PER_ITERATOR = 256


def _epochs(seed: Any) -> Any:
    """A dataset whose first element is two numbers that change per iteration."""
    numbers = tf.raw_ops.RandomDatasetV2(
        seed=seed,
        seed2=1,  # `Dataset.random` would mix in `tf.random.set_seed`.
        seed_generator=tf.raw_ops.DummySeedGenerator(name=captures.OUR_OPS),
        rerandomize_each_iteration=True,
        output_types=[tf.int64],
        output_shapes=[[]],
    )
    spec = tf.TensorSpec((), tf.int64)
    return tf_internals.VariantDataset(numbers, spec).batch(2, drop_remainder=True)


def _count_from(epoch: Any, offset: Any) -> Any:
    # Sharding by file gives up on a branch of a `zip` that reads no file. It
    # looks for a reader whose input is named like the function's argument.
    no_files = tf.constant([], tf.string, name="args_0_no_files")
    tf.raw_ops.TFRecordDataset(filenames=no_files, compression_type="", buffer_size=0)
    # Consecutive keys cannot collide, as random ones would.
    bits = tf.bitcast(tf.cast(epoch, tf.int32), tf.int64)
    start = tf.bitwise.bitwise_and(bits + offset, 2**62 - 1)
    return tf.data.Dataset.range(start, start + 2**61)


def _worker_entropy() -> Any:
    """A random number that all streams in one task of a service worker share."""
    entropy = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=_NAME)
    lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=f"{_NAME}_lock"))

    def read() -> Any:
        return tf.raw_ops.ReadVariableOp(resource=entropy, dtype=tf.int64)

    def create() -> Any:
        tf.raw_ops.AssignVariableOp(resource=entropy, value=keys.fresh_entropy())
        return read()

    with tf.control_dependencies([lock]):
        value = tf.cond(tf.raw_ops.VarIsInitializedOp(resource=entropy), read, create)
    with tf.control_dependencies([value]):
        tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
    return tf.reshape(value, ())


@functools.cache
def _counter(on_worker: bool) -> Any:
    """The traced function that turns an epoch's two numbers into its keys."""

    def count(epoch: Any) -> Any:
        return _count_from(epoch, _worker_entropy() if on_worker else 0)

    with scopes.outside_graph():
        return tf_internals.Wrapper(
            tf.autograph.experimental.do_not_convert(count),
            "Dataset.flat_map()",
            input_structure=tf.TensorSpec([2], tf.int64),
        ).function


class KeyStream(tf_internals.VariantDataset):
    """Endless int64 keys: distinct per element, fresh per epoch, repeatable.

    All streams give the same keys, so that layers with the same seed draw
    alike in different maps. A stream made inside a function is derived from
    that function's key, or it would start over for each outer element.
    """

    def __init__(self) -> None:
        self.is_nested = not tf.executing_eagerly()
        self.was_iterated = False
        self.epochs = _epochs(keys.execution_key())
        spec = keys.KEY_SPEC
        counter = _counter(on_worker=False)
        if self.is_nested:
            counter.add_to_graph()
        counted = tf.raw_ops.FlatMapDataset(
            input_dataset=self.epochs._variant_tensor,
            other_arguments=[],
            f=counter,
            output_types=[spec.dtype],
            output_shapes=[spec.shape],
            metadata=tf_internals.Metadata(name=_NAME.encode()).SerializeToString(),
        )
        endless = tf_internals.VariantDataset(counted, spec).apply(
            tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
        )
        super().__init__(endless._variant_tensor, spec)


def take_key_as_argument(function: Any, key: Any) -> Any:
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


def _advance(epochs: Any, count: int) -> Any:
    """Uses up `count` epochs, and returns a number that identifies each."""
    pairs = epochs.take(1).repeat().batch(count).take(1)
    variant = tf.raw_ops.DatasetToSingleElement(
        dataset=pairs._variant_tensor, **pairs._flat_structure
    )
    return variant[0].numpy().astype(np.int32).view(np.int64)[:, 0]


class _EpochIndex:
    """Finds which epoch a stream has reached, which TensorFlow does not tell."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference: Any = None
        self._known = np.empty(0, np.int64)

    def use_one(self, epochs: Any) -> int:
        (wanted,) = _advance(epochs, 1)
        with self._lock:
            if self._reference is None:
                self._reference = _epochs(0)
            while not (found := np.flatnonzero(self._known == wanted)).size:
                more = max(_EPOCHS_PER_ITERATOR, len(self._known) // 8)
                self._known = np.append(self._known, _advance(self._reference, more))
        return int(found[0])


_epoch_index = _EpochIndex()


def start_iteration(streams: Iterable[KeyStream]) -> None:
    """Moves the streams of one pipeline to the same, predictable, epoch.

    An earlier iterator may have covered only some of them, or prefetched its
    way through a `repeat()` for as long as thread timing allowed.
    """
    streams = [stream for stream in streams if not stream.is_nested]
    if any(stream.was_iterated for stream in streams):
        used = [_epoch_index.use_one(stream.epochs) + 1 for stream in streams]
        target = (max(used) // _EPOCHS_PER_ITERATOR + 1) * _EPOCHS_PER_ITERATOR
        for stream, count in zip(streams, used, strict=True):
            _advance(stream.epochs, target - count)
    for stream in streams:
        stream.was_iterated = True


def for_workers(dataset: Dataset) -> Any:
    """A copy of `dataset` whose keys differ for each worker and each job."""
    serialized = dataset._as_serialized_graph(
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE
    )
    graph = tf_internals.GraphDef.FromString(serialized.numpy())
    counter = _counter(on_worker=True)
    for node in graph.node:
        if node.op == "FlatMapDataset" and _NAME.encode() in node.attr["metadata"].s:
            node.attr["f"].func.name = counter.name
    graph.library.function.append(counter.function_def)
    graph.library.function.extend(counter.graph.as_graph_def().library.function)
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf_internals.VariantDataset(variant, dataset.element_spec)
