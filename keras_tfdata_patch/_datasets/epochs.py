"""Decides which epoch each iterator gets."""

import threading
from collections.abc import Iterable

import keras
import tensorflow as tf

from keras_tfdata_patch._core.aliases import Dataset, Nest
from keras_tfdata_patch._datasets.stages import Stage, stage_of
from keras_tfdata_patch._datasets.streams import KeyStream
from keras_tfdata_patch._random import states

_lock = threading.RLock()


def stages_in(data: Nest) -> list[Stage]:
    """The stages in a dataset or a distributed dataset that hold anything of ours."""
    if not isinstance(data, tf.data.Dataset | tf.distribute.DistributedDataset):
        return []
    try:
        variants = tf.nest.flatten(data, expand_composites=True)
    except (AttributeError, NotImplementedError, ValueError):
        return []  # Not every strategy's datasets can be taken apart.
    return [stage for x in variants if (stage := stage_of(x)) and stage.is_ours]


def streams_in(stages: Iterable[Stage]) -> list[KeyStream]:
    """Their key streams, moved to where restored generators had come to."""
    found = [stream for stage in stages for stream in stage.contents.streams]
    for stream in found:
        restored = states.last_restored(stream.draws)
        if restored is not None and restored is not stream.restored:
            stream.next_epoch = stream.fitted = restored.epoch
            stream.restored = restored
    return found


def move_to(streams: Iterable[KeyStream], epoch: int) -> None:
    """Makes `epoch` that of the next iterator that reads any of `streams`."""
    for stream in streams:
        stream.next_epoch = epoch
        states.store_epoch(stream.draws, epoch)


def claim(*stages: Stage) -> int:
    """The epoch of a new iterator. A distributed dataset has several stages."""
    if stages[0].schedule is not None:
        return int(stages[0].schedule.epoch)
    with _lock:
        streams, epoch = streams_in(stages), stages[0].next_epoch
        for stage in stages:
            stage.next_epoch = None
        if epoch is None:
            # The highest, so that no stream replays and all of them stay paired.
            epoch = max((stream.next_epoch for stream in streams), default=0)
        move_to(streams, epoch + 1)
    return epoch


def set_epoch(dataset: Dataset, epoch: int) -> None:
    """Makes the next iterator over `dataset` draw the numbers of `epoch`.

    It does not set the order of a `shuffle`, nor move an iterator that exists.
    Later iterators go on with `epoch + 1`, and so on. `fit` needs no such call.

    Call it in a custom loop, so that a resumed run draws what the unbroken run
    would have drawn.

    Args:
        dataset: A `tf.data.Dataset` or a `tf.distribute.DistributedDataset`.
        epoch: An integer, counted from 0.

    Example:

    >>> noise = tf.data.Dataset.range(2).map(lambda _: keras.random.normal(()))
    >>> first, second = (list(noise.as_numpy_iterator()) for _ in range(2))
    >>> set_epoch(noise, 1)
    >>> list(noise.as_numpy_iterator()) == second != first
    True
    """
    if not isinstance(dataset, tf.data.Dataset | tf.distribute.DistributedDataset):
        raise TypeError(
            "`dataset` must be a `tf.data.Dataset`. An iterator keeps the epoch that "
            "it was made with, so set it before `iter()`. "
            f"Received: dataset={dataset!r}"
        )
    if not tf.executing_eagerly():
        raise RuntimeError(
            "`set_epoch` would run only once here, while the function is traced. "
            "Call it outside the `tf.function`."
        )
    if isinstance(epoch, tf.Variable | keras.Variable):
        epoch = epoch.numpy()
    if isinstance(epoch, bool) or not hasattr(epoch, "__index__"):
        raise TypeError(f"`epoch` must be an integer. Received: epoch={epoch!r}")
    if not 0 <= (epoch := epoch.__index__()) < states.MOST_EPOCHS:
        raise ValueError(
            f"`epoch` must be from 0 to {states.MOST_EPOCHS - 1}. "
            f"Received: epoch={epoch}"
        )
    with _lock:
        stages = stages_in(dataset)
        move_to(streams_in(stages), epoch)
        for stage in stages:  # A preview of a part of it must not use the epoch up.
            stage.next_epoch = epoch
