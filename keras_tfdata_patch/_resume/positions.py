"""Notes how far `fit` has come in its data, and brings a resumed run there."""

import contextlib
import itertools
import pickle
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Model
from keras_tfdata_patch._datasets.fitting import Run
from keras_tfdata_patch._native import native
from keras_tfdata_patch._resume import exactness, internals, skipping, training_state
from keras_tfdata_patch._resume.files import State
from keras_tfdata_patch._resume.progress import Progress

_FROM_WEIGHTS = (
    "It goes on from the weights of the backup, with the data from its start."
)
_TOO_SLOW = (
    "skipping to its position would take over five minutes. It goes on with orders "
    "and draws that the run has not had. For an exact resume, shuffle file names or "
    "records before the maps that decode them, put `repeat()` after the shuffle, and "
    "read the data without a Python generator."
)


def _warn(cause: str) -> None:
    warnings.warn(f"`fit` cannot resume exactly, because {cause}", stacklevel=2)


class Position:
    """The place of one `fit` in its epoch, and in an iterator that may span epochs."""

    def __init__(self, model: Model, callback: Any, arguments: dict[str, Any]) -> None:
        self._model, self._callback, self._arguments = model, callback, dict(arguments)
        self._input = exactness.describe(model, arguments)
        self.callbacks: list[Any] = []
        #: The steps that this epoch has had, or 0 between epochs.
        self.done = 0
        #: The steps that Keras counts for its iterator, and that were not skipped.
        self._unread = 0
        #: The random states from which the iterator was made.
        self._opening: State = {}
        self._saved: State | None = None

    def get_state(self, run: Run) -> State:
        is_kept = _keeps_iterator(run.steps)
        seen = run.steps._steps_seen if self.done or is_kept else 0
        return self._input | {
            "step": [self._callback._current_epoch, self.done],
            "calendar": run.fit_epochs.get_state(),
            "training": training_state.get_state(self._model, self.callbacks),
            "length": run.steps._num_batches,
            "adapter_epoch": internals.adapter_epoch(run.steps),
            "is_kept": is_kept,
            "seen": seen,
            "unread": min(self._unread, seen),
            "opening": self._opening,
        }

    def restore(self, run: Run, saved: State | None) -> None:
        """Takes the state of a backup, before the first epoch begins."""
        if saved is None:
            return _warn(f"its state file is missing or damaged. {_FROM_WEIGHTS}")
        change = exactness.change_between(saved, self._input)
        causes = exactness.causes_in(self._arguments["x"], saved, self._input)
        if saved["rank"] != native.rank():
            causes.append("this process was killed before it wrote its random states")
            saved["training"]["random"] = training_state.get_random_states()
        if not training_state.set_state(self._model, self.callbacks, saved["training"]):
            causes.append("the model has other random layers than it had")
        if change or causes:
            _warn(f"{change}. {_FROM_WEIGHTS}" if change else f"{causes[0]}.")
        internals.set_adapter_epoch(run.steps, saved["adapter_epoch"])
        goes_on = bool(saved["seen"]) and not change
        run.fit_epochs.set_state(saved["calendar"], goes_on)
        if not change:
            run.steps._num_batches, self._saved = saved["length"], saved
        elif saved["seen"]:
            run.fit_epochs.start_anew()

    def watch(self, run: Run, steps: Iterator[Any]) -> Iterator[Any]:
        """Yields the steps of one epoch, without those that the broken run has done."""
        self.done = 0
        saved, self._saved = self._saved, None
        if saved and (saved["seen"] or saved["is_kept"]):
            self._resume(run, steps, saved)
        opening = training_state.get_random_states() | {
            "is_open": _keeps_iterator(run.steps),
            "adapter_epoch": internals.adapter_epoch(run.steps),
        }
        for step in steps:
            if run.steps._steps_seen == run.steps.steps_per_execution:
                self._opening, self._unread = opening, 0
            self.done += run.steps.steps_per_execution
            yield step

    def _resume(self, run: Run, generator: Iterator[Any], saved: State) -> None:
        model, steps, (_, done) = self._model, run.steps, saved["step"]
        if done:  # Callbacks have begun this epoch for a second time.
            model.load_weights(self._callback._weights_path)
            training_state.set_state(model, self.callbacks, saved["training"])
            training_state.set_metrics(model, steps, saved["training"])
            self._callback._last_batch_seen, self.done = done - 1, done
        self._opening, self._unread = saved["opening"], saved.get("unread", 0)
        states = training_state.get_random_states()
        training_state.set_random_states(self._opening)
        internals.set_adapter_epoch(steps, self._opening["adapter_epoch"])
        before = training_state.get_random_states()
        if saved["is_kept"]:
            steps._current_iterator = self._iterator_at(run, saved["seen"])
            steps._steps_seen = saved["seen"] - done
        else:
            steps._get_iterator = lambda: self._iterator_at(run, saved["seen"])
        # Keras's loop only counts. It is the steps that read.
        list(itertools.islice(generator, done // steps.steps_per_execution))
        internals.set_adapter_epoch(steps, saved["adapter_epoch"])
        after = training_state.get_random_states()
        # What the input itself draws from is now where the input has brought it.
        for name in ("python", "numpy"):
            is_drawn_from = pickle.dumps(before[name]) != pickle.dumps(after[name])
            if is_drawn_from and self._unread < saved["seen"]:
                states[name] = after[name]
        training_state.set_random_states(states)

    def _iterator_at(self, run: Run, seen: int) -> Iterator[Any]:
        """Returns an iterator for Keras that has given the batches of `seen` steps."""
        steps = run.steps
        vars(steps).pop("_get_iterator", None)
        progress = Progress(exactness.may_start_anew(self._arguments))
        steps_per_item = internals.steps_per_item(steps)
        items = (seen - self._unread) // steps_per_item
        with contextlib.ExitStack() as exits:
            # A dataset skips when it is first read, so one item is left to read here.
            if items > 1 and skipping.can_skip(steps):
                dataset = skipping.without_first(
                    steps.data_adapter._dataset, (items - 1) * steps_per_item, progress
                )
                exits.enter_context(internals.reading_instead(steps, dataset))
                items = 1
            iterator = iter(steps._get_iterator())
            if self._opening["is_open"]:
                training_state.set_random_states(self._opening)
            is_long_enough = all(
                sum(1 for _ in itertools.islice(iterator, count)) == count
                for count in progress.chunks(items)
            )
        if is_long_enough and not progress.has_given_up:
            return iterator
        _warn(
            _TOO_SLOW if progress.has_given_up else "its data ends sooner than it did."
        )
        self._unread = seen
        run.fit_epochs.start_anew()
        if progress.has_given_up and not isinstance(
            self._arguments["x"], tf.data.Dataset
        ):
            return iterator  # A generator cannot start again.
        del iterator  # It may hold the lock of a cache.
        return iter(steps._get_iterator())


def _keeps_iterator(steps: Any) -> bool:
    """Whether Keras has an iterator that it will use in the next epoch too."""
    return bool(steps.steps_per_epoch) and steps._current_iterator is not None
