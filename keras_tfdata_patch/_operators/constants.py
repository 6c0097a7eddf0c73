"""Brings native tensors and variables into a graph."""

from typing import Any

import tensorflow as tf

from keras_tfdata_patch._dispatch import context, tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import dtypes
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._weights import variables


@around(
    "tensorflow.python.framework.tensor_conversion_registry",
    "convert",
    while_tracing=True,
    needed=native.is_foreign,
)
def accept_native_operands(
    original: Function,
    value: Any,
    dtype: Any = None,
    name: Any = None,
    as_ref: bool = False,
    preferred_dtype: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """TensorFlow would freeze a variable, and fail on some native tensors."""
    if isinstance(value, list | tuple) and context.routing():
        # TensorFlow would read these through NumPy, which freezes a variable.
        value = tensors.map_leaves(_convert_list_item, value)
    elif tensors.is_foreign(value) and context.routing():
        wanted = dtype if dtype is not None else preferred_dtype
        wanted = None if wanted is None else tf.as_dtype(wanted)
        if tensors.is_variable(value):
            is_parameter = native.is_parameter(value)
            read = variables.read_parameter if is_parameter else tensors.to_tensorflow
            value = read(value)
            if wanted is not None and dtypes.widens(value.dtype, wanted):
                value = tf.cast(value, wanted)
        else:
            value = tensors.to_numpy(value)
            if wanted is not None and not dtypes.fits(value, wanted):
                if dtype is not None:
                    raise TypeError(
                        f"A {value.dtype} constant would lose its values as "
                        f"{wanted.name}, the dtype of the graph tensor that it "
                        "meets. Cast the graph tensor with `keras.ops.cast`, or "
                        "use a function such as `keras.ops.multiply`, which "
                        "promotes dtypes."
                    )
                preferred_dtype = wanted = None
            if tensors.is_large(value):  # Each use would put a copy in the graph.
                value = tensors.to_dtype(value, wanted or tf.as_dtype(value.dtype))
    return original(value, dtype, name, as_ref, preferred_dtype, *args, **kwargs)


def _convert_list_item(item: Any) -> Any:
    if tensors.is_variable(item):
        return tensors.to_tensorflow(item)
    return tensors.to_numpy(item) if tensors.is_foreign(item) else item
