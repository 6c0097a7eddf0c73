"""Text and audio of any length: ragged batches, and helpers written in NumPy."""

from keras_tfdata_patch._fixes.sequences import numpy_helpers, python_calls

PATCHES = (*numpy_helpers.PATCHES, *python_calls.PATCHES)
