"""Makes `BackupAndRestore` resume at the very step of its backup."""

import itertools
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._compat import fit_internals
from keras_tfdata_patch._core.aliases import Model, Tensor
from keras_tfdata_patch._datasets import cursors, training_state
from keras_tfdata_patch._datasets.backup_files import BackupFiles, TooLargeError
from keras_tfdata_patch._datasets.calendars import Calendar
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around


@around
def save_with_state(original: Function, keeper: Any) -> None:
    """`BackupAndRestore._save_model`."""
    if backups := getattr(keeper, "_tfdata_backups", None):
        backups.save(lambda: original(keeper))
    else:
        original(keeper)


@around
def delete_at_once(original: Function, keeper: Any, *args: Any, **kwargs: Any) -> None:
    """`BackupAndRestore.on_train_end`."""
    if keeper.delete_checkpoint:
        BackupFiles(keeper).void()
    original(keeper, *args, **kwargs)


class Backups(keras.callbacks.Callback):
    """Goes with Keras's callback, the keeper, through one call of `fit`."""

    def __init__(
        self, model: Model, keeper: Any, calendar: Calendar, given: dict[str, Any]
    ) -> None:
        super().__init__()
        self.set_model(model)
        self._keeper, self._calendar = keeper, calendar
        self.may_fall_within_a_pass = bool(
            keeper.save_freq != "epoch" or given["steps_per_epoch"]
        )
        self._call = [int(given[x] or 0) for x in ("initial_epoch", "epochs")]
        self._input = cursors.describe(given["x"]) + [
            f"{name}={value}"
            for name, value in (
                ("batch_size", given["batch_size"]),
                ("steps_per_epoch", given["steps_per_epoch"]),
                ("steps_per_execution", model.steps_per_execution),
                ("backend", native.name),  # Each reads ahead in its own way.
            )
        ]
        self._is_endless = not isinstance(x := given["x"], tf.data.Dataset) or (
            x.cardinality() == tf.data.INFINITE_CARDINALITY
        )
        #: The `EpochIterator` of the training data.
        self.steps: Any = None
        self._callbacks: list[Any] = []
        self._cursor: cursors.Cursor | None = None
        #: The steps that this epoch has had, or 0 between epochs.
        self._done = 0
        #: The random states from which the iterator was made.
        self._opening: dict[str, Any] = {}
        #: A backup that waits for its epoch's end, and the step of one that is staged.
        self._is_due, self._staged_at = False, 0
        #: Callbacks that come after the keeper may change what it has just saved.
        #: Once they have done so, backups wait for them.
        self._is_followed = self._waits = False
        #: How to write the backup that they may outdate, and its state's checksum.
        self._open: tuple[Callable[[], None], int | None] | None = None
        self._saved: dict[str, Any] | None = None
        self._cursor_state: dict[str, Any] | None = None

    def __enter__(self) -> "Backups":
        self._folder = os.fspath(self._keeper.backup_dir)
        finished = self.model.__dict__.setdefault("_tfdata_fits", {})
        #: The calls of `fit` that this model has finished with this folder.
        self._earlier = finished.setdefault(self._folder, [])
        self._files = BackupFiles(self._keeper)
        self._files.recover()
        calls, place = self._files.earlier_calls(), len(self._earlier)
        if calls[place : place + 1] == [self._call]:
            # The script is run again, and the backup is of one of its later calls.
            folder = os.path.join(self._folder, f"fit-{place}")
            fit_internals.move_backups(self._keeper, folder)
            self._files = BackupFiles(self._keeper)
            self._files.recover()
        self._keeper._tfdata_backups = self
        return self

    def __exit__(self, *_: object) -> None:
        fit_internals.move_backups(self._keeper, self._folder)
        self._keeper._tfdata_backups = self._calendar.training.on_open = None
        self.steps = self._cursor = None
        self.model._initial_epoch = None  # Keras would start the next `fit` there too.

    def join(self, callbacks: list[Any]) -> list[Any]:
        """Puts the keeper after the callbacks whose state it keeps, and us last."""
        self._callbacks = callbacks
        last = max(
            place
            for place, callback in enumerate(callbacks)
            if callback is self._keeper or training_state.has_state(callback)
        )
        before = [x for x in callbacks[: last + 1] if x is not self._keeper]
        later = callbacks[last + 1 :]
        self._is_followed = any(map(training_state.may_write, later))
        return [*before, self._keeper, *later, self]

    @property
    def _is_kept(self) -> bool:
        """Whether Keras has an iterator that it will use in the next epoch too."""
        steps = self.steps
        return bool(steps.steps_per_epoch) and steps._current_iterator is not None

    # Saving.

    def save(self, save_model: Callable[[], None]) -> None:
        if self._waits:
            self._open = save_model, None
            return
        self._write(save_model)
        if self._is_followed:
            self._open = save_model, training_state.checksum(self.model)

    def _after_callbacks(self) -> None:
        if self._open:
            (save_model, checksum), self._open = self._open, None
            if self._waits or checksum != training_state.checksum(self.model):
                self._waits = True
                self._write(save_model)

    def _write(self, save_model: Callable[[], None]) -> None:
        if self._keeper._current_epoch > self._calendar.epoch:
            self._done = 0
        steps, done = self.steps, self._done
        if self.model.stop_training and self._keeper.delete_checkpoint:
            return  # A run that resumed from here would not know to stop.
        length = steps.data_adapter.num_batches
        # Keras cannot resume into an epoch that has no step left.
        self._is_due = bool(done) and (
            done >= (steps.steps_per_epoch or done + 1)
            or steps._steps_seen >= (length or steps._steps_seen + 1)
        )
        if self._is_due:
            return
        self._commit()
        state = self._get_state()
        try:
            self._files.stage(state, self._earlier, save_model)
        except TooLargeError:
            state["cursor"] = "a part of its iterator holds more than 2 GB"
            self._files.stage(state, self._earlier, save_model)
        if not done or length or (steps.steps_per_epoch and self._is_endless):
            self._files.commit()
        else:
            self._staged_at = done  # Only the next step shows that there is one.

    def _commit(self) -> None:
        if 0 < self._staged_at < self._done:
            self._files.commit()
        self._staged_at = 0

    def _get_state(self) -> dict[str, Any]:
        steps = self.steps
        seen = steps._steps_seen if self._done or self._is_kept else 0
        cursor: Any = "its input has no checkpoint"
        if self._cursor and seen:
            cursor = self._cursor.get_state(seen)
        return {
            "step": [self._keeper._current_epoch, self._done],
            "input": self._input,
            "calendar": self._calendar.get_state(),
            "training": training_state.get_state(self.model, self._callbacks),
            "length": steps._num_batches,
            "adapter_epoch": fit_internals.adapter_epoch(steps),
            "is_kept": self._is_kept,
            "seen": seen,
            "cursor": cursor,
            "opening": self._opening,
            "waits": self._waits,
        }

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._keeper._current_epoch = epoch  # Keras leaves it at 0 in a resumed run.
        self._calendar.training.on_open = self._on_open

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._after_callbacks()
        if self._staged_at < self._done:
            self._commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._is_due or self._staged_at:
            self._keeper._save_model()
        self._after_callbacks()

    def on_train_end(self, logs: Any = None) -> None:
        if self._keeper.delete_checkpoint:
            self._earlier.append(self._call)

    def watch(self, steps: Iterator[Any]) -> Iterator[Any]:
        """The steps of one epoch, without those that the broken run has done."""
        self._done = 0
        saved, self._saved = self._saved, None
        if saved and (saved["seen"] or saved["is_kept"]):
            self._resume(steps, saved)
        del saved  # It may hold the buffers of an iterator.
        opening = training_state.get_random_states() | {
            "is_open": self._is_kept,
            "adapter_epoch": fit_internals.adapter_epoch(self.steps),
        }
        for step in steps:
            if self.steps._steps_seen == self.steps.steps_per_execution:
                self._opening = opening
            self._done += self.steps.steps_per_execution
            yield step

    # Restoring.

    def on_train_begin(self, logs: Any = None) -> None:
        if (saved := self._files.read()) is None:
            return
        if saved["seen"] and saved["input"] != self._input:
            pairs = itertools.zip_longest(saved["input"], self._input, fillvalue="none")
            then, now = next((a, b) for a, b in pairs if a != b)
            raise self._misfit(f"it had `{then}` where this one has `{now}`")
        self._waits = saved["waits"]
        fit_internals.set_adapter_epoch(self.steps, saved["adapter_epoch"])
        self._calendar.set_state(saved["calendar"], goes_on=bool(saved["seen"]))
        training_state.set_state(self.model, self._callbacks, saved["training"])
        if saved["input"] == self._input:
            self.steps._num_batches, self._saved = saved["length"], saved

    def _misfit(self, cause: str) -> ValueError:
        return ValueError(
            f"The backup in '{self._keeper.backup_dir}' was written partway through "
            f"another dataset: {cause}. Give `fit` the dataset as it was, or delete "
            "the folder to start anew. Its weights are in "
            f"'{self._keeper._weights_path}'."
        )

    def _on_open(self, handle: Tensor) -> None:
        state, self._cursor_state = self._cursor_state, None
        is_plain = isinstance(self.steps.data_adapter._dataset, tf.data.Dataset)
        if is_plain and self.may_fall_within_a_pass:
            self._cursor = cursors.Cursor(handle, self.steps)
        if self._cursor and state:
            try:
                self._cursor.set_state(state)
            except (tf.errors.OpError, ValueError) as error:
                raise self._misfit(f"its iterator does not fit ({error})") from error

    def _resume(self, generator: Iterator[Any], saved: dict[str, Any]) -> None:
        steps, (_, done), seen = self.steps, saved["step"], saved["seen"]
        if done:  # Callbacks have begun this epoch for a second time.
            self.model.load_weights(self._keeper._weights_path)
            training_state.build_metrics(self.model, steps, saved["training"])
            training_state.set_state(self.model, self._callbacks, saved["training"])
            training_state.set_metrics(self.model, saved["training"])
            self._keeper._last_batch_seen, self._done = done - 1, done
        self._opening, states = saved["opening"], training_state.get_random_states()
        training_state.set_random_states(self._opening)
        fit_internals.set_adapter_epoch(steps, self._opening["adapter_epoch"])
        cursor = cursors.usable(
            saved["cursor"], getattr(steps.data_adapter, "_dataset", None)
        )
        self._cursor_state = None if isinstance(cursor, str) else cursor
        before = training_state.get_random_states()
        if saved["is_kept"]:
            steps._current_iterator = iter(steps._get_iterator())
            steps._steps_seen = seen - done
        if self._opening["is_open"]:
            training_state.set_random_states(self._opening)
        # Keras's loop only counts. It is the steps that read.
        counted = list(itertools.islice(generator, done // steps.steps_per_execution))
        if seen and isinstance(cursor, str):
            iterator = counted[-1][-1] if counted else steps._current_iterator
            self._skip(iterator, seen, cursor)
        fit_internals.set_adapter_epoch(steps, saved["adapter_epoch"])
        after = training_state.get_random_states()
        # What the input itself draws from is now where the input has brought it.
        for name in ("python", "numpy"):
            if pickle.dumps(before[name]) != pickle.dumps(after[name]):
                states[name] = after[name]
        training_state.set_random_states(states)

    def _skip(self, iterator: Iterator[Any], seen: int, cause: str) -> None:
        warnings.warn(
            f"To resume from its backup, `fit` reads {seen} batches again and drops "
            f"them, because {cause}. The run ends as the unbroken one if the input "
            "gives the same batches again.",
            stacklevel=2,
        )
        count = seen // fit_internals.steps_per_item(self.steps)
        if sum(1 for _ in itertools.islice(iterator, count)) < count:
            raise self._misfit(f"this one has fewer than {seen} batches")
