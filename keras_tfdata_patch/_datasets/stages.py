"""Looks into the stages of a dataset, and into their functions."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._core import captures
from keras_tfdata_patch._core.types import Dataset
from keras_tfdata_patch._random import streams

_VARIABLE_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd")


def of(dataset: Dataset) -> list[Any]:
    stages, queue = {}, [dataset]
    while queue:
        stage = queue.pop()
        if isinstance(stage, tf.data.Dataset) and id(stage) not in stages:
            stages[id(stage)] = stage
            queue += stage._inputs()
    return list(stages.values())


def functions(dataset: Dataset) -> Iterator[Any]:
    for stage in of(dataset):
        for value in vars(stage).values():
            if isinstance(value, tf_internals.Wrapper):
                yield value


def nodes(dataset: Dataset) -> Iterator[Any]:
    """The ops in the functions of `dataset`, and in all that they call."""
    for wrapper in functions(dataset):
        yield from wrapper.function.function_def.node_def
        for callee in wrapper.function.graph._functions.values():
            yield from callee.cached_definition.node_def


def key_streams(dataset: Dataset) -> list[streams.KeyStream]:
    return [stage for stage in of(dataset) if isinstance(stage, streams.KeyStream)]


def is_ours(node: Any) -> bool:
    return captures.OUR_OPS in node.name


def reads_variables(dataset: Dataset) -> bool:
    return any(node.op in _VARIABLE_READS for node in nodes(dataset))
