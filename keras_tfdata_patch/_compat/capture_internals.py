"""The private parts of TensorFlow and Keras by which graphs follow weights."""

from tensorflow.core.function.trace_type import from_value as type_of
from tensorflow.python.framework.ops import EagerTensor

from keras_tfdata_patch._compat.attributes import require_attributes

_ONE = "tensorflow.python.data.ops.iterator_ops"
_MANY = "tensorflow.python.data.ops.multi_device_iterator_ops"
#: The methods that every way to fetch an element goes through.
FETCHERS = (
    (f"{_ONE}:OwnedIterator", "_next_internal"),
    (f"{_ONE}:OwnedIterator", "get_next_as_optional"),
    (f"{_MANY}:OwnedMultiDeviceIterator", "get_next"),
    (f"{_MANY}:OwnedMultiDeviceIterator", "get_next_as_optional"),
)
ITERATOR_SPECS = ("tensorflow.data:IteratorSpec", f"{_MANY}:MultiDeviceIteratorSpec")

require_attributes(
    {
        "tensorflow.core.function.capture.capture_container:FunctionCaptures": (
            "by_ref_external by_val_internal"
        ),
        f"{_ONE}:OwnedIterator": "_iterator_resource",
        f"{_MANY}:OwnedMultiDeviceIterator": "_multi_device_iterator_resource",
        "keras:Layer": (
            "_layers _non_trainable_variables _seed_generators _trainable_variables"
        ),
    }
)
