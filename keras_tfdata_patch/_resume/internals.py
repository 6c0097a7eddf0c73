"""The private parts of `fit`, and of its callbacks, that a backup needs."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import keras

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._native import native
from keras_tfdata_patch._older_keras import STACKS_STEPS

_callbacks = keras.callbacks

#: What Keras's callbacks carry from epoch to epoch.
CALLBACK_STATE = {
    _callbacks.EarlyStopping: "best best_epoch best_weights stopped_epoch wait",
    _callbacks.ModelCheckpoint: "best",
    _callbacks.ReduceLROnPlateau: "best cooldown_counter wait",
    _callbacks.SwapEMAWeights: "_ema_weights_in_model",
}
_BACKUP_PATHS = (
    "_weights_path _prev_weights_path "
    "_training_metadata_path _prev_training_metadata_path"
)

require_attributes(
    {
        **{f"keras.callbacks:{x.__name__}": v for x, v in CALLBACK_STATE.items()},
        "keras:Model": "_initial_epoch _symbolic_build",
        "keras.callbacks:BackupAndRestore": (
            f"{_BACKUP_PATHS} _current_epoch _last_batch_seen _save_model"
        ),
        "keras.src.trainers.epoch_iterator:EpochIterator": (
            "_current_iterator _get_iterator"
        ),
    }
)
if not native.is_foreign:
    _TF_STEPS = "keras.src.backend.tensorflow.trainer:TFEpochIterator"
    require_attributes({_TF_STEPS: "_distribute_strategy _distributed_dataset"})


def move_backups(callback: Any, folder: str) -> None:
    """Has a `BackupAndRestore` keep its files in `folder`."""
    callback.backup_dir = folder
    for name in _BACKUP_PATHS.split():
        file = os.path.basename(getattr(callback, name))
        setattr(callback, name, os.path.join(folder, file))


def adapter_epoch(steps: Any) -> int | None:
    """The count by which newer releases shuffle arrays and a `PyDataset`."""
    return vars(steps.data_adapter).get("_epoch")


def set_adapter_epoch(steps: Any, epoch: int | None) -> None:
    if None not in (epoch, adapter_epoch(steps)):
        vars(steps.data_adapter)["_epoch"] = epoch


def steps_per_item(steps: Any) -> int:
    """For how many steps an item of the iterator of this `EpochIterator` serves."""
    is_stacked = STACKS_STEPS and type(steps).__name__ == "JAXEpochIterator"
    return int(steps.steps_per_execution) if is_stacked else 1


@contextlib.contextmanager
def reading_instead(steps: Any, dataset: Any) -> Iterator[None]:
    """Has an `EpochIterator` make its iterators over `dataset`, in a block."""
    places = [(steps.data_adapter, "_dataset", dataset)]
    if strategy := getattr(steps, "_distribute_strategy", None):
        distributed = strategy.experimental_distribute_dataset(dataset)
        places.append((steps, "_distributed_dataset", distributed))
    with contextlib.ExitStack() as exits:
        for owner, name, value in places:
            exits.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
