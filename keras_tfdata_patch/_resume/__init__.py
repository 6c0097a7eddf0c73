"""Makes `BackupAndRestore` resume at the very step of its backup.

A backup holds numbers, and never an iterator or an element: TensorFlow's iterator
checkpoints bring back stale caches and old paths, and some of them hang. So a
resumed `fit` makes its iterator as the broken run did, and skips to its position.
"""

from keras_tfdata_patch._patching import Patch
from keras_tfdata_patch._resume import backups

PATCHES = (
    Patch(
        "keras:Model",
        "fit",
        backups.fit_with_backups,
        reason="A resumed run would start its epoch and its data anew.",
    ),
    Patch(
        "keras.callbacks:BackupAndRestore",
        "_save_model",
        backups.save_with_state,
        reason="A backup lacks generators and the data's position, and can be torn.",
    ),
    Patch(
        "keras.callbacks:BackupAndRestore",
        "on_train_end",
        backups.delete_at_once,
        reason="A kill while it deletes the backup would leave half of one.",
    ),
)
