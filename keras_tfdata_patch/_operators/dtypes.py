"""All rules about dtypes: how they promote, narrow and widen."""

import contextlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Layer, TensorLike
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._graph_helpers import as_tensor
from keras_tfdata_patch._native import native
from keras_tfdata_patch._thread_values import ThreadValue

#: What a backend without 64 bits makes of each dtype that has them.
NARROWED = {
    "int64": "int32",
    "uint64": "uint32",
    "float64": "float32",
    "complex128": "complex64",
}

#: A dtype's name, or `int` or `float` if the other operand sets the width.
Kind = str | type

_in_compute_dtype = ThreadValue(False)


def is_number(dtype: DType) -> bool:
    return bool(dtype.is_numeric or dtype.is_bool)


def is_64_bit(value: object) -> bool:
    """Whether `value` names a 64-bit dtype, or is a `tf.Tensor` that has one."""
    dtype = getattr(value, "dtype", None) if tf.is_tensor(value) else value
    return isinstance(dtype, str | tf.DType) and dtype in tuple(NARROWED)


def widens_floats(value: TensorLike) -> bool:
    """Whether `value` is a tensor that makes float64 of the floats that it meets."""
    if not (tf.is_tensor(value) and is_64_bit(value)):
        return False
    return not (_in_compute_dtype.value and value.dtype.is_integer)


def within(layer: Layer) -> contextlib.AbstractContextManager[None]:
    """Has `Dense`, `LSTM` and their kin compute in their own dtype, even on int64."""
    runs_own_code = type(layer).__module__.startswith("keras.") and not isinstance(
        layer, keras.Model | keras.layers.Lambda | keras_internals.KerasDataLayer
    )
    return _in_compute_dtype.set_to(runs_own_code)


def narrow(value: TensorLike) -> TensorLike:
    """Narrows NumPy's default dtypes, as the native backend would."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype == np.float64:
            return value.astype(np.float32)
        if value.dtype == np.complex128:
            return value.astype(np.complex64)
        if value.dtype == np.int64 and np.all(value.astype(np.int32) == value):
            return value.astype(np.int32)
    return value


def of_python_value(value: object) -> str:
    if isinstance(value, bool | str | bytes):
        return "bool" if isinstance(value, bool) else "string"
    return "int32" if isinstance(value, int) else keras.config.floatx()


def kind_of(operand: TensorLike) -> Kind | None:
    """What `operand` counts as in promotion, or `None` if it is no number."""
    if type(operand) in (int, float):
        return type(operand)
    if type(operand) in (bool, complex):
        return "bool" if isinstance(operand, bool) else "complex64"
    if isinstance(operand, tf.Tensor | tf.RaggedTensor | tf.SparseTensor):
        return operand.dtype.name if is_number(operand.dtype) else None
    if isinstance(operand, np.ndarray | np.generic) and operand.dtype.kind in "biufc":
        name: str = narrow(operand).dtype.name
    elif isinstance(operand, keras.Variable) or native.is_tensor(operand):
        name = keras.backend.standardize_dtype(operand.dtype)
    else:
        return None
    if native.is_weak(operand):
        return float if "float" in name else int if "int" in name else name
    return name


def promoted_dtype(dtype: DType, *kinds: Kind) -> DType:
    """The dtype in which a tensor of `dtype` meets operands of `kinds`."""
    # Older releases would narrow a 64-bit dtype that has no need to change.
    if all(_holds(dtype, kind) for kind in kinds):
        return dtype
    return tf.as_dtype(keras.backend.result_type(dtype.name, *kinds))


def _holds(dtype: DType, kind: Kind) -> bool:
    if kind is float:
        return bool(dtype.is_floating or dtype.is_complex)
    return not dtype.is_bool if kind is int else bool(dtype.name == kind)


def fits(array: np.ndarray[Any, Any], dtype: DType) -> bool:
    """Whether `dtype` holds the values of `array`, to within rounding."""
    if not is_number(dtype) or (array.dtype.kind == "c" and not dtype.is_complex):
        return False
    if dtype.is_complex or (dtype.is_floating and dtype.size >= 4):
        return True
    with np.errstate(all="ignore"):
        cast = array.astype(dtype.as_numpy_dtype)
    if not dtype.is_floating:
        return bool(np.array_equal(cast, array))
    # Half precision turns large numbers into infinity, and small ones into zero.
    return np.array_equal(np.isinf(cast), np.isinf(array)) and np.array_equal(
        cast == 0, array == 0
    )


def widens(dtype: DType, wanted: DType) -> bool:
    """Whether any value of `dtype` fits `wanted`, to within rounding."""
    if wanted.is_floating:
        return not dtype.is_complex
    return bool(dtype.is_integer and wanted.is_integer and dtype.size < wanted.size)


def survives_conversion(dtype: np.dtype[Any]) -> bool:
    """Whether an array keeps `dtype` when it becomes a native tensor."""
    return dtype.kind in "biuf" and native.has_dtype(dtype)


def promoted(*values: TensorLike) -> list[Any]:
    """`values` as tensors of one dtype. A Python number takes the others' width."""
    has_64_bits = any(map(widens_floats, values)) and context.in_non_native_graph()
    values = tuple(x if type(x) in (int, float) else as_tensor(x) for x in values)
    kinds: list[Any] = [x.dtype.name if tf.is_tensor(x) else type(x) for x in values]
    dtype = keras.backend.result_type(*kinds)
    # Keras may narrow the result, but what has 64 bits must keep them.
    dtype = next((x for x in kinds if NARROWED.get(x) == dtype), dtype)
    if has_64_bits and "float" in dtype:
        dtype = "float64"
    return [as_tensor(x, dtype) for x in values]


def float_for(dtype: DType) -> Any:
    """Returns the dtype in which an op that needs floats takes `dtype`."""
    if dtype in (tf.int64, tf.uint64):
        return tf.float64
    return keras.config.floatx() if dtype.is_integer or dtype.is_bool else dtype
