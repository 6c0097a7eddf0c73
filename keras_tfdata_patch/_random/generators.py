"""Derives seeds from a seed generator without advancing it."""

import hashlib

from keras_tfdata_patch._aliases import Generator
from keras_tfdata_patch._dispatch import scopes, tensors
from keras_tfdata_patch._native import native


def mix(*values: int | None) -> int:
    """A signed 64-bit hash that is the same in every process."""
    digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def base_seed(generator: Generator) -> int:
    with scopes.outside_graph():
        return int(tensors.to_numpy(native.value_of(generator.state))[0])
