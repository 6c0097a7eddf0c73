"""Makes `BackupAndRestore` resume at the very step of its backup.

A backup holds numbers, and never an iterator or an element: TensorFlow's iterator
checkpoints bring back stale caches and old paths, and some of them hang. So a
resumed `fit` makes its iterator as the broken run did, and skips to its position.
"""

from keras_tfdata_patch._resume import backups
