"""Keeps variables native, and lets graphs follow their values."""

from keras_tfdata_patch import _older_keras
from keras_tfdata_patch._compat import capture_internals
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Patch
from keras_tfdata_patch._weights import following, records, variables

_VARIABLE = "keras:Variable"

PATCHES = (
    Patch(
        (_VARIABLE, "keras.random:SeedGenerator"),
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
        _older_keras.DATA_LAYER,
        "convert_weight",
        variables.follow_adapted_state,
        reason="`Normalization` keeps its statistics in tensors, not variables.",
        while_tracing=True,
    ),
    Patch(
        "keras:Model",
        "_purge_model_variables",
        variables.note_emptied,
        reason="JAX's `fit` empties the variables that a trace may need to read.",
        needed=native.empties_variables,
    ),
    Patch(
        "keras:Model",
        ("fit", "evaluate", "predict"),
        variables.refill_on_error,
        reason="On JAX, an error in one of them would leave the model with no weights.",
        needed=native.empties_variables,
    ),
    Patch(
        "keras:Model",
        _older_keras.STATE_SYNC,
        variables.train,
        reason="A callback's look at the model would show pipelines its new weights.",
        needed=native.empties_variables,
    ),
    Patch(
        "keras:Model",
        "make_train_function",
        variables.mark_train_function,
        reason="Pipelines would see what a step assigns, without what it optimizes.",
        needed=native.has_parameters,
    ),
    Patch(
        "tensorflow.python.framework.func_graph",
        "func_graph_from_py_func",
        variables.watch_parameters,
        reason="What PyTorch computes from a parameter becomes a constant.",
        needed=native.has_parameters,
    ),
    Patch(
        "keras:Layer",
        "__getattribute__",
        records.watch_attributes,
        reason="What a trace reads from a layer becomes a constant, and may change.",
        while_tracing=True,
    ),
    Patch(
        *capture_internals.FETCHERS[0],
        following.fetch,
        reason="Weights and layers change while one iterator runs.",
        also=capture_internals.FETCHERS[1:],
    ),
    Patch(
        capture_internals.ITERATOR_SPECS,
        "to_tensors",
        following.pass_to_graph,
        reason="A `tf.function` fetches from the iterator that it is given.",
    ),
)
