"""Faults of Keras's ops and layers, closed for graph tensors only.

The fixes of ops need no patch of their own: importing their module registers them,
and they are called in place of Keras's function.
"""

from keras_tfdata_patch._dispatch import hooks
from keras_tfdata_patch._fixes import (  # noqa: F401
    applications,
    core,
    features,
    images,
    internals,
    kernels,
    layers,
    linalg,
    math,
    model_inputs,
    nn,
    numpy,
    numpy_helpers,
    ordering,
    padding,
    pooling,
    python_calls,
    random,
    registry,
    shapes,
    signals,
    sparse,
)
from keras_tfdata_patch._older_keras import fixes as older_keras
from keras_tfdata_patch._patching import Patch

LEFT_OUT = registry.LEFT_OUT
NEEDS = internals.NEEDS
PATCHES = (
    Patch(
        *hooks.CALL_OP,
        registry.call_fixed,
        reason="Many of TensorFlow's ops fail at unknown sizes, or are wrong.",
    ),
    *applications.PATCHES,
    *features.PATCHES,
    *model_inputs.PATCHES,
    *math.PATCHES,
    *linalg.PATCHES,
    *images.PATCHES,
    *layers.PATCHES,
    *numpy_helpers.PATCHES,
    *python_calls.PATCHES,
    *sparse.PATCHES,
    *older_keras.PATCHES,
)
