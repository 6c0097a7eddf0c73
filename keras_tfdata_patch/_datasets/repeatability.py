"""Finds what in a stage another run would not repeat."""

import re
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._datasets.stages import Stage

_TENSORFLOWS_DRAWS = re.compile(r"Random(?!Dataset)|Multinomial|.*TruncatedNormal")
_SHUFFLES = re.compile(r"(Shuffle|Random)Dataset")


def stateful_draws(stage: Stage) -> list[Any]:
    """Returns the nodes of `tf.random` in its functions that take no element's key."""
    nodes = (node for node in stage.own_nodes() if "Stateless" not in node.op)
    return [node for node in nodes if _TENSORFLOWS_DRAWS.match(node.op)]


def is_seeded(node: Any) -> bool:
    return bool(node.attr["seed"].i or node.attr["seed2"].i)


def has_unseeded_order(stage: Stage) -> bool:
    """Whether it shuffles with two zeros as seeds, so that TensorFlow chooses them."""
    pairs = [[stage.arguments.get("seed"), stage.arguments.get("seed2")]]
    for op in (op for f in stage.functions for op in f.graph.get_operations()):
        if _SHUFFLES.match(op.type):
            pairs.append([x for x in op.inputs if x.dtype == tf.int64][-2:])
    return any(all(tf.get_static_value(x) == 0 for x in pair) for pair in pairs)
