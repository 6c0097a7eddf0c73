"""Checks private attributes, which other modules read from their objects."""

import inspect
from collections.abc import Iterator, Mapping

from keras_tfdata_patch._patching import MissingTargetError, resolve

#: Every attribute that has been checked. A test holds the source against it.
checked: set[str] = set()


def require_attributes(table: Mapping[str, str]) -> None:
    """Checks that each `"module:Class"` has the names, separated by spaces."""
    for target, names in table.items():
        owner = resolve(target)
        missing = {name for name in names.split() if not hasattr(owner, name)}
        for name in sorted(missing and missing - set(_names_in_methods(owner))):
            raise MissingTargetError(f"`{target}.{name}` is missing")
        checked.update(names.split())


def _names_in_methods(owner: object) -> Iterator[str]:
    """Finds the attributes of instances. Making one could start a runtime."""
    for base in getattr(owner, "__mro__", ()):
        for member in vars(base).values():
            if inspect.isfunction(member):
                yield from inspect.unwrap(member).__code__.co_names
