"""Installs the table of patches, or says why it cannot."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import re
import sys
import warnings
from collections.abc import Iterator

_PACKAGE = __name__.partition(".")[0]
_INSTALLED = "_tfdata_patch_modules"

#: The oldest and the newest release of each framework that the tests run on.
TESTED = {"Keras": ("3.10", "3.16"), "TensorFlow": ("2.18", "2.22")}
_RANGES = " and ".join(f"{name} {old} to {new}" for name, (old, new) in TESTED.items())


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
    compat = importlib.import_module(f"{_PACKAGE}._compat")
    try:
        yield
    except compat.UnsupportedBackendError as error:
        raise _refusal(
            error, "Set `KERAS_BACKEND` to 'jax', 'torch' or 'tensorflow'."
        ) from error
    except (ImportError, AttributeError, patching.MissingTargetError) as error:
        raise _refusal(
            error,
            f"This release supports {_RANGES}. Install those, or a newer {_PACKAGE}.",
        ) from error


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def warn_if_untested() -> None:
    """A private name may keep its place and change its meaning, unseen by any check."""
    untested = [
        f"{name} {version}"
        for name, (oldest, newest) in TESTED.items()
        for version in [version_of(name.lower())]
        if not _release(oldest) <= _release(version) <= _release(newest)
    ]
    if untested:
        warnings.warn(
            f"{_PACKAGE} has not been tested with {' and '.join(untested)}, only with "
            f"{_RANGES}. Check your functions with `assert_matches_eager`, or install "
            f"a tested release or a newer {_PACKAGE}.",
            stacklevel=4,  # The user's `import`.
        )


def install() -> None:
    from keras_tfdata_patch._patching import installation
    from keras_tfdata_patch._table import PATCHES

    if not installation.patches:
        warn_if_untested()  # First, since a filter may turn it into an error.
    installation.install(PATCHES)
    vars(sys.modules["keras"])[_INSTALLED] = {
        name: module
        for name, module in sys.modules.copy().items()
        if name.startswith(f"{_PACKAGE}._")
    }
