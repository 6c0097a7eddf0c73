"""Lets the `preprocess_input` functions take decoded images."""

from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.registry import note_mend
from keras_tfdata_patch._patching import Function, Patch, around


@around
def _preprocess_floats(original: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    if context.in_non_native_graph() and tf.is_tensor(x) and x.dtype.is_integer:
        note_mend("preprocess_input", "It adds the mean as integers.")
        x = keras.ops.cast(x, keras.config.floatx())  # As Keras does for an array.
    return original(x, *args, **kwargs)


PATCHES = (
    Patch(
        "keras.src.applications.imagenet_utils",
        "_preprocess_tensor_input",
        _preprocess_floats,
        reason="It casts the mean to uint8, so that the pixels wrap around.",
        while_tracing=True,
    ),
)
