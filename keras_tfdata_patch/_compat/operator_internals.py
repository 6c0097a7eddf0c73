"""The private parts of TensorFlow that operators and indexing need."""

from tensorflow.python.ops.numpy_ops.np_array_ops import _getitem as numpy_getitem

__all__ = ["numpy_getitem"]
