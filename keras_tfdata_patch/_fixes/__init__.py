"""Faults of Keras's ops and layers, closed for graph tensors only.

Each fix stands under a decorator from `registry`, which names what it stands in for.
So importing its module is all that it takes to register it.
"""

import importlib
import pkgutil

from keras_tfdata_patch._fixes import internals, registry
from keras_tfdata_patch._older_keras import fixes  # noqa: F401

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

LEFT_OUT, NEEDS, PATCHES = registry.LEFT_OUT, internals.NEEDS, registry.PATCHES
