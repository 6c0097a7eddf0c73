"""Brings weights and keys up to date before a pipeline is read."""

import warnings
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._core import captures
from keras_tfdata_patch._core.types import Dataset
from keras_tfdata_patch._datasets import stages
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._random import streams
from keras_tfdata_patch._weights import mirrors


def catch_up(dataset: Dataset) -> None:
    mirrors.refresh_all()
    for wrapper in stages.functions(dataset):
        if trace := getattr(wrapper, "_tfdata_trace", None):
            for check in trace.staleness_checks:
                check()


@around
def before_iteration(
    original: Function, dataset: Dataset, *args: Any, **kwargs: Any
) -> Any:
    trace = captures.current_trace()
    if tf.executing_eagerly():
        catch_up(dataset)
        streams.start_iteration(stages.key_streams(dataset))
    elif (
        trace
        and not trace.per_element
        and any(map(stages.is_ours, stages.nodes(dataset)))
    ):
        _catch_up_at_each_call(dataset)
    return original(dataset, *args, **kwargs)


def _catch_up_at_each_call(dataset: Dataset) -> Any:
    """For a `tf.function` that iterates: it makes a new iterator per call."""
    trace = captures.current_trace()
    if trace is None or trace.per_element or tf_internals.in_save_context():
        catch_up(dataset)
        return tf.constant(0)
    return captures.hidden_argument(
        trace,
        id(dataset),
        tf.TensorSpec((), tf.int32),
        lambda: _catch_up_at_each_call(dataset),
    )


@around
def before_epoch(original: Function, epochs: Any) -> Any:
    catch_up(getattr(epochs.data_adapter, "_dataset", None))
    return original(epochs)


@around
def warn_of_snapshot(
    original: Function, dataset: Dataset, *args: Any, **kwargs: Any
) -> Any:
    if stages.reads_variables(dataset):
        warnings.warn(
            "This dataset reads variables, and a `snapshot` of it does not follow "
            "them: later epochs and later runs get the values that were first "
            "written. If the weights change, take the snapshot before the `map` "
            "that reads them, or use a new path.",
            stacklevel=3,
        )
    return original(dataset, *args, **kwargs)
