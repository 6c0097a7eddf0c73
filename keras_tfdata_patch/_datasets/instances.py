"""Moves a rebuilt dataset from epoch to epoch, so that many iterators can use it.

Rebuilding a dataset costs TensorFlow's rewrite of the pipeline, so an instance
whose iterator is gone serves the next one. For that, its epoch must be able to
change, and a variable would make `tf.data` give up parallelism. So each of its key
streams adds up two random sources, which both move on with each pass. The second is
ahead of the first by the epoch.
"""

import contextlib
import functools

import tensorflow as tf

from keras_tfdata_patch._compat.checkpoint_internals import PER_PASS
from keras_tfdata_patch._datasets.epochs import Epoch
from keras_tfdata_patch._datasets.positions import Position
from keras_tfdata_patch._datasets.rebuilding import (
    EPOCHS_PER_SEED,
    Place,
    Purpose,
    Rebuilt,
)
from keras_tfdata_patch._datasets.stages import Stage


class Instance(Rebuilt):
    """A rebuilt dataset whose key streams and shuffles can be read and moved."""

    @property
    def places(self) -> list[Place]:
        """Where each stream, then each shuffle, stands in the dataset."""
        return [use.place for use in self.stream_uses] + self._shuffle_places

    @functools.cached_property
    def _positions(self) -> list[list[Position]]:
        with tf.device("CPU:0"):
            sources = self._sources + [[x.source()] for x in self.shuffles.values()]
            return [list(map(Position, each)) for each in sources]

    def _starts(self) -> list[tuple[int, ...]]:
        """The position of each source at the start of the epoch."""
        number, order = self.epoch.number, self.epoch.order
        return [(0, use.head_start(number)) for use in self.stream_uses] + [
            (shuffle.start(order),) for shuffle in self.shuffles.values() if order
        ]

    def get_positions(self) -> list[int]:
        """How far each stream, then each shuffle, has come in this epoch."""
        pairs = zip(self._positions, self._starts(), strict=True)
        return [each[0].get() - starts[0] for each, starts in pairs]

    def set_positions(self, epoch: Epoch, values: list[int]) -> None:
        self.epoch = epoch
        if self.purpose is Purpose.STATELESS:
            return
        rows = zip(self._positions, self._starts(), values, strict=True)
        for each, starts, value in rows:
            for position, start in zip(each, starts, strict=False):
                position.set(start + value)

    def before_refill(self, saved: list[int]) -> list[int]:
        """Returns the positions from which a restored iterator must go on.

        A checkpoint lacks a cache that has been read out, so its sources must fill
        it again as they did before. Those without a record have odd positions.
        """
        fills = (place.passes_per_fill * PER_PASS for place in self.places)
        rows = zip(saved, self.get_positions(), fills, strict=True)
        return [0 if now % 2 and fill <= n < 2 * fill else n for n, now, fill in rows]

    def can_serve(self, epoch: Epoch) -> bool:
        """Whether it can be moved to `epoch`, and has today's inputs."""
        order = epoch.order
        return (
            self.purpose is Purpose.ITERATOR
            and epoch.number // EPOCHS_PER_SEED == self.epoch.number // EPOCHS_PER_SEED
            and epoch.dataset_number == self.epoch.dataset_number
            and (order is None) == (self.epoch.order is None)
            and all(order and x.can_serve(order) for x in self.shuffles.values())
            and not self._is_exported
            and all(x.replacements is old for x, old in self._replacements.items())
        )


def take(stage: Stage, epoch: Epoch, purpose: Purpose = Purpose.ITERATOR) -> Instance:
    """Returns a copy of the dataset at the start of `epoch`, an idle one if it can."""
    idle = None
    if purpose is Purpose.ITERATOR:
        with contextlib.suppress(IndexError):  # Another thread may get there first.
            idle = stage.idle.pop()
    can_serve = idle and idle.can_serve(epoch)
    instance = idle if idle and can_serve else Instance(stage, epoch, purpose)
    instance.set_positions(
        epoch, [x.skipped_passes * PER_PASS for x in instance.places]
    )
    return instance
