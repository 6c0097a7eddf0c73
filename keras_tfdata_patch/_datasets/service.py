"""Prepares a dataset for the workers of the `tf.data` service."""

import warnings
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._compat.dataset_internals import SENDERS, op_targets
from keras_tfdata_patch._datasets import copies, epochs, streams
from keras_tfdata_patch._datasets.rebuilding import Purpose, Rebuilt
from keras_tfdata_patch._datasets.stages import Stage, stage_of
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._weights import captures
from keras_tfdata_patch._weights.mirrors import Mirror

#: The limit of a protocol buffer, in which the dataset travels with its data.
_MOST_BYTES = 2**31 - 1
_NOT_REPEATABLE = (
    "The workers of the `tf.data` service draw distinct numbers, but no seed can "
    "repeat them. For a repeatable run, draw in a `map` after `distribute`."
)


def _bytes_of(tensor: Tensor) -> int:
    if isinstance(origin := captures.origin_of(tensor), Mirror):
        tensor = origin.value
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64)))
    is_handle = tensor.dtype in (tf.variant, tf.resource)
    return 0 if is_handle else int(tensor.shape.num_elements() * tensor.dtype.size)


def _refuse_if_too_large(stage: Stage) -> None:
    size = sum(_bytes_of(x) for each in stage.upstream() for x in each.tensors)
    if size > _MOST_BYTES:
        raise ValueError(
            "This dataset is too large to send to the `tf.data` service: its arrays, "
            f"constants and weights take {size / 2**30:.1f} GB, and the limit is 2 GB. "
            "Have the workers read the data from files, or apply the large layers in "
            "a `map` after `distribute`."
        )


def _with_worker_entropy(serialized: Tensor) -> bytes:
    """Returns a dataset's graph with draws that differ by worker, or else `b""`."""
    graph = tf_internals.GraphDef.FromString(serialized.numpy())
    library = {function.signature.name: function for function in graph.library.function}
    counters = [node.attr["f"].func for node in graph.node if streams.is_stream(node)]
    if not counters:
        return b""
    warnings.warn(_NOT_REPEATABLE, stacklevel=4)
    for counter in counters:
        sources = len(library[counter.name].signature.input_arg)
        new = streams.counter(sources, False, True)
        counter.Clear()
        counter.name = new.function_def.signature.name
        for function in (new.function_def, *new.graph.as_graph_def().library.function):
            if library.setdefault(function.signature.name, function) is function:
                graph.library.function.append(function)
    return bytes(graph.SerializeToString())


def _apart_when_run(dataset: Tensor) -> Tensor:
    """Makes workers draw apart, for a dataset that only a run of the graph shows."""
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=dataset,
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
    )
    changed = tf.reshape(
        tf.py_function(_with_worker_entropy, [serialized], tf.string), ()
    )
    return tf.cond(
        tf.strings.length(changed) > 0,
        lambda: tf.raw_ops.DatasetFromGraph(graph_def=changed),
        lambda: dataset,
    )


@around(**op_targets(*SENDERS))
def send_to_workers(original: Function, dataset: Tensor, *args: Any, **kw: Any) -> Any:
    """Workers would repeat each other's draws, and keep old weights."""
    stage = stage_of(dataset)
    if stage is None:
        if captures.current_trace() and not tf_internals.in_save_context():
            dataset = _apart_when_run(dataset)
        return original(dataset, *args, **kw)
    _refuse_if_too_large(stage)
    if stage.contents.streams:
        warnings.warn(_NOT_REPEATABLE, stacklevel=4)

    def register() -> Any:
        variant = dataset
        with tf.init_scope():
            stage.contents.catch_up()
            if stage.varies:
                variant = Rebuilt(stage, epochs.claim(stage), Purpose.SERVICE).variant
        return original(variant, *args, **kw)

    return copies.send(stage, register, is_named=bool(kw.get("requested_dataset_id")))
