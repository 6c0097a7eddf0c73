"""What differs between JAX, PyTorch and TensorFlow as the native backend.

`native` is the adapter for the backend that Keras started with. No other
framework is imported, and no other module branches on the backend's name.
"""

import importlib

from keras_tfdata_patch._compat.keras_internals import NATIVE
from keras_tfdata_patch._native.base import Adapter

native: Adapter = importlib.import_module(f"{__name__}.{NATIVE}").ADAPTER
