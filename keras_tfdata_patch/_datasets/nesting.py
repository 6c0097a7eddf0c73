"""Keeps the position of a key stream that is made inside a function.

Such a stream is seeded by its function's key, and needs no instance. But a `zip`
forgets its inputs once they end, while later buffers still drain. A checkpoint
from that moment would not say how many passes the stream has made. So a stage
that reads a stream more than once is zipped with the stream's source, whose
state is saved for as long as the stage lasts.
"""

import functools
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset, Tensor
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._datasets import streams
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._random import keys
from keras_tfdata_patch._weights import captures

#: The source of `format_flag`.
FORMAT = object()


@functools.cache
def format_flag(is_0_1: bool) -> Tensor:
    """Whether to leave out the `zip`, which checkpoints of release 0.1 lack."""
    with tf.init_scope(), tf.device("CPU:0"):
        return captures.as_input(tf.constant(int(is_0_1)), FORMAT)


def new_keys(dataset: Dataset) -> Tensor:
    """Returns a key stream for `dataset`, in the graph that is being traced."""
    seed = keys.execution_key()
    trace = captures.current_trace()
    is_nested = trace is not None and any(t.per_element for t in trace.and_parents())
    if not is_nested:  # Otherwise the outer stream has the shards.
        for index in getattr(dataset._variant_tensor, "_tfdata_shard_indices", ()):
            seed = keys.fold(seed + 1, index)
    source = streams.random_source(seed)
    variant = streams.keys_from(source, is_nested=is_nested)
    variant._tfdata_random_sources = [source] if is_nested else []
    return variant


def _inherited(name: str, tensors: Any) -> list[Tensor]:
    return [x for tensor in tensors for x in getattr(tensor, name, ())]


def follow(op_name: str, arguments: dict[str, Any], variant: Tensor) -> Tensor:
    """Returns a new stage in a graph, zipped with the sources that it rereads."""
    inputs = [x for x in tf.nest.flatten(arguments) if tf.is_symbolic_tensor(x)]
    found = _inherited("_tfdata_random_sources", inputs)
    sources = list({id(source): source for source in found}.values())
    captured = _inherited(
        "_tfdata_random_sources", arguments.get("other_arguments", ())
    )
    is_reread = "repeat" in op_name or captured or len(found) > len(sources)
    if sources and is_reread and "output_types" in arguments:
        variant = _with_sources(variant, sources, arguments)
    variant._tfdata_random_sources = sources
    variant._tfdata_shard_indices = _inherited("_tfdata_shard_indices", inputs)
    if op_name == "shard_dataset":
        variant._tfdata_shard_indices.append(arguments["index"])
    return variant


def _with_sources(
    variant: Tensor, sources: list[Tensor], stage: dict[str, Any]
) -> Tensor:
    types, shapes = list(stage["output_types"]), list(stage["output_shapes"])
    specs = [*map(tf.TensorSpec, shapes, types), *[keys.KEY_SPEC] * len(sources)]
    zipped = tf.raw_ops.ZipDataset(
        input_datasets=[variant, *sources],  # Restored in this order.
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    with context.changed(transformation=context.Transformation()):
        drop_sources = tf_internals.Wrapper(
            tf.autograph.experimental.do_not_convert(lambda *x: x[: len(types)]),
            "Dataset.map()",
            input_structure=tuple(specs),
        )
    kept = tf.raw_ops.MapDataset(
        input_dataset=zipped,
        other_arguments=[],
        f=drop_sources.function,
        output_types=types,
        output_shapes=shapes,
        preserve_cardinality=True,
    )
    is_0_1 = captures.read_input(format_flag(False), tf.TensorSpec((), tf.int32))
    return tf.gather(tf.stack([kept, variant]), is_0_1)
