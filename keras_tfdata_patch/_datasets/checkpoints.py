"""Saves and restores an iterator together with its epoch and its positions.

The state of an iterator is a vector of records. We add one at its end, which
holds integers: the format, the epoch, and the position of each key stream and
each shuffle. Checkpoints of release 0.1 have no such record.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._compat import checkpoint_internals
from keras_tfdata_patch._compat.dataset_internals import OptionsProto, op_targets
from keras_tfdata_patch._datasets import epochs, instances, streams
from keras_tfdata_patch._datasets.epochs import Epoch, Order
from keras_tfdata_patch._datasets.iteration import Reading, reading_of
from keras_tfdata_patch._datasets.rebuilding import Purpose
from keras_tfdata_patch._datasets.stages import Stage
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._weights import captures

_FORMATS = range(1, Purpose.ITERATOR.value + 1)
# Stateful in name only, or only if a function that they call is.
_HARMLESS_STATE = frozenset(
    {"Assert", "If", "While", "Case", "StatefulPartitionedCall"}
    | {"LookupTableFindV2", "LookupTableSizeV2"}
)


def other_state(nodes: Iterable[Any]) -> set[str]:
    """Returns the op types among `nodes` whose state no checkpoint holds."""
    graph = tf.compat.v1.get_default_graph()
    return {
        node.op
        for node in nodes
        if graph.op_def_for_type(node.op).is_stateful
        and not (node.op in _HARMLESS_STATE or "Dataset" in node.op)
        and captures.OUR_OPS not in node.name
    }


def _samples_until_all_end(stage: Stage) -> bool:
    if stage.kind != "directed_interleave":
        return any(node.op == "DirectedInterleaveDataset" for node in stage.own_nodes())
    selector, *inputs = (
        int(tf.raw_ops.DatasetCardinality(input_dataset=x)) for x in stage.tensors
    )
    return selector < 0 and tf.data.INFINITE_CARDINALITY not in inputs


@around(**op_targets("serialize_iterator"))
def save(
    original: Function,
    resource_handle: Tensor,
    external_state_policy: Any = 0,
    **kw: Any,
) -> Tensor:
    """A checkpoint would lack the epoch, or refuse our copies of weights."""
    reading = reading_of(resource_handle)
    if reading is None:
        return original(resource_handle, external_state_policy, **kw)
    if not tf.executing_eagerly():
        return tf.py_function(
            lambda: _state_of(
                original, resource_handle, external_state_policy, reading
            ),
            [],
            tf.variant,
        )
    return _state_of(original, resource_handle, external_state_policy, reading)


def _state_of(
    original: Function, iterator: Tensor, policy: Any, reading: Reading
) -> Tensor:
    if not other_state(reading.stage.nodes()):
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE.value
    instance = reading.instance
    if instance is None or not (instance.places or instance.lacks_prefetch):
        return original(iterator, policy)
    before, after = None, instance.get_positions()
    while before != after:  # A thread that fills a buffer has begun another pass.
        state = original(iterator, policy)
        before, after = after, instance.get_positions()
    version, epoch = instance.purpose.value, instance.epoch
    more = [epoch.dataset_number, *(epoch.order or Order(-1))] if version > 2 else []
    numbers = np.array([version, epoch.number, *more, *after], np.int64)
    record = tf.raw_ops.OptionalFromValue(components=[numbers])
    return tf.stack([*tf.unstack(state), record])


@around(**op_targets("deserialize_iterator"))
def restore(
    original: Function, resource_handle: Tensor, serialized: Tensor, **kwargs: Any
) -> Any:
    """A restored iterator must go back into the epoch that was saved."""
    reading = reading_of(resource_handle)
    if reading is None:
        return original(resource_handle, serialized, **kwargs)
    if not tf.executing_eagerly():
        return tf.py_function(
            lambda state: _restore(original, resource_handle, state, reading),
            [serialized],
            [],
        )
    return _restore(original, resource_handle, serialized, reading)


def _split(state: Tensor) -> tuple[Tensor, list[int]]:
    """TensorFlow's records, and the numbers in ours."""
    *records, last = tf.unstack(state)
    try:
        numbers = captures.read_input(last, tf.TensorSpec([None], tf.int64))
    except tf.errors.InvalidArgumentError:
        return state, []  # It is one of TensorFlow's records.
    return tf.stack(records), numbers.numpy().tolist()


