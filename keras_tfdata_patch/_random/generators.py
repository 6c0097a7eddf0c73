"""Reads the seed of a generator without advancing it, and follows a new one."""

import hashlib
import weakref
from typing import Any

from keras_tfdata_patch._aliases import Generator
from keras_tfdata_patch._dispatch import scopes, tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._weights.following import Dependency


def mix(*values: int | None) -> int:
    """A signed 64-bit hash that is the same in every process."""
    digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def base_seed(generator: Generator) -> int:
    with scopes.outside_graph():
        return int(tensors.to_numpy(native.value_of(generator.state))[0])


class Seed(Dependency):
    """The first half of a generator's state. Pipelines do not use its counter.

    It changes when the generator is seeded again, or restored from a checkpoint.
    """

    waits_for_epoch = True

    def __init__(self, generator: Generator) -> None:
        self._generator, self.name = weakref.ref(generator), generator.name
        self._draws: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, draw: Any) -> None:
        """Takes a place that draws from it, and has just been traced."""
        self._draws.add(draw)
        if draw.seed != self.value:
            self.value = None

    def refresh(self) -> None:
        generator = self._generator()
        if generator is None or not native.is_readable(state := generator.state._value):
            return
        if (seed := int(native.to_numpy(state)[0])) != self.value:
            self.value = seed
            for draw in list(self._draws):
                draw.set_seed(seed)
