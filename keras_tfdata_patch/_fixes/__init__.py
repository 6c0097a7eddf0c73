"""Faults of Keras's ops and layers, closed for graph tensors only.

Each fix stands under a decorator from `registry`, which names what it stands in for.
"""

from keras_tfdata_patch._fixes import internals, registry
from keras_tfdata_patch._older_keras import fixes

LEFT_OUT, NEEDS = registry.LEFT_OUT, internals.NEEDS
#: The modules outside this folder whose patches belong to it.
ALSO = (fixes.__name__,)
