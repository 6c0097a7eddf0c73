"""Gives each reader of a dataset its epoch and the current weights."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset, Tensor
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._compat.dataset_internals import READERS, op_targets
from keras_tfdata_patch._datasets import epochs, instances
from keras_tfdata_patch._datasets.instances import Instance
from keras_tfdata_patch._datasets.rebuilding import Purpose, is_needed
from keras_tfdata_patch._datasets.stages import Stage, stage_of, trace_of
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._weights import captures
from keras_tfdata_patch._weights.following import Dependency, Follower, refresh_when_run


class Reading:
    """The copy of a dataset that one reader uses, until the reader is freed."""

    def __init__(self, variant: Tensor, stage: Stage, purpose: Purpose) -> None:
        self.variant, self.stage = variant, stage
        self.instance: Instance | None = None
        self.follower = Follower(
            stage.contents.dependencies, stage.schedule is not None
        )
        if is_needed(stage, epoch := epochs.claim(stage)):
            self.use(instances.take(stage, epoch, purpose))

    def use(self, instance: Instance) -> None:
        self.instance, self.variant = instance, instance.variant
        if instance.purpose is Purpose.ITERATOR:
            weakref.finalize(self, _put_back, weakref.ref(self.stage), instance)


def _put_back(reference: weakref.ref[Stage], instance: Instance) -> None:
    if (stage := reference()) is not None and not stage.idle:
        stage.idle.append(instance)


def reading_of(iterator: Tensor) -> Reading | None:
    return getattr(iterator, "_tfdata_reading", None)


@around(**op_targets(*READERS))
def read(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Each reader needs an epoch of its own, and current weights."""
    given = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    if not tf.executing_eagerly():
        return original(**current_at_each_call(given))
    # The function of a `reduce` may hold weights and datasets too.
    whole = Stage(original, given)
    if not whole.is_ours:
        return original(**given)
    name, variant = next(iter(given.items()))
    stage = stage_of(variant)
    if whole.functions:
        whole.contents.catch_up()
        given |= {
            key: [_current(x) for x in value]
            for key, value in given.items()
            if key.endswith(("other_arguments", "other_args"))
        }
    if stage is None or not stage.is_ours:
        return original(**given)
    is_indexed = original.__name__ == "get_element_at_index"
    reading = Reading(
        variant, stage, Purpose.STATELESS if is_indexed else Purpose.ITERATOR
    )
    for key in given.keys() & {"iterator", "multi_device_iterator"}:
        given[key]._tfdata_reading = reading
    return original(**given | {name: reading.variant})


def _current(tensor: Tensor) -> Tensor:
    """Returns the up-to-date form of a table, a weight or a dataset, for a reader."""
    origin = captures.origin_of(tensor)
    if isinstance(origin, Dependency):
        origin.refresh()
        return (origin.replacements or {}).get(id(tensor), tensor)
    if not (isinstance(origin, Stage) and origin.is_ours):
        return tensor
    origin.contents.catch_up()
    if tf_internals.in_save_context():
        return tensor  # A SavedModel finds a dataset by this very tensor.
    if not is_needed(origin, epoch := epochs.claim(origin)):
        return tensor
    # We cannot tell when the graph is done with it, so it is never put back.
    instance = instances.take(origin, epoch)
    variant = tf.identity(instance.variant)
    variant._tfdata_instance = instance
    return variant


@around("tensorflow.data:DatasetSpec", "to_tensors")
def pass_to_graph(original: Function, spec: Any, dataset: Dataset, /) -> list[Tensor]:
    """A `tf.function` that is given a dataset is one more reader."""
    variants = original(spec, dataset)
    if tf.executing_eagerly():
        return list(map(_current, variants))
    return list(current_at_each_call({"variants": variants})["variants"])


def _at_each_call(
    name: object, dtype: tf.DType, evaluate: Callable[[], Tensor]
) -> Tensor:
    trace = captures.current_trace()
    if trace is None or trace.per_element or tf_internals.in_save_context():
        with tf.init_scope():
            return evaluate()
    spec = tf.TensorSpec((), dtype)
    return captures.hidden_argument(
        trace, name, spec, lambda: _at_each_call(name, dtype, evaluate)
    )


def current_at_each_call(arguments: dict[str, Any]) -> dict[str, Any]:
    """Arguments for an op in a `tf.function`, which reads anew at each call."""
    trace = captures.current_trace()
    if trace is None or any(each.per_element for each in trace.and_parents()):
        return arguments

    def convert(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(convert, value))
        origin = captures.origin_of(value)
        is_scalar_variant = (
            origin and value.dtype == tf.variant and not value.shape.rank
        )
        if isinstance(origin, Dependency) and origin.replacements is None:
            refresh_when_run(origin)
        elif isinstance(origin, Dependency) or (
            is_scalar_variant and getattr(origin, "is_ours", True)
        ):
            return _at_each_call(id(value), value.dtype, lambda: _current(value))
        elif function_trace := trace_of(value):
            for record in function_trace.records:
                refresh_when_run(record)
        return value

    return {name: convert(value) for name, value in arguments.items()}
