"""Every rule about dtypes, and the operators and indices of graph tensors.

There is one reference, the eager call, except that no 64-bit element is narrowed.
"""

from keras_tfdata_patch import _older_keras
from keras_tfdata_patch._dispatch import context, hooks
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import (
    constants,
    indexing,
    layer_inputs,
    op_calls,
    operators,
)
from keras_tfdata_patch._patching import Patch

_TENSORS = ("tensorflow:Tensor", "tensorflow:RaggedTensor")

PATCHES = (
    Patch(
        *hooks.ROUTE_OP,
        op_calls.keep_64_bits,
        reason="Branches must agree in dtype, and native ops narrow their constants.",
    ),
    Patch(
        *hooks.IS_BEYOND_NATIVE,
        op_calls.is_64_bit_dtype,
        reason="JAX cannot make a constant in the dtype of a 64-bit element.",
    ),
    Patch(
        *hooks.CONVERT_ARGUMENTS,
        op_calls.promote_arguments,
        reason="The TensorFlow backend refuses lists, and rounds Python floats.",
    ),
    Patch(
        *hooks.CONVERT_INPUTS,
        layer_inputs.cast_inputs,
        reason="Image layers need floats, but ids and labels must keep their dtypes.",
    ),
    Patch(
        *hooks.CALL_LAYER,
        layer_inputs.call_with_eager_dtypes,
        reason="A layer must return the dtypes that it returns eagerly.",
    ),
    Patch(
        "keras.src.backend.config",
        "__class__",
        op_calls.answer_explicit_x64,
        reason="Ops would truncate 64-bit elements to 32 bits.",
        while_tracing=True,
        needed=native.is_foreign and _older_keras.HAS_X64_MODE,
    ),
    Patch(
        "keras.src.backend.common.dtypes",
        "BIT64_TO_BIT32_DTYPE",
        _older_keras.narrowing_table(context.routing),
        reason="Older releases truncate them by this table.",
        while_tracing=True,
        needed=native.is_foreign and not _older_keras.HAS_X64_MODE,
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
)
