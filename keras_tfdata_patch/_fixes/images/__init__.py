"""Faults in the image functions."""

from keras_tfdata_patch._fixes.images import colors, pixels, warps, windows
