"""The files of a backup, which change together or not at all.

Keras keeps the weights in one file and the epoch in another, and we add a third.
All are first written under other names. Renaming the epoch's file to `ready.`
commits them, and whoever finds that file moves the three into place.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._native import native

_FORMAT = 1
_gfile = tf.io.gfile
#: The limit of a protocol buffer.
_MOST_BYTES = 2**31 - 1


class TooLargeError(Exception):
    """A value does not fit into one record."""


def _write(path: str, state: dict[str, Any]) -> None:
    """A TFRecord file with a record for each tensor, and last the rest as JSON."""
    with tf.io.TFRecordWriter(path) as writer:

        def write_tensor(value: Any) -> dict[str, Any]:
            tensor = tf.convert_to_tensor(value)
            record = tf.io.serialize_tensor(tensor).numpy()
            if not 0 < len(record) <= _MOST_BYTES:
                raise TooLargeError
            writer.write(record)
            return {"tensor": tensor.dtype.name, "numpy": not tf.is_tensor(value)}

        writer.write(json.dumps(state, default=write_tensor))


def _read(path: str) -> dict[str, Any]:
    *records, text = tf.data.TFRecordDataset(path)
    records.reverse()

    def read_tensor(value: dict[str, Any]) -> Any:
        if value.keys() != {"tensor", "numpy"}:
            return value
        tensor = tf.io.parse_tensor(records.pop(), value["tensor"])
        return np.array(tensor)[()] if value["numpy"] else tensor

    state: dict[str, Any] = json.loads(text.numpy(), object_hook=read_tensor)
    return state


def _renamed(path: str, prefix: str) -> str:
    folder, name = os.path.split(path)
    # Processes that share the folder must not take each other's files.
    return os.path.join(folder, f"{prefix}-{native.rank()}.{name}")


class BackupFiles:
    def __init__(self, keeper: Any) -> None:
        self._keeper = keeper
        self._weights = keeper._weights_path
        self._metadata = keeper._training_metadata_path
        self._state = os.path.join(keeper.backup_dir, f"state-{native.rank()}.tfrecord")

    def stage(
        self, state: dict[str, Any], earlier: list[Any], save_model: Callable[[], None]
    ) -> None:
        """Writes a backup that does not count yet."""
        keeper, metadata = self._keeper, _renamed(self._metadata, "next")
        _gfile.makedirs(keeper.backup_dir)
        mark = {"format": _FORMAT, "step": state["step"], "earlier_calls": earlier}
        _write(_renamed(self._state, "next"), state | {"mark": mark})
        before = keeper.double_checkpoint
        keeper._weights_path = _renamed(self._weights, "next")
        keeper._training_metadata_path, keeper.double_checkpoint = metadata, False
        try:
            save_model()
        finally:
            keeper._weights_path, keeper.double_checkpoint = self._weights, before
            keeper._training_metadata_path = self._metadata
        keras_part = _read_json(metadata)
        with _gfile.GFile(metadata, "w") as file:
            json.dump(keras_part | {"keras_tfdata_patch": mark}, file)

    def commit(self) -> None:
        names = (_renamed(self._metadata, prefix) for prefix in ("next", "ready"))
        _gfile.rename(*names, overwrite=True)
        self._move_into_place()

    def _move_into_place(self) -> None:
        moves = {self._weights: "next", self._state: "next", self._metadata: "ready"}
        for path, prefix in moves.items():
            if _gfile.exists(staged := _renamed(path, prefix)):
                if self._keeper.double_checkpoint and _gfile.exists(path):
                    _gfile.copy(path, f"{path}.bkp", overwrite=True)
                _gfile.rename(staged, path, overwrite=True)

    def recover(self) -> None:
        """Finishes what a killed run was doing."""
        if _gfile.exists(_renamed(self._metadata, "ready")):
            self._move_into_place()
        elif self._mark() and not _gfile.exists(self._weights):
            _gfile.remove(self._metadata)

    def void(self) -> None:
        """Ends the backup in one step. Deleting its folder takes several."""
        if native.rank() == 0 and _gfile.exists(self._weights):
            _gfile.remove(self._weights)

    def _mark(self) -> dict[str, Any] | None:
        if not _gfile.exists(self._metadata):
            return None
        return _read_json(self._metadata).get("keras_tfdata_patch")

    def earlier_calls(self) -> list[Any]:
        """The calls of `fit` that its model had finished with this folder."""
        return list((self._mark() or {}).get("earlier_calls", ()))

    def read(self) -> dict[str, Any] | None:
        """Our part. Backups of plain Keras, and of release 0.2, have none."""
        if (mark := self._mark()) is None:
            return None
        if mark["format"] != _FORMAT:
            raise ValueError(
                f"The backup in '{self._keeper.backup_dir}' was written by a later "
                "release of keras_tfdata_patch. Install that release to restore it."
            )
        # Keras goes back to the copy if it cannot read the weights.
        for path in filter(_gfile.exists, (self._state, f"{self._state}.bkp")):
            try:
                if (state := _read(path))["mark"] == mark:
                    return state
            except (tf.errors.DataLossError, ValueError):
                continue
        raise ValueError(
            f"The backup in '{self._keeper.backup_dir}' is incomplete: "
            f"'{self._state}' is missing, damaged, or of another step. To go on from "
            "its weights at the start of an epoch, delete the key "
            f"'keras_tfdata_patch' from '{self._metadata}'."
        )


def _read_json(path: str) -> dict[str, Any]:
    with _gfile.GFile(path) as file:
        content: dict[str, Any] = json.load(file)
    return content
