"""Lets models hold layers that only a graph can run, and exports such models."""

from keras_tfdata_patch._export import archives, graph_only, internals, resources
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
    Patch(
        internals.BACKEND_ARCHIVE,
        internals.TRACK_LAYER,
        archives.track_layer,
        reason="An endpoint that is a plain graph must read the archive's variables.",
        needed=native.is_foreign,
    ),
    Patch(
        internals.BACKEND_ARCHIVE,
        internals.ADD_ENDPOINT,
        archives.add_endpoint,
        reason="The backend's converter has no strings, tables or TensorFlow ops.",
        needed=native.is_foreign,
    ),
    Patch(
        internals.BACKEND_ARCHIVE,
        internals.ADD_ENDPOINT,
        archives.trace_as_pipeline,
        reason="Decoded images of unknown size need the fixes that a pipeline has.",
        needed=not native.is_foreign,
    ),
    Patch(
        internals.ARCHIVE,
        "track_and_add_endpoint",
        archives.track_and_add_endpoint,
        reason="On PyTorch it goes straight to `torch_xla`.",
        needed=internals.NEEDS_TORCH_XLA,
    ),
    Patch(
        internals.ARCHIVE,
        "_convert_to_tf_variable",
        archives.convert_variable,
        reason="TensorFlow cannot read a PyTorch parameter.",
        needed=internals.NEEDS_TORCH_XLA,
    ),
    Patch(
        internals.GRAPH_VIEW,
        "_breadth_first_traversal",
        resources.track_captured,
        reason="TensorFlow does not find the tables and weights of native layers.",
    ),
    Patch(
        (*_ENCODERS, "keras.layers:InputLayer"),
        "__init__",
        graph_only.accept_ragged_and_sparse,
        reason="They refuse `ragged=True` and `sparse=True`, even for a pipeline.",
        needed=native.is_foreign,
    ),
    Patch(
        _ENCODERS,
        "call",
        graph_only.refuse_native_call,
        reason="The native backend has no ragged or sparse tensor to return.",
        needed=native.is_foreign,
    ),
    Patch(
        "keras:Model",
        ("fit", "evaluate", "predict"),
        graph_only.explain_string_inputs,
        reason="Its error would not say that a model of strings runs only in a graph.",
        needed=native.is_foreign,
    ),
    Patch(
        "keras:Model",
        "__call__",
        graph_only.explain_call_on_strings,
        reason="Its error would not say that a model of strings runs only in a graph.",
        needed=native.is_foreign,
    ),
)
