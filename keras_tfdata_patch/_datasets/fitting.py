"""Has `fit` tell its pipelines their epoch."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._core import captures
from keras_tfdata_patch._core.aliases import Dataset, Model, Tensor
from keras_tfdata_patch._datasets import epochs
from keras_tfdata_patch._datasets.stages import Stage, stage_of
from keras_tfdata_patch._datasets.streams import KeyStream
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._weights.mirrors import AttributeMirror


@dataclasses.dataclass
class _Schedule:
    """The epoch of the iterators that `fit` makes. No other iterator moves it."""

    epoch: int = 0
    #: The epoch of those that it makes after the first step of this one.
    following: int = 0


def _same(dataset: Tensor) -> Tensor:
    return tf.identity(dataset)


def _scheduled(data: Dataset, schedule: _Schedule) -> Dataset:
    """`data`, with iterators that ask `schedule` for their epoch."""

    def mark(variant: Tensor) -> Tensor:
        if stage_of(variant) is None:
            return variant
        stage = Stage(_same, {"dataset": variant})
        stage.schedule, stage.device = schedule, variant.device
        with tf.device(variant.device):
            return captures.set_source(_same(variant), stage)

    return tf.nest.map_structure(mark, data, expand_composites=True)


class _Epochs(keras.callbacks.Callback):
    def __init__(self, streams: list[KeyStream], validated: list[KeyStream]) -> None:
        super().__init__()
        self.training, self.validation = _Schedule(), _Schedule()
        self._trained, self._streams = streams, streams + validated
        self._offset: int | None = None

    def _choose_offset(self, first: int) -> int:
        """A resumed run keeps its numbers. A second one goes on after the first."""
        offset = max((stream.fit_offset for stream in self._streams), default=0)
        fitted = max((stream.fitted for stream in self._streams), default=0)
        has_ended = any(stream.fit_ended for stream in self._streams)
        if first == 0 or (has_ended and offset + first < fitted):
            return fitted - first
        return offset

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._offset is None:
            self._offset = self._choose_offset(epoch)
        epoch += self._offset
        self.training.epoch, self.training.following = epoch, epoch + 1
        # Negative, in case both datasets are made from one that draws.
        self.validation.epoch = self.validation.following = -1 - epoch
        epochs.move_to(self._trained, epoch + 1)
        for stream in self._streams:
            stream.fit_offset = self._offset
            stream.fitted, stream.fit_ended = epoch + 1, False

    def on_train_end(self, logs: Any = None) -> None:
        for stream in self._streams if self._offset is not None else ():
            stream.fit_ended = True


@around
def tell_epochs(original: Function, model: Model, *args: Any, **kwargs: Any) -> Any:
    """`Model.fit`. Only a callback learns the epoch that a backup resumes from."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    given = call.arguments
    training, validation = (
        epochs.stages_in(given.get(name)) for name in ("x", "validation_data")
    )
    if not (training or validation):
        return original(model, *args, **kwargs)
    callback = _Epochs(epochs.streams_in(training), epochs.streams_in(validation))
    if training:
        given["x"] = _scheduled(given["x"], callback.training)
    if validation:
        data = given["validation_data"]
        given["validation_data"] = _scheduled(data, callback.validation)
    with contextlib.ExitStack() as stack:
        if isinstance(others := given.get("callbacks"), keras.callbacks.CallbackList):
            others.append(callback)
            stack.callback(others.callbacks.remove, callback)
        else:
            given["callbacks"] = [callback, *keras.tree.flatten(others or [])]
        return original(*call.args, **call.kwargs)


@around
def use_one_epoch(
    original: Function, model: Model, x: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """`evaluate` and `predict`, which may first make an iterator to build the model."""
    stages = epochs.stages_in(x)
    if epochs.streams_in(stages) and stages[0].schedule is None:
        epoch = epochs.claim(*stages)
        x = _scheduled(x, _Schedule(epoch, epoch))
    return original(model, x, *args, **kwargs)


@around
def before_epoch(original: Function, steps: Any) -> Any:
    """`EpochIterator.__iter__`. One iterator may serve many epochs."""
    result = original(steps)
    for stage in epochs.stages_in(getattr(steps.data_adapter, "_dataset", None)):
        stage.contents.catch_up()
        _warn_if_adapted(steps, stage)
        if stage.schedule is not None:
            steps._epoch_iterator = _moving_on(steps._epoch_iterator, stage.schedule)
    return result


def _moving_on(steps: Iterator[Any], schedule: _Schedule) -> Iterator[Any]:
    # Keras may make the next epoch's iterator before this epoch has ended.
    for step in steps:
        yield step
        schedule.epoch = schedule.following


def _warn_if_adapted(steps: Any, stage: Stage) -> None:
    now = [x.packed for x in stage.contents.mirrors if isinstance(x, AttributeMirror)]
    before, steps._tfdata_adapted = getattr(steps, "_tfdata_adapted", now), now
    goes_on = steps.steps_per_epoch and steps._current_iterator is not None
    if goes_on and list(map(id, before)) != list(map(id, now)):
        warnings.warn(
            "A layer in this pipeline was adapted again, but with `steps_per_epoch` "
            "`fit` keeps its iterator, which has the old statistics. Call `fit` "
            "again, or leave out `repeat()` and `steps_per_epoch`.",
            stacklevel=2,
        )
