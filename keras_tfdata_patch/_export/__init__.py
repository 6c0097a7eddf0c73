"""Exports a model as it was trained: with its preprocessing, in inference mode."""

from keras_tfdata_patch._export import (
    archives,
    feature_spaces,
    inference,
    internals,
    resources,
)
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Patch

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
        reason="An endpoint must give what a pipeline gives, also on 64 bits.",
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
        "keras:Model",
        "export",
        inference.export,
        reason="It would trace layers that augment by default, or lose its input.",
    ),
    Patch(
        "keras:Layer",
        "_get_call_context",
        inference.default_to_inference,
        reason="An exporter calls a model without saying that it does not train.",
    ),
    Patch(
        "keras:Model",
        "_default_save_signature",
        inference.default_signature,
        reason="`tf.saved_model.save` would serve a model that augments.",
        needed=not native.is_foreign,
    ),
    *feature_spaces.PATCHES,
)
