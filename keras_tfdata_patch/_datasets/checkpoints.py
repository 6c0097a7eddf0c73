"""Lets an iterator be saved although its functions read keys and weights."""

from typing import Any

import tensorflow as tf

from keras_tfdata_patch._core.types import Dataset
from keras_tfdata_patch._datasets import stages
from keras_tfdata_patch._patching import Function, around

# Stateful in name only, or only if a function that they call is.
_HARMLESS_STATE = frozenset(
    {"Assert", "If", "While", "Case", "StatefulPartitionedCall"}
    | {"LookupTableFindV2", "LookupTableSizeV2"}
)


def _has_other_state(dataset: Dataset) -> bool:
    graph = tf.compat.v1.get_default_graph()
    return any(
        graph.op_def_for_type(node.op).is_stateful
        and not (node.op in _HARMLESS_STATE or "Dataset" in node.op)
        and not stages.is_ours(node)
        for node in stages.nodes(dataset)
    )


@around
def save_iterator(original: Function, iterator: Any) -> Any:
    """Saves an iterator whose only outside state is our keys and our mirrors."""
    dataset = getattr(iterator, "_dataset", None)
    if not any(map(stages.is_ours, stages.nodes(dataset))) or _has_other_state(dataset):
        return original(iterator)
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource,
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
    )
    return {"_STATE": state}
