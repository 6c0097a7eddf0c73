"""Decides which epoch each iterator gets."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset, Nest
from keras_tfdata_patch._datasets.stages import Stage, stage_of
from keras_tfdata_patch._datasets.streams import EpochCount
from keras_tfdata_patch._random import states
from keras_tfdata_patch._random.draws import Numbering

_lock = threading.RLock()
#: The epochs from which the runs of `resumed_at` have been resumed.
_restarts: list[int] = []


class Order(NamedTuple):
    """Names the order of a dataset's shuffles, by counting the iterators before."""

    read: int
    #: Keras reads one batch to build the model.
    peeked: int = 0
    #: On TensorFlow it makes an iterator after each epoch, and drops it.
    unread: int = 0


@dataclasses.dataclass(frozen=True)
class Epoch:
    """All that an iterator's elements depend on, beside its dataset."""

    number: int
    #: Tells apart the datasets that draw from one generator.
    dataset_number: int = 0
    #: Without one, shuffles go on from iterator to iterator by themselves.
    order: Order | None = None


@dataclasses.dataclass(eq=False)
class Schedule:
    """The epoch of the iterators that Keras makes. No other iterator moves it."""

    epoch: Epoch


def stages_in(data: Nest) -> list[Stage]:
    """Returns the last stage of each dataset in `data` that we have to act on."""
    if not isinstance(data, tf.data.Dataset | tf.distribute.DistributedDataset):
        return []
    try:
        variants = tf.nest.flatten(data, expand_composites=True)
    except (AttributeError, NotImplementedError, ValueError):
        return []  # Not every strategy's datasets can be taken apart.
    return [stage for x in variants if (stage := stage_of(x)) and stage.is_ours]


def streams_in(stages: Iterable[Stage]) -> list[EpochCount]:
    """Returns the key streams of `stages`, at the epoch of any restored generator."""
    found: list[EpochCount] = [x for stage in stages for x in stage.contents.streams]
    for stream in found:
        restored = states.last_restored(stream.draws)
        if restored is not None and restored is not stream.restored:
            stream.next_epoch = stream.fitted = restored.epoch
            stream.restored = restored
    return found


def shuffles_in(stages: Iterable[Stage]) -> list[EpochCount]:
    return [count for stage in stages for count in stage.contents.shuffles]


def numbering_of(stages: Sequence[Stage]) -> Numbering:
    if len(stages) == 1:
        return stages[0].contents.numbering
    return Numbering(x for stage in stages for x in stage.contents.numbering.numbers)


def move_to(counts: Iterable[EpochCount], epoch: int, chosen: bool = False) -> None:
    """Makes `epoch` that of the next iterator that reads any of `counts`."""
    for count in counts:
        count.next_epoch = epoch
        count.is_chosen |= chosen
        states.store_epoch(count.draws, epoch)


def _advance(counts: list[EpochCount], epoch: int | None) -> int:
    if epoch is None:
        # The highest, so that no stream replays and all of them stay paired.
        epoch = max((count.next_epoch for count in counts), default=0)
    move_to(counts, epoch + 1)
    return epoch


def claim(*stages: Stage) -> Epoch:
    """Returns the epoch for a new iterator, and moves the dataset to the next one."""
    if (schedule := stages[0].schedule) is not None:
        return schedule.epoch
    with _lock:
        streams, shuffles = streams_in(stages), shuffles_in(stages)
        wanted = stages[0].next_epoch
        for stage in stages:
            stage.next_epoch = None
        number, read = _advance(streams, wanted), _advance(shuffles, wanted)
        if stages[0].is_counted_by_hand:  # Then `fit` goes on after this loop.
            for counts, used in ((streams, number), (shuffles, read)):
                for count in filter(lambda count: count.starts_fit, counts):
                    count.fitted = used + 1
        order = Order(read) if any(x.is_chosen for x in shuffles) else None
        numbering = numbering_of(stages)
        # Counted apart, so that a preview moves no epoch that was chosen.
        if any(stream.is_chosen for stream in streams):
            dataset_number = numbering.claim_dataset_number(
                ("chosen", number), as_in=("next", number)
            )
        else:
            dataset_number = numbering.claim_dataset_number(("next", number)) + (
                sum(_restarts[-1:]) << 32
            )
    return Epoch(number, dataset_number, order)


@contextlib.contextmanager
def resumed_at(epoch: int) -> Iterator[None]:
    """Keeps datasets that `fit` cannot see from replaying their first epochs."""
    _restarts.append(epoch)
    try:
        yield
    finally:
        _restarts.remove(epoch)


def set_epoch(dataset: Dataset, epoch: int) -> None:
    """Gives the next iterator over `dataset` the draws and the order of `epoch`.

    It does not move an iterator that exists. Later iterators go on with
    `epoch + 1`, and so on. The next `fit` starts at the first epoch that no
    iterator has used, but needs no such call to resume.

    Call it in a custom loop, so that a resumed run gets the elements that the
    unbroken run would have got.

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
        counts = streams_in(stages) + shuffles_in(stages)
        move_to(counts, epoch, chosen=True)
        for count in counts:
            count.fitted, count.starts_fit = epoch, True
        for stage in stages:  # A preview of a part of it must not use the epoch up.
            stage.next_epoch, stage.is_counted_by_hand = epoch, True
