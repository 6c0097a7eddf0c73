"""Runs Keras's ops and layers as TensorFlow when they are given graph tensors.

This is what the package is for. Read it in this order:

- `context` says where the current thread is, and `tracing` notices a trace begin.
- `ops` chooses a backend for each op call, and `layers` does so for each layer.
- `scopes` has the blocks that run on one side, or on the CPU.
- `hooks` names the functions by which all other parts join in.
"""

from keras_tfdata_patch import _older_keras
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import layers, ops, settings, tracing
from keras_tfdata_patch._native import compilers, native
from keras_tfdata_patch._patching import Patch

PATCHES = (
    Patch(
        "tensorflow.python.framework.func_graph",
        "func_graph_from_py_func",
        tracing.route_while_tracing,
        reason="Keras has no way to learn that a TensorFlow trace has begun.",
    ),
    Patch(
        "tensorflow.python.autograph.core.config",
        "CONVERSION_RULES",
        tracing.skip_this_package,
        reason="AutoGraph leaves Keras alone, but would rewrite this package.",
    ),
    Patch(
        "torch",
        "compile",
        compilers.keep_patches,
        reason="Patches that come and go would fail its guards in other threads.",
        in_place=True,
        needed=native.guards_compiled_code,
    ),
    Patch(
        tuple(keras_internals.TENSORFLOW_MODULES),
        "__class__",
        ops.routed_module_class,
        reason="Each op looks its implementation up in the backend's modules.",
        while_tracing=True,
    ),
    Patch(
        (
            "keras.src.ops.operation:ElementwiseUnaryOperation",
            "keras.src.ops.operation:ElementwiseBinaryOperation",
        ),
        "__call__",
        ops.route_call_fn,
        reason="Elementwise op classes take their native function at import.",
        while_tracing=True,
        needed=_older_keras.HAS_CALL_FN,
    ),
    Patch(
        "keras.ops",
        ("custom_gradient", *["grad"] * _older_keras.HAS_GRAD),
        ops.transform_at_each_call,
        reason="It would bind a function to the native backend for good.",
        also=(("keras", "remat"),),
        in_place=True,
        needed=native.is_foreign,
    ),
    Patch(
        "keras.ops",
        "vectorize",
        ops.transform_at_each_call,
        reason="It would bind a function to the native op, which no pipeline can run.",
        in_place=True,
    ),
    Patch(
        "keras:Layer",
        "__call__",
        layers.route_call,
        reason="A layer runs on the side that its inputs belong to.",
    ),
    Patch(
        "keras:Layer",
        "_maybe_build",
        layers.build_natively,
        reason="A layer that is built in a trace must still train natively.",
        while_tracing=True,
    ),
    Patch(
        "keras.utils:FeatureSpace",
        "_check_if_built",
        layers.finish_building_natively,
        reason="A reloaded one makes its encoders in its first call, in the graph.",
        while_tracing=True,
    ),
    Patch(
        _older_keras.DATA_LAYER,
        "__call__",
        layers.call_preprocessing_layer,
        reason="It casts ids, labels and masks, and switches a shared instance.",
        while_tracing=True,
        replaces=True,
    ),
    Patch(
        "keras.config",
        "backend",
        settings.answer_tensorflow,
        reason="Code that asks for the backend's name must take TensorFlow's path.",
        while_tracing=True,
        in_place=True,
        needed=native.is_foreign,
    ),
    Patch(
        "keras:Operation",
        "__new__",
        settings.new_natively,
        reason="Under NNX, a layer that is made in a trace would lack its state.",
        while_tracing=True,
        needed=_older_keras.USES_NNX,
    ),
    Patch(
        "keras.src.backend",
        "device_scope",
        settings.also_place_graph_ops,
        reason="`keras.device` would place only native ops.",
        while_tracing=True,
        needed=native.is_foreign,
    ),
    Patch(
        "keras.src.distribution.distribution_lib",
        "distribute_tensor",
        settings.skip_graph_tensors,
        reason="A native device layout cannot apply to a graph tensor.",
        while_tracing=True,
        needed=native.is_foreign,
    ),
    Patch(
        "keras.src.utils.backend_utils:DynamicBackend",
        "_backend",
        settings.dynamic_backend_name,
        reason="Built-in layers switch it for every thread, and may leave it so.",
        while_tracing=True,
        adds=True,
        needed=native.is_foreign,
    ),
)
