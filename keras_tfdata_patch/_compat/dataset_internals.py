"""The private parts of `tf.data` that lie below its `Dataset` classes."""

import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.dataset_options_pb2 import Options as OptionsProto

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._patching import MissingTargetError, resolve


class UnknownInternalsError(RuntimeError):
    """TensorFlow works in another way than the releases that we know."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"TensorFlow {tf.__version__} has changed {what}, which keras_tfdata_patch "
            "relies on for random draws. Upgrade keras_tfdata_patch, or install an "
            "earlier TensorFlow."
        )


# Every `Dataset` class calls its op through one of these modules.
_MODULES = (
    "tensorflow.python.ops.gen_dataset_ops",
    "tensorflow.python.ops.gen_experimental_dataset_ops",
)
#: Unlike `tf.raw_ops`, it has our patches.
ops = resolve(_MODULES[0])
_OWNERS = {name: module for module in _MODULES for name in vars(resolve(module))}


def op_targets(*names: str) -> dict[str, Any]:
    """Returns the arguments of a `Patch` of the Python functions of these ops."""
    try:
        (owner, attribute), *others = ((_OWNERS[name], name) for name in names)
    except KeyError as error:
        raise MissingTargetError(f"the `tf.data` op {error} is missing") from None
    return {"owner": owner, "attribute": attribute, "also": tuple(others)}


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

INT64_SCALARS = {"output_types": [tf.int64], "output_shapes": [[]]}


def pose_as_file_reader() -> None:
    """Makes the function of a `flat_map` that is being traced pass for a reader.

    Sharding by file gives up on a branch of a `zip` that reads no file. It looks
    for a reader whose input is named like the function's argument, and then shards
    the input of the `flat_map`.
    """
    no_files = tf.constant([], tf.string, name="args_0_no_files")
    tf.raw_ops.TFRecordDataset(filenames=no_files, compression_type="", buffer_size=0)


def require_sharding_by_file(dataset: tf.Tensor) -> None:
    """Checks that such a function is still taken for a reader, in int64 `dataset`."""
    try:
        tf.raw_ops.AutoShardDataset(
            input_dataset=dataset,
            num_workers=2,
            index=0,
            auto_shard_policy=int(tf.data.experimental.AutoShardPolicy.FILE),
            **INT64_SCALARS,
        )
    except tf.errors.OpError as error:
        raise UnknownInternalsError("how it shards a dataset by file") from error


require_attributes(
    {
        "keras.src.trainers.epoch_iterator:EpochIterator": (
            "_epoch_iterator _num_batches _steps_seen"
        ),
    }
)
