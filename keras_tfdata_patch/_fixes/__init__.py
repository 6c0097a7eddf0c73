"""Faults of Keras's TensorFlow backend, closed for graph tensors only.

Most fixes need no patch: importing their module registers them, and routing
calls them in place of Keras's function.
"""

from keras_tfdata_patch._fixes import (  # noqa: F401
    applications,
    core,
    features,
    images,
    kernels,
    layers,
    linalg,
    math,
    model_inputs,
    nn,
    numpy,
    older,
    ordering,
    padding,
    pooling,
    random,
    sequences,
    shapes,
    signals,
    sparse,
)

PATCHES = (
    *applications.PATCHES,
    *features.PATCHES,
    *model_inputs.PATCHES,
    *math.PATCHES,
    *linalg.PATCHES,
    *images.PATCHES,
    *layers.PATCHES,
    *sequences.PATCHES,
)
