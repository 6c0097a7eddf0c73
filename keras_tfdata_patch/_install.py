"""Installs the table of patches, or says why it cannot."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator

_PACKAGE = __name__.partition(".")[0]
_INSTALLED = "_tfdata_patch_modules"


def version_of(module: str) -> str:
    """The version of a top-level module, whichever distribution it came from."""
    if version := getattr(sys.modules.get(module), "__version__", None):
        return str(version)
    try:
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _refusal(cause: object, cure: str) -> ImportError:
    return ImportError(
        f"{_PACKAGE} cannot patch Keras (version: {version_of('keras')}) with "
        f"TensorFlow (version: {version_of('tensorflow')}): {cause}. {cure} "
        "Nothing was changed."
    )


def _import_frameworks() -> None:
    try:
        # Keras first: on PyTorch it imports `torch`, which must precede TensorFlow.
        keras = importlib.import_module("keras")
        importlib.import_module("tensorflow")
    except ImportError as error:
        raise _refusal(
            f"the import of `{error.name}` failed ({error})",
            "It needs TensorFlow for `tf.data`, and a backend. Install it with the "
            "extra `[jax]`, `[torch]` or `[tensorflow]`, and set `KERAS_BACKEND`.",
        ) from error
    # If our modules were dropped from `sys.modules`, take them back: a second
    # copy would patch the first one's patches.
    sys.modules.update(vars(keras).get(_INSTALLED, {}))


@contextlib.contextmanager
def explaining_failure() -> Iterator[None]:
    """Turns a missing piece of Keras or TensorFlow into one clear error."""
    _import_frameworks()
    patching = importlib.import_module(f"{_PACKAGE}._patching")
    try:
        yield
    except (ImportError, AttributeError, patching.MissingTargetError) as error:
        raise _refusal(
            error,
            "This release supports Keras 3.12 to 3.16. Install one of those, or a "
            f"newer {_PACKAGE}.",
        ) from error


def install() -> None:
    from keras_tfdata_patch._patching import installation
    from keras_tfdata_patch._table import PATCHES

    installation.install(PATCHES)
    vars(sys.modules["keras"])[_INSTALLED] = {
        name: module
        for name, module in sys.modules.copy().items()
        if name.startswith(f"{_PACKAGE}._")
    }
