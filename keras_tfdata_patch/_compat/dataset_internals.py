"""The private parts of `tf.data` that lie below its `Dataset` classes."""

import re
from collections.abc import Iterable

from tensorflow.core.framework.dataset_options_pb2 import Options as OptionsProto
from tensorflow.core.framework.tensor_pb2 import TensorProto

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._patching import MissingTargetError, resolve

__all__ = ["OptionsProto", "TensorProto"]

# Every `Dataset` class calls its op through one of these modules.
_MODULES = (
    "tensorflow.python.ops.gen_dataset_ops",
    "tensorflow.python.ops.gen_experimental_dataset_ops",
)
_OWNERS = {name: module for module in _MODULES for name in vars(resolve(module))}


def op_targets(names: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """The module and the name of each op's Python function, for a `Patch`."""
    try:
        return tuple((_OWNERS[name], name) for name in names)
    except KeyError as error:
        raise MissingTargetError(f"the `tf.data` op {error} is missing") from None


#: The ops that consume a dataset.
READERS = (
    "make_iterator",
    "multi_device_iterator_init",
    "reduce_dataset",
    "dataset_to_single_element",
    "get_element_at_index",
    "save_dataset",
    "dataset_to_tf_record",
)
#: The ops that hand a dataset to the workers of the service.
SENDERS = ("register_dataset_v2", "distributed_save")
#: The ops that make a dataset, or carry one to another device.
STAGES = (
    *(
        name
        for name in _OWNERS
        if re.fullmatch(r"(?!experimental)[a-z]\w*_dataset(_v\d)?", name)
        and name not in (*READERS, *SENDERS)
    ),
    "dataset_to_graph_v2",
    "dataset_from_graph",
    "wrap_dataset_variant",
)

require_attributes(
    {
        "keras.src.trainers.epoch_iterator:EpochIterator": (
            "_current_iterator _epoch_iterator"
        ),
    }
)
