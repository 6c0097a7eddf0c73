"""The private parts of AutoGraph, and of the Keras layers that take callables."""

from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status
from tensorflow.python.autograph.impl.api import tf_convert

from keras_tfdata_patch._compat.attributes import require_attributes

__all__ = ["ControlStatusCtx", "Status", "tf_convert"]

require_attributes({"keras.layers:TextVectorization": "_encoding _split _standardize"})
