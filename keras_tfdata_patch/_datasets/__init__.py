"""Brings keys and current weights to the functions of `tf.data` pipelines."""

from collections.abc import Iterable

from keras_tfdata_patch._compat.dataset_internals import (
    READERS,
    SENDERS,
    STAGES,
    op_targets,
)
from keras_tfdata_patch._datasets import (
    checkpoints,
    fitting,
    functions,
    iteration,
    recording,
    service,
    transformations,
)
from keras_tfdata_patch._patching import Patch, Replacer

_DATA = "tensorflow.python.data"
_DATASET, _SPEC = "tensorflow.data:Dataset", "tensorflow.data:DatasetSpec"


def _op_patch(names: Iterable[str], replace: Replacer, reason: str) -> Patch:
    """A row for the Python functions of `tf.data` ops."""
    first, *others = op_targets(names)
    return Patch(*first, replace, reason, also=tuple(others))


PATCHES = (
    Patch(
        f"{_DATA}.ops.structured_function:StructuredFunctionWrapper",
        "__init__",
        functions.trace_pipeline_function,
        reason="A pipeline function runs on the CPU, and once per element.",
    ),
    Patch(
        "keras.src.random.seed_generator",
        "make_default_seed",
        functions.pass_over_default_seed,
        reason="`explain` would take it for a draw of the user's that is frozen.",
        while_tracing=True,
        in_place=True,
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
    _op_patch(
        STAGES,
        recording.record_stage,
        reason="An iterator can own its epoch only in a copy of the dataset.",
    ),
    Patch(
        _SPEC,
        "_to_tensor_list",
        recording.record_elements,
        reason="Datasets that are elements of another must be copied with it.",
    ),
    _op_patch(
        READERS,
        iteration.read,
        reason="Each reader needs an epoch of its own, and current weights.",
    ),
    Patch(
        _SPEC,
        "to_tensors",
        iteration.pass_to_graph,
        reason="A `tf.function` that is given a dataset is such a reader too.",
    ),
    Patch(
        "keras:Model",
        "fit",
        fitting.tell_epochs,
        reason="A resumed run would replay the draws and orders of its first epochs.",
    ),
    Patch(
        "keras:Model",
        ("evaluate", "predict"),
        fitting.use_one_epoch,
        reason="Their look at the first batch would use up the epoch that was set.",
    ),
    Patch(
        "keras.src.trainers.epoch_iterator:EpochIterator",
        "__init__",
        fitting.find_steps,
        reason="No callback can tell when `fit` makes an iterator, or how far it is.",
    ),
    Patch(
        "keras.src.trainers.epoch_iterator:EpochIterator",
        "__iter__",
        fitting.before_epoch,
        reason="Optimizers bypass `assign`, and one iterator may serve many epochs.",
    ),
    _op_patch(
        ["serialize_iterator"],
        checkpoints.save,
        reason="A checkpoint would lack the epoch, or refuse our copies of weights.",
    ),
    _op_patch(
        ["deserialize_iterator"],
        checkpoints.restore,
        reason="It must put the iterator back into its epoch.",
    ),
    _op_patch(
        SENDERS,
        service.send_to_workers,
        reason="Workers would repeat each other's draws, and keep old weights.",
    ),
)
