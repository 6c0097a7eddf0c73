"""Brings keys and current weights to the functions of `tf.data` pipelines."""

from keras_tfdata_patch._datasets import (
    checkpoints,
    functions,
    iteration,
    service,
    transformations,
)
from keras_tfdata_patch._patching import Patch

_DATA = "tensorflow.python.data"
_DATASET = f"{_DATA}.ops.dataset_ops:DatasetV2"

PATCHES = (
    Patch(
        f"{_DATA}.ops.structured_function:StructuredFunctionWrapper",
        "__init__",
        functions.trace_pipeline_function,
        reason="A pipeline function runs on the CPU, and once per element.",
    ),
    Patch(
        _DATASET,
        ("map", "flat_map", "interleave", "reduce"),
        transformations.key_elements,
        reason="A function that draws needs a key for each element.",
    ),
    Patch(
        (
            f"{_DATA}.ops.scan_op:_ScanDataset",
            f"{_DATA}.ops.readers:ParallelInterleaveDataset",
            f"{_DATA}.experimental.ops.batching:_MapAndBatchDataset",
        ),
        "__init__",
        transformations.key_elements_on_init,
        reason="TensorFlow also makes these stages without their `Dataset` method.",
    ),
    Patch(
        _DATASET,
        ("filter", "take_while"),
        transformations.key_predicate,
        reason="A predicate that draws needs a key, which must not be passed on.",
    ),
    Patch(
        _DATASET,
        "group_by_window",
        transformations.key_windows,
        reason="Each of its functions that draws needs keys of its own.",
    ),
    Patch(
        "keras.src.trainers.epoch_iterator:EpochIterator",
        "__iter__",
        iteration.before_epoch,
        reason="Optimizers bypass `assign`, and one iterator may serve many epochs.",
    ),
    Patch(
        _DATASET,
        ("_apply_debug_options", "get_single_element"),
        iteration.before_iteration,
        reason="Reading a dataset must start from current weights and new keys.",
    ),
    Patch(
        f"{_DATA}.ops.iterator_ops:OwnedIterator",
        "_serialize_to_tensors",
        checkpoints.save_iterator,
        reason="TensorFlow refuses to checkpoint a function that reads a variable.",
    ),
    Patch(
        _DATASET,
        "snapshot",
        iteration.warn_of_snapshot,
        reason="A snapshot would serve old weights in silence.",
    ),
    Patch(
        f"{_DATA}.experimental.ops.data_service_ops",
        "_register_dataset",
        service.send_to_workers,
        reason="Workers would repeat each other's draws, and keep old weights.",
    ),
)