def _parse(numbers: list[int]) -> tuple[Purpose, Epoch, list[int]]:
    version, number, *rest = numbers
    if version not in _FORMATS:
        raise ValueError(
            f"This iterator checkpoint has format {version}, which a later release "
            "of keras_tfdata_patch wrote. Install that release to restore it."
        )
    if version < 3:
        return Purpose(version), Epoch(number), rest
    dataset_number, read, peeked, unread, *rest = rest
    order = Order(read, peeked, unread) if read >= 0 else None
    return Purpose(version), Epoch(number, dataset_number, order), rest


def _restore(
    original: Function, iterator: Tensor, state: Tensor, reading: Reading
) -> None:
    stage = reading.stage
    state, numbers = _split(state)
    samples = any(map(_samples_until_all_end, stage.upstream()))
    if samples and checkpoint_internals.has_lost_an_input(state):
        raise ValueError(
            "An iterator that is restored from this checkpoint would hang: "
            "TensorFlow forgets that an input of `sample_from_datasets` has ended. "
            "Start a new iterator. For checkpoints that restore, `repeat()` the "
            "inputs, or pass `stop_on_empty_dataset=True`."
        )
    if not (numbers or stage.contents.streams or stage.stores_prefetch):
        original(iterator, state)  # TensorFlow's own is complete.
        return
    purpose, epoch, saved = _parse(numbers or [1, 0])
    instance = reading.instance
    if not (instance and instance.purpose is purpose and instance.can_serve(epoch)):
        instance = instances.take(stage, epoch, purpose)
    if numbers and len(saved) != len(instance.places):
        raise ValueError(
            "This iterator checkpoint is of a pipeline that shuffles or draws in "
            f"{len(saved)} stages, but this one does in {len(instance.places)}. "
            "Make the dataset as it was when the checkpoint was written."
        )
    starts_warm = _has_option(stage, "warm_start")
    if starts_warm or instance is not reading.instance:
        variant = instance.variant
        if starts_warm:  # It could begin a pass before we have set its position.
            variant = streams.with_options(variant, warm_start=False)
        tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator)
    if instance is not reading.instance:
        reading.use(instance)
    # A pass takes two numbers, so a position that stays odd was not restored.
    instance.set_positions(epoch, [1] * len(instance.places))
    original(iterator, state)
    # A symbolic checkpoint leaves out the buffers, which ours have run ahead into.
    if not numbers or _has_option(stage, "symbolic_checkpoint"):
        saved = _recovered(instance, saved, stage, state)
    instance.set_positions(epoch, instance.before_refill(saved))
    if stage.schedule is None:
        epochs.move_to(stage.contents.streams, epoch.number + 1)
        if epoch.order:
            epochs.move_to(stage.contents.shuffles, epoch.order.read + 1, chosen=True)


def _has_option(stage: Stage, name: str) -> bool:
    serialized = (x.arguments.get("serialized_options") for x in stage.upstream())
    return any(getattr(OptionsProto.FromString(x), name) for x in serialized if x)


def _recovered(
    instance: instances.Instance, ahead: list[int], stage: Stage, state: Tensor
) -> list[int]:
    """Fills in the positions that TensorFlow drops when a pass has been read out."""
    restored = instance.get_positions()
    repeats = [
        each
        for each in stage.upstream()
        if "repeat" in each.name
        and (each.contents.streams or (instance.shuffles and each.has_shuffles))
    ]
    if not (repeats and any(position % 2 for position in restored)):
        # What has no record has not begun, or will not be read again.
        return [0 if position % 2 else position for position in restored]
    passes = checkpoint_internals.passes_of_repeats(state)
    if len(repeats) == len(passes) == len(restored) == 1:
        return [(passes.pop() + 1) * checkpoint_internals.PER_PASS]
    warnings.warn(
        "This iterator checkpoint was written at the end of a pass over the data, "
        "by release 0.1 or with `experimental_symbolic_checkpoint`, and lacks the "
        "position of its draws. The passes that follow draw new numbers, but not "
        "those of the unbroken run.",
        stacklevel=2,
    )
    pairs = zip(restored, ahead or restored, strict=True)
    return [other if position % 2 else position for position, other in pairs]
