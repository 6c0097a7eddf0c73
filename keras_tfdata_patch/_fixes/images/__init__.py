"""Faults in the image functions."""

# An op's later fixes go around its earlier ones, so the order matters.
# isort: off
from keras_tfdata_patch._fixes.images import warps, colors, pixels  # noqa: F401
from keras_tfdata_patch._fixes.images import ragged, windows  # noqa: F401

# isort: on

PATCHES = windows.PATCHES
