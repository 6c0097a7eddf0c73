"""Faults of Keras's ops and layers, closed for graph tensors only.

Each fix stands under a decorator from `registry`, which names what it stands in for.
"""

from keras_tfdata_patch._fixes import (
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
from keras_tfdata_patch._older_keras import fixes

LEFT_OUT, NEEDS = registry.LEFT_OUT, internals.NEEDS
#: The modules outside this folder whose patches belong to it.
ALSO = (fixes.__name__,)
