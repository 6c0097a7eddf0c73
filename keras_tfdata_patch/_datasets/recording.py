"""Notes the stage of each dataset while TensorFlow makes it."""

import functools
import inspect
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Nest, Tensor
from keras_tfdata_patch._compat.dataset_internals import STAGES, op_targets
from keras_tfdata_patch._datasets import (
    copies,
    iteration,
    nesting,
    races,
    rebuilding,
    stages,
    streams,
    user_calls,
)
from keras_tfdata_patch._datasets.stages import Stage
from keras_tfdata_patch._patching import Function, around, replacing
from keras_tfdata_patch._weights import captures


@replacing(**op_targets(*STAGES))
def record_stage(original: Function) -> Function:
    """An iterator can own its epoch only in a copy, so a dataset remembers its call."""
    signature = functools.cache(lambda: inspect.signature(original))

    @functools.wraps(original)
    def make(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(signature().bind(*args, **kwargs).arguments)
        if not tf.executing_eagerly():
            return _add_to_graph(original, arguments)
        stage = Stage(original, arguments)
        copies.note(stage)
        is_copied = any(x.varies or x.has_shuffles for x in stage.inputs)
        if is_copied or stage.stores_prefetch:
            _share_state(stage)
        if stage.name == "snapshot_dataset_v2" and (
            not stage.varies and _is_optimised(stage)
        ):
            arguments |= {"hash_valid": True, "hash": rebuilding.snapshot_hash(stage)}
        if stage.varies and "parallel" in stage.name:
            races.refuse(stage)
        if stage.name == "auto_shard_dataset" and stage.contents.streams:
            streams.require_sharding_by_file()
        return _made_by(stage)

    return make


def _is_optimised(stage: Stage) -> bool:
    traces = (trace for each in stage.upstream() for trace in each.traces)
    return any(trace.is_optimized for trace in traces)


def _made_by(stage: Stage) -> Any:
    variant = stage.op(**stage.arguments)
    if isinstance(variant, tf.Tensor):
        stage.device, stage.user_call = variant.device, user_calls.current()
        captures.set_origin(variant, stage)
    return variant


def _add_to_graph(op: Function, arguments: dict[str, Any]) -> Any:
    if trace := captures.current_trace():
        for each in trace.and_parents():
            each.shards |= stages.shard_of(op.__name__, arguments)
    variant = op(**iteration.current_at_each_call(arguments))
    if not tf.is_symbolic_tensor(variant):
        return variant
    return nesting.follow(op.__name__, arguments, variant)


def _share_state(stage: Stage) -> None:
    """Moves a stage's state out of the dataset, so that its instances share it."""
    given = stage.arguments
    if "seed_generator" in given and "input_dataset" in given:
        given["seed_generator"], _ = tf.raw_ops.AnonymousSeedGenerator(
            seed=given["seed"],
            seed2=given["seed2"],
            reshuffle=given.get("reshuffle_each_iteration", True),
        )
    elif "cache" in given:
        given["cache"], _ = tf.raw_ops.AnonymousMemoryCache()


def _stacked(*, shape: Nest, variants: list[Tensor]) -> Tensor:
    return tf.convert_to_tensor(tf.nest.pack_sequence_as(shape, variants))


@around("tensorflow.data:DatasetSpec", "_to_tensor_list")
def record_elements(original: Function, spec: Any, datasets: Nest, /) -> list[Tensor]:
    """Datasets that are elements of another must be copied with it."""
    if not (isinstance(datasets, list | tuple) and tf.executing_eagerly()):
        return original(spec, datasets)
    variants = [dataset._variant_tensor for dataset in tf.nest.flatten(datasets)]
    shape = tf.nest.map_structure(lambda _: 0, datasets)
    return [_made_by(Stage(_stacked, {"shape": shape, "variants": variants}))]
