"""Decides when a backup is written, and what it holds."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Model
from keras_tfdata_patch._datasets import fitting
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._resume import internals, training_state
from keras_tfdata_patch._resume.files import BackupFiles, State
from keras_tfdata_patch._resume.positions import Position


@around("keras:Model", "fit")
def fit_with_backups(original: Function, model: Model, *args: Any, **kw: Any) -> Any:
    """A resumed run would start its epoch and its data anew."""
    with fitting.arguments_of_fit(original, model, args, kw) as (call, callbacks):
        with contextlib.ExitStack() as exits:
            for callback in list(callbacks):
                if isinstance(callback, keras.callbacks.BackupAndRestore):
                    backups = _Backups(model, callback, call.arguments)
                    exits.enter_context(backups).join(callbacks)
            return original(*call.args, **call.kwargs)


@around("keras.callbacks:BackupAndRestore", "_save_model")
def save_with_state(original: Function, callback: Any) -> None:
    """A backup lacks generators and the data's position, and can be torn."""
    if backups := getattr(callback, "_tfdata_backups", None):
        backups.save(lambda: original(callback))
    else:
        original(callback)


@around("keras.callbacks:BackupAndRestore", "on_train_end")
def delete_at_once(original: Function, callback: Any, *args: Any, **kw: Any) -> None:
    """A kill while it deletes the backup would leave half of one."""
    if callback.delete_checkpoint:
        BackupFiles(callback).void()
    original(callback, *args, **kw)


class _Backups(fitting.StepWatcher):
    """Accompanies one `BackupAndRestore` through one `fit`, as the last callback.

    Callbacks that come after Keras's may change what it has just saved. A backup
    waits for those of Keras whose state it holds, such as `ReduceLROnPlateau`. It
    does not wait for the user's, which may upload it or end the process. If one of
    those changes a weight, the backup is written again, and later ones do wait.
    """

    def __init__(self, model: Model, callback: Any, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.set_model(model)
        self._callback, self._position = callback, Position(model, callback, arguments)
        self._call = [int(arguments[x] or 0) for x in ("initial_epoch", "epochs")]
        self._is_endless = not isinstance(x := arguments["x"], tf.data.Dataset) or (
            x.cardinality() == tf.data.INFINITE_CARDINALITY
        )
        #: Keras's `_save_model`, while a backup waits for later callbacks.
        self._waiting: Callable[[], None] | None = None
        #: The same, with the state and the checksum, once the backup is written.
        self._written: tuple[Callable[[], None], State, int] | None = None
        self._waits_for_keras = self._waits_for_all = self._is_followed = False
        #: A backup was asked for at the last step of an epoch.
        self._is_due = False
        #: The step of a backup that is staged, and is not yet committed.
        self._staged_at = 0

    def __enter__(self) -> "_Backups":
        self._folder = os.fspath(self._callback.backup_dir)
        finished = self.model.__dict__.setdefault("_tfdata_fits", {})
        #: The calls of `fit` that this model has finished with this folder.
        self._earlier = finished.setdefault(self._folder, [])
        self._files = BackupFiles(self._callback)
        self._files.recover()
        calls = (self._files.mark() or {}).get("earlier_calls", [])
        place = len(self._earlier)
        if calls[place : place + 1] == [self._call]:
            # The script is run again, and the backup is of one of its later calls.
            folder = os.path.join(self._folder, f"fit-{place}")
            internals.move_backups(self._callback, folder)
            self._files = BackupFiles(self._callback)
            self._files.recover()
        self._callback._tfdata_backups = self
        return self

    def __exit__(self, *_: object) -> None:
        internals.move_backups(self._callback, self._folder)
        self._callback._tfdata_backups = None
        self.model._initial_epoch = None  # Keras would start the next `fit` there too.

    def join(self, callbacks: list[Any]) -> None:
        """Adds this callback to those of `fit`, which keep their order."""
        self._position.callbacks = list(callbacks)
        last = own = callbacks.index(self._callback)
        for place, callback in enumerate(callbacks):
            if place > own and training_state.has_state(callback):
                last = place
        self._is_followed = any(map(training_state.may_write, callbacks[last + 1 :]))
        self._waits_for_keras = last > own
        if self._waits_for_keras:
            ends = ("on_train_batch_end", "on_epoch_end")
            hooks = dict.fromkeys(ends, self._after_keras_callbacks)
            callbacks.insert(last + 1, keras.callbacks.LambdaCallback(**hooks))
        callbacks.append(self)

    def save(self, save_model: Callable[[], None]) -> None:
        """Writes a backup now or at the end of the epoch, when Keras asks for one."""
        self._waiting = save_model
        if not self._waits_for_keras:
            self._after_keras_callbacks()

    def _after_keras_callbacks(self, *_: Any, **__: Any) -> None:
        if self._waiting and not self._waits_for_all:
            save_model, self._waiting = self._waiting, None
            if state := self._write(save_model):
                self._written = save_model, state, self._checksum()

    def _after_all_callbacks(self) -> None:
        if self._written:
            (save_model, state, checksum), self._written = self._written, None
            now = training_state.get_state(self.model, self._position.callbacks)
            if checksum != self._checksum():
                self._waiting, self._waits_for_all = save_model, True
            elif _without_callbacks(now) != _without_callbacks(state["training"]):
                self._files.replace_state(state | {"training": now})
        if self._waiting:
            save_model, self._waiting = self._waiting, None
            self._write(save_model)

    def _checksum(self) -> int:
        return training_state.checksum(self.model) if self._is_followed else 0

    def _write(self, save_model: Callable[[], None]) -> State | None:
        """Writes a backup and returns its state, if a run could resume from here."""
        position, steps = self._position, self.run.steps
        if self._callback._current_epoch > self.run.fit_epochs.epoch:
            position.done = 0
        if self.model.stop_training and self._callback.delete_checkpoint:
            return None  # A run that resumed from here would not know to stop.
        done, length = position.done, steps.data_adapter.num_batches
        # Keras cannot resume into an epoch that has no step left.
        self._is_due = bool(done) and (
            done >= (steps.steps_per_epoch or done + 1)
            or steps._steps_seen >= (length or steps._steps_seen + 1)
        )
        if self._is_due:
            return None
        self._commit_earlier_step()
        state = position.get_state(self.run)
        state["mark"] = {"step": state["step"], "earlier_calls": self._earlier}
        self._files.stage(state, save_model)
        if not done or length or (steps.steps_per_epoch and self._is_endless):
            self._files.commit()
            self._staged_at = 0
        else:
            self._staged_at = done  # Only the next step shows that there is one.
        return state

    def _commit_earlier_step(self) -> None:
        if 0 < self._staged_at < self._position.done:
            self._files.commit()
            self._staged_at = 0

    def watch(self, steps: Iterator[Any]) -> Iterator[Any]:
        return self._position.watch(self.run, steps)

    def on_train_begin(self, logs: Any = None) -> None:
        if self._files.mark():
            self._position.restore(self.run, self._files.read())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._callback._current_epoch = epoch  # Keras leaves it at 0 in a resumed run.

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._after_all_callbacks()
        self._commit_earlier_step()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._is_due or self._staged_at:
            self._staged_at = 0
            self._callback._save_model()
        self._after_all_callbacks()

    def on_train_end(self, logs: Any = None) -> None:
        if self._callback.delete_checkpoint:
            self._earlier.append(self._call)


def _without_callbacks(training: State) -> bytes:
    return pickle.dumps(training | {"callbacks": None})
