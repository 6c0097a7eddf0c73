"""Has `fit` tell its pipelines their epoch."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset, Model, Tensor
from keras_tfdata_patch._datasets import epochs
from keras_tfdata_patch._datasets.epochs import Schedule
from keras_tfdata_patch._datasets.fit_epochs import FitEpochs
from keras_tfdata_patch._datasets.stages import Stage, stage_of
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._thread_values import ThreadValue
from keras_tfdata_patch._weights import captures
from keras_tfdata_patch._weights.following import Dependency
from keras_tfdata_patch._weights.records import Record


def _same(dataset: Tensor) -> Tensor:
    return tf.identity(dataset)


def scheduled(data: Dataset, schedule: Schedule) -> Dataset:
    """Returns `data` with iterators that ask `schedule` for their epoch."""

    def mark(variant: Tensor) -> Tensor:
        if stage_of(variant) is None:
            return variant
        stage = Stage(_same, {"dataset": variant})
        stage.schedule, stage.device, stage.is_ours = schedule, variant.device, True
        with tf.device(variant.device):
            return captures.set_origin(_same(variant), stage)

    return tf.nest.map_structure(mark, data, expand_composites=True)


def _settings_of(stages: list[Stage]) -> list[Callable[[], None]]:
    """Returns a check for each layer that the datasets have read."""
    found = (x for stage in stages for x in stage.contents.dependencies)
    return [x.watch_settings() for x in found if isinstance(x, Record)]


class StepWatcher(keras.callbacks.Callback):
    """A callback that also sees the steps of each epoch, and may leave some out."""

    #: The call of `fit` that it was given to.
    run: "Run"

    def watch(self, steps: Iterator[Any]) -> Iterator[Any]:
        return steps


class Run(keras.callbacks.Callback):
    """One call of `fit`. Only a callback learns the epoch that it resumes from."""

    def __init__(
        self,
        training: list[Stage],
        validation: list[Stage],
        exits: contextlib.ExitStack,
    ) -> None:
        super().__init__()
        self.fit_epochs, self._exits = FitEpochs(training, validation), exits
        self._checks, self._validation_checks = map(
            _settings_of, (training, validation)
        )
        self.watchers: list[StepWatcher] = []
        #: The `EpochIterator` of the training data.
        self.steps: Any = None
        self.hides_datasets = False
        self.has_begun = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.hides_datasets and not self.has_begun:
            # An iterator that spans epochs is replayed from where it was made.
            made_in = (
                self.fit_epochs.iterator_made_in if self.fit_epochs.goes_on else epoch
            )
            self._exits.enter_context(epochs.resumed_at(made_in))
        self.fit_epochs.begin(epoch)
        self.has_begun = True

    def on_test_end(self, logs: Any = None) -> None:
        for check in self._validation_checks:
            check()

    def on_train_end(self, logs: Any = None) -> None:
        self.fit_epochs.end()

    def watch(self, steps: Iterator[Any]) -> Iterator[Any]:
        for watcher in self.watchers:
            steps = watcher.watch(steps)
        for step in steps:
            if self.steps._steps_seen == self.steps.steps_per_execution:
                self.fit_epochs.note_new_iterator()
            for check in self._checks:
                check()
            yield step
            # Keras may make the next epoch's iterator before this epoch has ended.
            self.fit_epochs.look_ahead()


#: The call of `fit` that is about to make its `EpochIterator`.
_starting: ThreadValue[Run | None] = ThreadValue(None)
#: An item for each call of `fit` that is under way.
running: list[object] = []
#: What a `Transform` follows. `fit` cannot see it, and so refreshes all of them.
read_by_loaders: weakref.WeakSet[Dependency] = weakref.WeakSet()


def _hides_datasets(data: Any) -> bool:
    """Whether Python code makes the batches, and might read a dataset for them."""
    if not isinstance(data, tf.data.Dataset):
        return inspect.isgenerator(data) or isinstance(data, keras.utils.PyDataset)
    stage = stage_of(data._variant_tensor)
    return bool(stage and any(x.op == "GeneratorDataset" for x in stage.nodes()))


@contextlib.contextmanager
def arguments_of_fit(
    fit: Function, model: Model, args: Any, kwargs: dict[str, Any]
) -> Iterator[tuple[inspect.BoundArguments, list[Any]]]:
    """Yields the arguments of one call, and a list of its callbacks to add to."""
    call = inspect.signature(fit).bind(model, *args, **kwargs)
    call.apply_defaults()
    given = call.arguments["callbacks"]
    if not isinstance(given, keras.callbacks.CallbackList):
        call.arguments["callbacks"] = keras.tree.flatten(given or [])
        yield call, call.arguments["callbacks"]
        return
    before = given.callbacks
    try:
        given.callbacks = list(before)
        yield call, given.callbacks
    finally:
        given.callbacks = before


@around("keras:Model", "fit")
def tell_epochs(original: Function, model: Model, *args: Any, **kwargs: Any) -> Any:
    """A resumed run would replay the draws and orders of its first epochs."""
    with contextlib.ExitStack() as exits:
        running.append(original)
        exits.callback(running.pop)
        arguments = arguments_of_fit(original, model, args, kwargs)
        call, callbacks = exits.enter_context(arguments)
        given, data = call.arguments, call.arguments["x"]
        training, validation = map(epochs.stages_in, (data, given["validation_data"]))
        run = Run(training, validation, exits)
        run.watchers = [x for x in callbacks if isinstance(x, StepWatcher)]
        run.hides_datasets = _hides_datasets(data)
        if not (training or validation or run.watchers or run.hides_datasets):
            return original(model, *args, **kwargs)
        for watcher in run.watchers:
            watcher.run = run
        if run.hides_datasets:  # Keras reads a generator before it calls a callback.
            exits.enter_context(epochs.resumed_at(given["initial_epoch"]))
        if training or (run.watchers and isinstance(data, tf.data.Dataset)):
            given["x"] = scheduled(data, run.fit_epochs.training)
        if validation:
            data = given["validation_data"]
            given["validation_data"] = scheduled(data, run.fit_epochs.validation)
        callbacks.insert(0, run)
        exits.enter_context(_starting.set_to(run))
        exits.callback(setattr, run, "steps", None)  # It has threads and buffers.
        return original(*call.args, **call.kwargs)


@around("keras:Model", ("evaluate", "predict"))
def use_one_epoch(
    original: Function, model: Model, x: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Keras's look at the first batch would use up an epoch, so iterators share one."""
    stages = epochs.stages_in(x)
    is_chosen = any(count.is_chosen for count in epochs.shuffles_in(stages))
    if (epochs.streams_in(stages) or is_chosen) and stages[0].schedule is None:
        x = scheduled(x, Schedule(epochs.claim(*stages)))
    return original(model, x, *args, **kwargs)


@around("keras.src.trainers.epoch_iterator:EpochIterator", "__init__")
def find_steps(original: Function, steps: Any, *args: Any, **kwargs: Any) -> None:
    """No callback can tell when `fit` makes an iterator, or how far it is.

    So a starting `fit` is handed its first `EpochIterator`, which is for training.
    """
    run, _starting.value = _starting.value, None
    original(steps, *args, **kwargs)
    if run is not None:
        run.steps, steps._tfdata_run = steps, run
        run.fit_epochs.drops_iterators = bool(
            steps.steps_per_epoch is None and steps._num_batches
        )


@around("keras.src.trainers.epoch_iterator:EpochIterator", "__iter__")
def before_epoch(original: Function, steps: Any) -> Any:
    """Optimizers bypass `assign`, and one iterator may serve many epochs."""
    result = original(steps)
    for stage in epochs.stages_in(getattr(steps.data_adapter, "_dataset", None)):
        stage.contents.catch_up()
    for dependency in list(read_by_loaders):
        dependency.refresh()
    if (run := getattr(steps, "_tfdata_run", None)) and run.has_begun:
        steps._epoch_iterator = run.watch(steps._epoch_iterator)
    return result
