"""Runs ops, layers, operators and indices as TensorFlow on graph tensors."""

from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._core import context
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Patch
from keras_tfdata_patch._routing import (
    autograph,
    constants,
    indexing,
    layers,
    operators,
    ops,
    preprocessing,
    settings,
)

_LAYER = "keras.src.layers.layer:Layer"
_AUTOGRAPH = "tensorflow.python.autograph"
_TENSORS = ("tensorflow:Tensor", "tensorflow:RaggedTensor")

PATCHES = (
    Patch(
        tuple(keras_internals.TENSORFLOW_TWINS),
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
        needed=keras_internals.HAS_CALL_FN,
    ),
    Patch(
        "keras.src.ops.core",
        ("custom_gradient", *["grad"] * keras_internals.HAS_GRAD),
        ops.transform_at_each_call,
        reason="It would bind a function to the native backend for good.",
        also=(("keras.src.backend.common.remat", "remat"),),
        in_place=True,
        needed=native.is_foreign,
    ),
    Patch(
        "keras.src.ops.numpy",
        "vectorize",
        ops.transform_at_each_call,
        reason="It would bind a function to the native op, which no pipeline can run.",
        in_place=True,
    ),
    Patch(
        "keras.src.backend.config",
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
        needed=keras_internals.USES_NNX,
    ),
    Patch(
        *keras_internals.X64_TARGET,
        keras_internals.answer_explicit_x64(context.routing),
        reason="Ops would truncate 64-bit elements to 32 bits.",
        while_tracing=True,
        needed=native.is_foreign,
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
        "tensorflow.python.framework.tensor_conversion_registry",
        "convert",
        constants.accept_native_operands,
        reason="TensorFlow would freeze a variable, and fail on some native tensors.",
        while_tracing=True,
        needed=native.is_foreign,
    ),
    Patch(
        (*_TENSORS, "tensorflow:Variable", *native.indexed_classes),
        "__getitem__",
        indexing.index,
        reason="Each side refuses the other's indices, and TensorFlow index arrays.",
        while_tracing=True,
    ),
    Patch(
        _TENSORS,
        operators.NAMES,
        operators.promote,
        reason="They would refuse mixed dtypes, or truncate a constant.",
        also=(
            ("tensorflow:Tensor", "__matmul__"),
            ("tensorflow:Tensor", "__rmatmul__"),
            ("tensorflow:SparseTensor", "__mul__"),
            ("tensorflow:SparseTensor", "__truediv__"),
        ),
        while_tracing=True,
        by_name=True,
    ),
    Patch(
        "tensorflow:RaggedTensor",
        "__array_priority__",
        operators.outrank_numpy,
        reason="In `array * ragged`, NumPy would try to read the ragged tensor.",
        while_tracing=True,
        adds=True,
    ),
    Patch(
        _LAYER,
        "__call__",
        layers.route_call,
        reason="A layer runs on the side that its inputs belong to.",
    ),
    Patch(
        "keras:Operation",
        "__call__",
        autograph.call_or_convert,
        reason="AutoGraph stops at Keras, and so never reaches a layer's `call`.",
        while_tracing=True,
    ),
    Patch(
        f"{_AUTOGRAPH}.operators.py_builtins",
        "overload_of",
        autograph.overload_of,
        reason="AutoGraph has no `min` and `max`, and its numbers have 32 bits.",
        while_tracing=True,
    ),
    Patch(
        f"{_AUTOGRAPH}.impl.api",
        "_call_unconverted",
        autograph.refuse_python_draws,
        reason="A converted layer would keep one draw of Python's or NumPy's for good.",
        while_tracing=True,
    ),
    Patch(
        f"{_AUTOGRAPH}.operators.control_flow",
        ("_tf_if_stmt", "_tf_while_stmt"),
        autograph.refuse_python_changes,
        reason="A converted layer would append to a list whatever its test says.",
        while_tracing=True,
    ),
    Patch(
        _LAYER,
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
        keras_internals.DATA_LAYER,
        "__call__",
        preprocessing.call_data_layer,
        reason="It casts ids, labels and masks, and switches a shared instance.",
        while_tracing=True,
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
