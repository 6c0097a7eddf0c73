"""Installs the patch again when `keras.config.set_backend()` reloads Keras."""

import importlib
import sys
import warnings

from keras_tfdata_patch._patching import Function, around

_PACKAGE = __name__.partition(".")[0]


@around("keras.config", "set_backend", in_place=True)
def _patch_new_keras(original: Function, backend: str) -> None:
    """`set_backend` imports a new Keras, which has none of these patches."""
    # `set_backend` forgets every module whose name starts with "keras", ours
    # too. This copy of the package goes on serving the old Keras objects.
    old = sys.modules.get(_PACKAGE)
    original(backend)
    try:
        new = importlib.import_module(_PACKAGE)
    except ImportError as error:
        warnings.warn(str(error), stacklevel=4)
        return
    if old is not None:  # The user's name for the package must stay valid.
        vars(old).update(vars(new))
        sys.modules[_PACKAGE] = old
