"""Every patch that this package makes. Each subpackage gives its reasons."""

from keras_tfdata_patch import (
    _core,
    _datasets,
    _export,
    _fixes,
    _loaders,
    _optimizer,
    _random,
    _reinstall,
    _resume,
    _routing,
    _values,
    _weights,
)

PATCHES = (
    *_core.PATCHES,
    *_export.PATCHES,
    *_reinstall.PATCHES,
    *_routing.PATCHES,
    *_optimizer.PATCHES,  # Before `_datasets`, which must see the user's function.
    *_random.PATCHES,  # Before `_datasets`, which must see only the last trace.
    *_datasets.PATCHES,
    *_resume.PATCHES,
    *_weights.PATCHES,
    *_fixes.PATCHES,
    *_values.PATCHES,
    *_loaders.PATCHES,
)
