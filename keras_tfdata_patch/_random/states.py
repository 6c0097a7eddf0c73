"""Keeps the epoch in the state of the generators, on the TensorFlow backend.

There a pipeline advanced its generators without us, so people save their state
to go on later. The state is a seed and a 64-bit counter. Native draws count in
its lower half, and the next epoch stands in the upper half.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Iterator

import numpy as np

from keras_tfdata_patch._aliases import Generator
from keras_tfdata_patch._native import native
from keras_tfdata_patch._random.draws import Draw

MOST_EPOCHS = 2**30
_HALF = 32


@dataclasses.dataclass(frozen=True)
class Restored:
    """An epoch that someone else has put into a generator's state."""

    order: int
    epoch: int


_order = itertools.count()
_stored: weakref.WeakKeyDictionary[Generator, int] = weakref.WeakKeyDictionary()
_restored: weakref.WeakKeyDictionary[Generator, Restored] = weakref.WeakKeyDictionary()


def _states(draws: list[Draw]) -> Iterator[tuple[Generator, int, int]]:
    if native.is_foreign:
        return
    for owner in dict.fromkeys(draw.owner for draw in draws):
        if (generator := owner.generator()) is not None:
            seed, counter = map(int, generator.state.numpy())
            yield generator, seed, counter


def last_restored(draws: list[Draw]) -> Restored | None:
    found = []
    for generator, _, counter in _states(draws):
        if (epoch := counter >> _HALF) != _stored.get(generator, 0):
            _stored[generator] = epoch
            _restored[generator] = Restored(next(_order), epoch)
        found += [_restored[generator]] if generator in _restored else []
    return max(found, key=lambda restored: restored.order, default=None)


def store_epoch(draws: list[Draw], epoch: int) -> None:
    for generator, seed, counter in _states(draws):
        generator.state.assign(
            np.array([seed, epoch << _HALF | counter % 2**_HALF], "int64")
        )
        _stored[generator] = epoch
