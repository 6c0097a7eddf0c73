"""The private parts of TensorFlow and Keras by which graphs follow weights."""

from tensorflow.core.function.trace_type import from_value as type_of

from keras_tfdata_patch._compat.attributes import require_attributes

__all__ = ["type_of"]

require_attributes(
    {
        "tensorflow.core.function.capture.capture_container:FunctionCaptures": (
            "by_val_internal"
        ),
    }
)
