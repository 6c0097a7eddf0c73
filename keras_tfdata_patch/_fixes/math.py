"""Faults in the mathematical functions."""

from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._core import context
from keras_tfdata_patch._core.types import TensorLike
from keras_tfdata_patch._patching import Function, Patch, around


@around
def call_view_as_complex(original: Function, operation: Any, x: TensorLike) -> Any:
    """`ViewAsComplex.call` multiplies a float by `1j`, which TensorFlow refuses."""
    if context.routing() and tf.is_tensor(x):
        return keras.ops.view_as_complex(x)
    return original(operation, x)


PATCHES = (
    Patch(
        "keras.src.ops.math:ViewAsComplex",
        "call",
        call_view_as_complex,
        reason="As a node it multiplies a float by `1j`, which TensorFlow refuses.",
        while_tracing=True,
    ),
)
