"""Notes the stage of each dataset while TensorFlow makes it."""

import functools
import inspect
import re
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._core import captures
from keras_tfdata_patch._core.aliases import Dataset, Nest, Tensor
from keras_tfdata_patch._core.context import Trace
from keras_tfdata_patch._datasets import (
    copies,
    instances,
    iteration,
    nesting,
    stages,
    streams,
    user_calls,
)
from keras_tfdata_patch._datasets.stages import Stage
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._random import keys

# Stages that open their inputs once, as soon as they are opened themselves.
_PROMPT = re.compile(
    r"(Parallel|Padded)?(Map|MapAndBatch|Batch|Unbatch|Rebatch|Filter|Zip|Take|Skip"
    r"|Shard|Prefetch|Options|AssertCardinality)Dataset(V\d)?|Identity",
    re.IGNORECASE,
)


def record_stage(original: Function) -> Function:
    """The Python function of an op that makes a dataset."""
    signature = functools.cache(lambda: inspect.signature(original))

    @functools.wraps(original)
    def make(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(signature().bind(*args, **kwargs).arguments)
        if not tf.executing_eagerly():
            return _add_to_graph(original, arguments)
        stage = Stage(original, arguments)
        copies.note(stage)
        if any(x.varies or x.has_shuffles for x in stage.inputs):
            _share_state(stage)
        if stage.name == "snapshot_dataset_v2" and (
            not stage.varies and _is_optimised(stage)
        ):
            arguments |= {"hash_valid": True, "hash": instances.snapshot_hash(stage)}
        if stage.varies and "parallel" in stage.name:
            _refuse_race(stage)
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
        captures.set_source(variant, stage)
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


def _is_prompt(op_name: str) -> bool:
    return bool(_PROMPT.fullmatch(op_name.replace("_", "")))


def _opens_late(captured: Stage, argument: Tensor) -> bool:
    """Whether a stream in a captured dataset can begin a pass while it is read."""
    drawing = (x for x in captured.upstream() if x.varies and x.contents.streams)
    pending, ops = [argument], set[Any]()
    while pending:
        new = set(pending.pop().consumers()) - ops
        ops |= new
        pending += [output for op in new for output in op.outputs]
    return not all(map(_is_prompt, [x.name for x in drawing] + [x.type for x in ops]))


def _refuse_race(stage: Stage) -> None:
    """All passes over a captured dataset take their keys from one source, in turn.

    Only a parallel `interleave` opens them in the order of its elements.
    """
    if str(stage.arguments.get("deterministic")) == "false":
        return
    values = list(stage.arguments.get("other_arguments", ()))
    for place, captured in enumerate(map(stages.stage_of, values), -len(values)):
        if not (captured and captured.contents.streams):
            continue
        argument = stage.functions[0].graph.inputs[place]
        is_in_order = stage.name.startswith("parallel_interleave_dataset_v")
        if not is_in_order or _opens_late(captured, argument):
            raise ValueError(
                "This function runs in parallel, and reads a dataset that was made "
                "outside it and draws random numbers. Thread timing would decide "
                "which element gets which draw. Call the `map` that draws inside "
                "the function or after this stage, or leave out `num_parallel_calls`. "
                "If any order will do, pass `deterministic=False`."
            )


def _stacked(*, shape: Nest, variants: list[Tensor]) -> Tensor:
    return tf.convert_to_tensor(tf.nest.pack_sequence_as(shape, variants))


@around
def record_elements(original: Function, spec: Any, datasets: Nest, /) -> list[Tensor]:
    """`DatasetSpec._to_tensor_list`, which stacks the datasets of a list."""
    if not (isinstance(datasets, list | tuple) and tf.executing_eagerly()):
        return original(spec, datasets)
    variants = [dataset._variant_tensor for dataset in tf.nest.flatten(datasets)]
    shape = tf.nest.map_structure(lambda _: 0, datasets)
    return [_made_by(Stage(_stacked, {"shape": shape, "variants": variants}))]


def keys_for(dataset: Dataset, trace: Trace, captured: list[Tensor]) -> Dataset:
    """A key for each element of `dataset`, for the function that `trace` records."""
    if not tf.executing_eagerly():
        return tf_internals.VariantDataset(nesting.new_keys(dataset), keys.KEY_SPEC)
    inputs = filter(None, map(stages.stage_of, [dataset._variant_tensor, *captured]))
    shards = trace.shards.union(*(stage.shards for stage in inputs))
    # Readers get instances. This one is for what does not read, such as a SavedModel.
    variant = streams.keys_from(streams.random_source(keys.execution_key()))
    captures.set_source(variant, streams.KeyStream(trace, shards))
    return tf_internals.VariantDataset(variant, keys.KEY_SPEC)
