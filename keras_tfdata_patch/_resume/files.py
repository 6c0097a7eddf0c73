"""The files of a backup, which change together or not at all.

Keras keeps the weights in one file and the epoch in another, and we add a state
file for each process. A process first writes all three under names that start with
`next-`. Renaming the epoch's file to `ready-` commits them, and any process that
finds such a file moves the three into place. So after a kill at any moment, all
processes that share the folder find the same step in it.
"""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._native import native

State = dict[str, Any]

#: Format 1 also held an iterator, which is not read.
_FORMAT = 2
_MARK = "keras_tfdata_patch"
_gfile = tf.io.gfile
#: Another process has moved or removed the file first.
_unless_done = contextlib.suppress(tf.errors.NotFoundError)


def _write(path: str, state: State) -> None:
    """Writes a TFRecord file with a record for each array, and the rest as JSON."""
    with tf.io.TFRecordWriter(path) as writer:

        def write_array(value: Any) -> State:
            array = np.asarray(value)
            writer.write(array.tobytes())  # A serialised tensor is limited to 2 GB.
            return {"dtype": array.dtype.name, "shape": array.shape}

        writer.write(json.dumps(state, default=write_array))


def _read(path: str) -> State:
    *records, text = tf.data.TFRecordDataset(path).as_numpy_iterator()
    records.reverse()

    def read_array(value: State) -> Any:
        if value.keys() == {"dtype", "shape"}:
            flat = np.frombuffer(records.pop(), value["dtype"])
            return flat.reshape(value["shape"]).copy()[()]
        if value.keys() == {"tensor", "numpy"}:  # Format 1.
            record = records.pop()
            if value["numpy"]:
                return np.array(tf.io.parse_tensor(record, value["tensor"]))[()]
        return value

    return dict(json.loads(text, object_hook=read_array))


def _read_json(path: str) -> State:
    with _gfile.GFile(path) as file:
        return dict(json.load(file))


def _mark_in(metadata: str) -> State | None:
    """Returns our entry in Keras's file. A state file of that step has it too."""
    return _read_json(metadata).get(_MARK) if _gfile.exists(metadata) else None


def _staged(path: str, rank: int, prefix: str = "next") -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f"{prefix}-{rank}.{name}")


class BackupFiles:
    """Reads and writes the folder of one `BackupAndRestore` callback."""

    def __init__(self, callback: Any) -> None:
        self._callback, self._rank = callback, native.rank()
        self._weights = callback._weights_path
        self._metadata = callback._training_metadata_path

    def _state(self, rank: int) -> str:
        return os.path.join(self._callback.backup_dir, f"state-{rank}.tfrecord")

    def stage(self, state: State, save_model: Callable[[], None]) -> None:
        """Writes a backup that does not count until it is committed."""
        callback, metadata = self._callback, _staged(self._metadata, self._rank)
        _gfile.makedirs(callback.backup_dir)
        state["mark"]["format"] = _FORMAT
        _write(_staged(self._state(self._rank), self._rank), state)
        keeps_copy = callback.double_checkpoint
        callback._weights_path = _staged(self._weights, self._rank)
        callback._training_metadata_path, callback.double_checkpoint = metadata, False
        try:
            save_model()
        finally:
            callback._weights_path = self._weights
            callback._training_metadata_path = self._metadata
            callback.double_checkpoint = keeps_copy
        content = _read_json(metadata) | {_MARK: state["mark"]}
        with _gfile.GFile(metadata, "w") as file:
            json.dump(content, file)

    def replace_state(self, state: State) -> None:
        """Replaces the state of the last backup, whether or not it is committed."""
        path = self._state(self._rank)
        staged, new = _staged(path, self._rank), _staged(path, self._rank, "new")
        with _unless_done:
            _write(new, state)
            _gfile.rename(new, staged if _gfile.exists(staged) else path, True)

    def commit(self) -> None:
        staged = _staged(self._metadata, self._rank)
        with _unless_done:
            _gfile.rename(staged, _staged(self._metadata, self._rank, "ready"), True)
        self._move_into_place(self._rank)

    def _move_into_place(self, rank: int) -> None:
        for path in (self._weights, self._state(rank), self._metadata):
            staged = _staged(path, rank, "ready" if path == self._metadata else "next")
            with _unless_done:
                if self._callback.double_checkpoint and _gfile.exists(staged):
                    with _unless_done:
                        _gfile.copy(path, f"{path}.bkp", overwrite=True)
                _gfile.rename(staged, path, overwrite=True)

    def recover(self) -> None:
        """Finishes what a killed run was doing, and replaces a damaged backup."""
        for rank in range(native.process_count()):
            if _gfile.exists(_staged(self._metadata, rank, "ready")):
                self._move_into_place(rank)
        if not (mark := _mark_in(self._metadata)):
            return
        if not _gfile.exists(self._weights):  # It was being deleted.
            with _unless_done:
                _gfile.remove(self._metadata)
        elif mark["format"] > _FORMAT:
            raise ValueError(
                f"The backup in '{self._callback.backup_dir}' was written by a later "
                "release of keras_tfdata_patch. Install that release to restore it."
            )
        elif not self._find(mark) and self._find(_mark_in(f"{self._metadata}.bkp")):
            for path in (self._weights, self._metadata):
                _gfile.copy(f"{path}.bkp", copy := _staged(path, self._rank), True)
                _gfile.rename(copy, path, overwrite=True)

    def void(self) -> None:
        """Ends the backup in one step. Deleting its folder takes several."""
        with _unless_done:
            _gfile.remove(self._weights)

    def mark(self) -> State | None:
        """Backups of plain Keras, and of release 0.2, have none."""
        return _mark_in(self._metadata)

    def read(self) -> State | None:
        """Returns the state that belongs to the weights, if any process wrote it."""
        return self._find(self.mark())

    def _find(self, mark: State | None) -> State | None:
        if mark is None:
            return None
        for rank in (self._rank, *range(native.process_count())):
            path = self._state(rank)
            # Another process may have committed the step while this one was writing.
            for file in (path, _staged(path, rank), f"{path}.bkp"):
                with contextlib.suppress(tf.errors.DataLossError, ValueError):
                    if _gfile.exists(file) and (state := _read(file))["mark"] == mark:
                        return state | {"rank": rank}
        return None
