"""Prepares a dataset for the workers of the `tf.data` service."""

import warnings
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._core.types import Dataset
from keras_tfdata_patch._datasets import iteration, stages
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._random import streams


@around
def send_to_workers(
    original: Function, service: Any, dataset: Dataset, *args: Any, **kwargs: Any
) -> Any:
    if stages.reads_variables(dataset):
        warnings.warn(
            "This dataset reads variables. The workers of the `tf.data` service get "
            "their present values, and do not follow later changes. If the weights "
            "change, distribute the dataset again, or read them in a `map` after "
            "`distribute`.",
            stacklevel=3,
        )
    if stages.key_streams(dataset):
        if tf.executing_eagerly():
            iteration.catch_up(dataset)
            dataset = streams.for_workers(dataset)
        else:
            warnings.warn(
                "This dataset is sent to the `tf.data` service from inside a graph, "
                "so its workers will repeat each other's random draws. Call "
                "`distribute` outside `tf.function`.",
                stacklevel=3,
            )
    return original(service, dataset, *args, **kwargs)
