"""Lets people's own layers test graph tensors with Python's `if` and `while`."""

from keras_tfdata_patch._autograph import conversion, guards, numbers
