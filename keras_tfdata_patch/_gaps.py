"""Faults in Keras's TensorFlow backend, closed for graph tensors only."""

from keras_tfdata_patch._patching import Function


def closed(function: Function) -> Function:
    """Returns the version of a TensorFlow backend op to use on graph tensors."""
    return function
