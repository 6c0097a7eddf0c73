"""Lets models hold layers that only a graph can run, and trains such models."""

from keras_tfdata_patch._graph_only import layers, training
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Patch

_ENCODERS = tuple(
    f"keras.layers:{name}"
    for name in (
        "CategoryEncoding",
        "Discretization",
        "HashedCrossing",
        "Hashing",
        "IntegerLookup",
        "StringLookup",
        "TextVectorization",
    )
)

PATCHES = (
    (
        Patch(
            (*_ENCODERS, "keras.layers:InputLayer"),
            "__init__",
            layers.accept_ragged_and_sparse,
            reason="They refuse `ragged=True` and `sparse=True`, even for a pipeline.",
        ),
        Patch(
            _ENCODERS,
            "call",
            layers.refuse_native_call,
            reason="The native backend has no ragged or sparse tensor to return.",
        ),
        Patch(
            "keras:Model",
            ("fit", "evaluate", "predict"),
            training.split_model,
            reason="The front of a model that takes strings must run in `tf.data`.",
        ),
        Patch(
            "keras.src.trainers.epoch_iterator:EpochIterator",
            "__init__",
            training.map_front,
            reason="Only here are arrays, datasets and validation data all batches.",
        ),
        Patch(
            ("keras.src.models.functional:Functional", "keras:Sequential"),
            "call",
            training.call_back_of_model,
            reason="A step gets what the front has made, and must run only the rest.",
        ),
        Patch(
            "keras:Model",
            "__call__",
            training.explain_call_on_strings,
            reason="Its error would not say that strings need a graph.",
        ),
    )
    if native.is_foreign
    else ()
)
