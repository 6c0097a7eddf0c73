"""Has `fit` tell its pipelines their epoch."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._core import captures
from keras_tfdata_patch._core.aliases import Dataset, Model, Tensor
from keras_tfdata_patch._datasets import cursors, epochs
from keras_tfdata_patch._datasets.backups import Backups
from keras_tfdata_patch._datasets.calendars import Calendar
from keras_tfdata_patch._datasets.epochs import Schedule
from keras_tfdata_patch._datasets.stages import Stage, stage_of
from keras_tfdata_patch._patching import Function, around


def _same(dataset: Tensor) -> Tensor:
    return tf.identity(dataset)


def _scheduled(data: Dataset, schedule: Schedule) -> Dataset:
    """`data`, with iterators that ask `schedule` for their epoch."""

    def mark(variant: Tensor) -> Tensor:
        if stage_of(variant) is None:
            return variant
        stage = Stage(_same, {"dataset": variant})
        stage.schedule, stage.device, stage.is_ours = schedule, variant.device, True
        with tf.device(variant.device):
            return captures.set_source(_same(variant), stage)

    return tf.nest.map_structure(mark, data, expand_composites=True)


class _Run(keras.callbacks.Callback):
    """One call of `fit`. Only a callback learns the epoch that it resumes from."""

    def __init__(self, calendar: Calendar, exits: contextlib.ExitStack) -> None:
        super().__init__()
        self.calendar, self._exits = calendar, exits
        self.backups: list[Backups] = []
        #: The `EpochIterator` of the training data.
        self.steps: Any = None
        self.hides_datasets = False
        self.has_begun = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.hides_datasets and not self.has_begun:
            # An iterator that spans epochs is replayed from where it was made.
            made_in = self.calendar.iterator_made_in if self.calendar.goes_on else epoch
            self._exits.enter_context(epochs.resumed_at(made_in))
        self.calendar.begin(epoch)
        self.has_begun = True

    def on_train_end(self, logs: Any = None) -> None:
        self.calendar.end()

    def watch(self, steps: Iterator[Any]) -> Iterator[Any]:
        for backups in self.backups:
            steps = backups.watch(steps)
        for step in steps:
            if self.steps._steps_seen == self.steps.steps_per_execution:
                self.calendar.note_new_iterator()
            yield step
            # Keras may make the next epoch's iterator before this epoch has ended.
            self.calendar.look_ahead()


class _Thread(threading.local):
    #: The call of `fit` that is about to make its `EpochIterator`.
    starting: _Run | None = None


_thread = _Thread()


def _hides_datasets(data: Any) -> bool:
    """Whether Python code makes the batches, and might read a dataset for them."""
    if not isinstance(data, tf.data.Dataset):
        return inspect.isgenerator(data) or isinstance(data, keras.utils.PyDataset)
    stage = stage_of(data._variant_tensor)
    return bool(stage and any(x.op == "GeneratorDataset" for x in stage.nodes()))


def _use_callbacks(
    given: dict[str, Any], callbacks: list[Any], exits: contextlib.ExitStack
) -> None:
    if isinstance(theirs := given.get("callbacks"), keras.callbacks.CallbackList):
        exits.callback(setattr, theirs, "callbacks", theirs.callbacks)
        theirs.callbacks = callbacks
    else:
        given["callbacks"] = callbacks


@around
def tell_epochs(original: Function, model: Model, *args: Any, **kwargs: Any) -> Any:
    """`Model.fit`."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    call.apply_defaults()
    given, data = call.arguments, call.arguments["x"]
    theirs = getattr(given["callbacks"], "callbacks", given["callbacks"])
    callbacks = keras.tree.flatten(theirs or [])
    keepers = [x for x in callbacks if isinstance(x, keras.callbacks.BackupAndRestore)]
    training, validation = map(epochs.stages_in, (data, given["validation_data"]))
    hides_datasets = _hides_datasets(data)
    if not (training or validation or keepers or hides_datasets):
        return original(model, *args, **kwargs)
    with contextlib.ExitStack() as exits:
        run = _Run(Calendar(training, validation), exits)
        if hides_datasets:  # Keras reads a generator before any callback is called.
            run.hides_datasets = True
            exits.enter_context(epochs.resumed_at(given["initial_epoch"]))
        for keeper in keepers:
            backups = exits.enter_context(Backups(model, keeper, run.calendar, given))
            callbacks = backups.join(callbacks)
            run.backups.append(backups)
        if isinstance(data, tf.data.Dataset) and keepers:
            if any(backups.may_fall_within_a_pass for backups in run.backups):
                data = cursors.with_small_checkpoints(data)
            given["x"] = _scheduled(data, run.calendar.training)
        elif training:
            given["x"] = _scheduled(data, run.calendar.training)
        if validation:
            data = given["validation_data"]
            given["validation_data"] = _scheduled(data, run.calendar.validation)
        _use_callbacks(given, [run, *callbacks], exits)
        _thread.starting = run
        exits.callback(setattr, _thread, "starting", None)
        exits.callback(setattr, run, "steps", None)  # It has threads and buffers.
        return original(*call.args, **call.kwargs)


@around
def use_one_epoch(
    original: Function, model: Model, x: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """`evaluate` and `predict`, which may first make an iterator to build the model."""
    stages = epochs.stages_in(x)
    is_chosen = any(count.is_chosen for count in epochs.shuffles_in(stages))
    if (epochs.streams_in(stages) or is_chosen) and stages[0].schedule is None:
        x = _scheduled(x, Schedule(epochs.claim(*stages)))
    return original(model, x, *args, **kwargs)


@around
def find_steps(original: Function, steps: Any, *args: Any, **kwargs: Any) -> None:
    """`EpochIterator.__init__`. The first that `fit` makes is for its training."""
    run, _thread.starting = _thread.starting, None
    original(steps, *args, **kwargs)
    if run is not None:
        run.steps, steps._tfdata_run = steps, run
        run.calendar.drops_iterators = bool(
            steps.steps_per_epoch is None and steps._num_batches
        )
        for backups in run.backups:
            backups.steps = steps


@around
def before_epoch(original: Function, steps: Any) -> Any:
    """`EpochIterator.__iter__`. One iterator may serve many epochs."""
    result = original(steps)
    for stage in epochs.stages_in(getattr(steps.data_adapter, "_dataset", None)):
        stage.contents.catch_up()
    if (run := getattr(steps, "_tfdata_run", None)) and run.has_begun:
        steps._epoch_iterator = run.watch(steps._epoch_iterator)
    return result
