"""Keeps variables native, and lets graphs follow their values."""

from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Patch
from keras_tfdata_patch._weights import variables

_TRAINER = "keras.src.models.model:Trainer"
_VARIABLE = "keras.src.backend:Variable"

PATCHES = (
    Patch(
        (_VARIABLE, "keras.src.random.seed_generator:SeedGenerator"),
        "__init__",
        variables.create_natively,
        reason="State that is created in a trace must outlive the graph.",
        while_tracing=True,
    ),
    Patch(
        _VARIABLE,
        "value",
        variables.read_mirror,
        reason="A graph would keep the value that the variable had when traced.",
        while_tracing=True,
        needed=native.is_foreign,
    ),
    Patch(
        _VARIABLE,
        ("__array__", "__float__", "__int__"),
        variables.read_natively,
        reason="Asking for a variable's number must still give a number.",
        while_tracing=True,
        needed=native.is_foreign,
    ),
    Patch(
        _VARIABLE,
        "__array_priority__",
        variables.outrank_numpy,
        reason="`array * variable` would freeze the variable.",
        while_tracing=True,
        adds=True,
    ),
    Patch(
        _VARIABLE,
        "assign",
        variables.guard_assign,
        reason="Pipelines must see new values, and must not write graph tensors.",
        needed=native.is_foreign,
    ),
    Patch(
        keras_internals.DATA_LAYER,
        "convert_weight",
        variables.follow_adapted_state,
        reason="`Normalization` keeps its statistics in tensors, not variables.",
        while_tracing=True,
    ),
    Patch(
        _TRAINER,
        "_purge_model_variables",
        variables.note_emptied,
        reason="JAX's `fit` empties the variables that a trace may need to read.",
        needed=native.empties_variables,
    ),
)
