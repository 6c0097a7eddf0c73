"""Installs the core or says why it cannot, and then each other part that it can."""

import collections
import contextlib
import dataclasses
import importlib
import importlib.metadata
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from keras_tfdata_patch._compat import UnsupportedBackendError
from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._known_code import is_known
from keras_tfdata_patch._parts import CORE, OPTIONAL, Part
from keras_tfdata_patch._patching import (
    MissingTargetError,
    Patch,
    declared,
    installation,
)

_PACKAGE = __name__.partition(".")[0]

#: The oldest and the newest release of each framework that the tests run on.
TESTED = {"Keras": ("3.10", "3.16"), "TensorFlow": ("2.18", "2.22")}
_RANGES = " and ".join(f"{name} {old} to {new}" for name, (old, new) in TESTED.items())
_CURE = f"This release supports {_RANGES}. Install those, or a newer {_PACKAGE}."

#: Why each part that is not installed has stepped aside.
stepped_aside: dict[str, str] = {}
#: Why each op or layer that has no fixes is without them.
left_out: dict[str, str] = {}
_names: dict[str, Any] = {}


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


@contextlib.contextmanager
def explaining_failure() -> Iterator[None]:
    """Turns a missing piece of Keras or TensorFlow into one clear error."""
    try:
        # Keras first: on PyTorch it imports `torch`, which must precede TensorFlow.
        importlib.import_module("keras")
        importlib.import_module("tensorflow")
    except ImportError as error:
        raise _refusal(
            f"the import of `{error.name}` failed ({error})",
            "It needs TensorFlow for `tf.data`, and a backend. Install it with the "
            "extra `[jax]`, `[torch]` or `[tensorflow]`, and set `KERAS_BACKEND`.",
        ) from error
    try:
        yield
    except UnsupportedBackendError as error:
        raise _refusal(
            error, "Set `KERAS_BACKEND` to 'jax', 'torch' or 'tensorflow'."
        ) from error
    except (ImportError, AttributeError, MissingTargetError) as error:
        raise _refusal(error, _CURE) from error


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


def patches_of(part: str) -> list[Patch]:
    """Imports `part`, and returns the patches that its modules declare."""
    package = importlib.import_module(name := f"{_PACKAGE}.{part}")
    prefixes = (name, *getattr(package, "ALSO", ()))
    return [patch for module, patch in declared if module.startswith(prefixes)]


def _install_rows(
    rows: Iterable[Patch], needs: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Installs a part's patches, and returns each op or layer that is left out.

    With `needs`, which has the private attributes that the fixes of each class use,
    the patches of each op or layer are installed by themselves.
    """
    groups: dict[str, list[Patch]] = collections.defaultdict(list)
    for row in (row for row in rows if row.needed):
        for owner, attribute in row.targets:
            # The fixes of one layer count on each other.
            layer = owner.removeprefix("keras.layers:")
            subject = attribute if layer == owner else layer
            single = dataclasses.replace(row, owner=owner, attribute=attribute, also=())
            groups[subject if needs or row.replaces else ""].append(single)
    installation.install(groups.pop("", []))
    left_out = {}
    for subject, patches in groups.items():
        try:
            known = [is_known(patch.resolve()) for patch in patches if patch.replaces]
            if not all(known):
                raise MissingTargetError("its code has changed")
            owner = str(patches[0].owner)
            require_attributes({owner: (needs or {}).get(owner, "")})
            installation.install(patches)
        except MissingTargetError as error:
            left_out[subject] = str(error)
    return left_out


def _install_optional(part: Part) -> dict[str, Any]:
    """Returns its public names, or stand-ins for them if it has to step aside."""
    try:
        module = importlib.import_module(f"{_PACKAGE}.{part.module}")
        names = {name: getattr(module, name) for name in part.names}
        rows = patches_of(part.module)
        left_out.update(_install_rows(rows, getattr(module, "NEEDS", None)))
        left_out.update(getattr(module, "LEFT_OUT", {}))
    except Exception as error:
        refusals = importlib.import_module(f"{_PACKAGE}._refusals")
        stepped_aside[part.module] = cause = (
            f"The part `{part.module}` of {_PACKAGE} cannot be installed: {error}. "
            f"{part.loss}. {_CURE}"
        )
        installation.install(refusals.patches(part.module, cause))
        return {name: refusals.public_name(name, cause) for name in part.names}
    return names


def install() -> dict[str, Any]:
    """Installs all parts, once, and returns the public names of the optional ones."""
    if installation.patches:
        return _names
    warn_if_untested()  # First, since a filter may turn it into an error.
    left_out.update(_install_rows(x for part in CORE for x in patches_of(part)))
    for part in OPTIONAL:
        _names.update(_install_optional(part))
    vars(sys.modules["keras"])["_tfdata_patch_modules"] = {
        name: module
        for name, module in sys.modules.copy().items()
        if name.startswith(f"{_PACKAGE}._")
    }
    for cause in stepped_aside.values():
        warnings.warn(cause, stacklevel=3)
    if left_out:
        listed = "; ".join(f"`{name}`: {cause}" for name, cause in left_out.items())
        warnings.warn(
            f"{_PACKAGE} does not know this Keras's code for some ops or layers, so "
            f"they run as Keras wrote them, without our fixes ({listed}). {_CURE}",
            stacklevel=3,
        )
    return _names
