"""Gives a shuffle the order of an epoch.

TensorFlow seeds each pass over a shuffle with the next numbers of the shuffle's
generator. So an epoch gets the order that it has without us, if the generator
is put where the iterators before it would have left it. `Dataset.random`, on
which `sample_from_datasets` rests, works alike.
"""

import collections
import math

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._compat.checkpoint_internals import PER_PASS
from keras_tfdata_patch._datasets import streams
from keras_tfdata_patch._datasets.epochs import Order
from keras_tfdata_patch._datasets.stages import Stage, stage_of
from keras_tfdata_patch._random import generators

#: Setting a larger position would be slow.
_MOST_PASSES = 2**20


def passes_in(last: Stage, read: int, unread: int) -> dict[Stage, float]:
    """Counts the passes that each shuffle begins, for so many iterators of `last`.

    They are infinite if they are not known.
    """
    stages = [stage for stage in last.upstream() if stage.has_shuffles]
    readers = collections.Counter(x for stage in stages for x in stage.inputs)
    demand: dict[Stage, list[float]] = {stage: [0, 0] for stage in stages}
    demand[last], pending, passes = [read, unread], [last], {}
    while pending:
        whole, begun = demand[stage := pending.pop()]
        if stage.reshuffles:  # It opens its input only when it is read.
            passes[stage], begun = whole + begun, 0
        elif stage.name == "repeat_dataset":
            count = int(stage.arguments["count"])
            # It opens its input again after the last pass, unless they are fused.
            begun += 0 if any(x.reshuffles for x in stage.inputs) else whole
            whole = whole and whole * (math.inf if count < 0 else count)
        captured = list(map(stage_of, stage.arguments.get("other_arguments", ())))
        for each in (x for x in stage.inputs if x.has_shuffles):
            demand[each][0] += math.inf if each in captured and whole else whole
            demand[each][1] += begun
            readers[each] -= 1
            pending += [] if readers[each] else [each]
    return passes


class Shuffle:
    """A generator for one shuffle in one instance of a dataset."""

    def __init__(
        self, stage: Stage, passes: tuple[float, float], order: Order, is_stored: bool
    ) -> None:
        #: For an iterator that is read, and for one that is not.
        self._passes = passes
        self._is_stored = is_stored
        self._round, _ = self._locate(order)
        seed, seed2 = stage.seeds
        if self._round:
            seed = generators.mix(seed, self._round)
        self.seeds = {"seed": np.int64(seed), "seed2": np.int64(seed2)}
        self.generator, _ = tf.raw_ops.AnonymousSeedGenerator(
            **self.seeds, reshuffle=True
        )

    def _locate(self, order: Order) -> tuple[int, int]:
        """Returns a number to mix into the seed of `order`, and its first pass."""
        if self._is_stored:  # Any iterator may be the one that fills the cache.
            return 0, 0
        if not order.read:
            return 0, order.peeked
        per_read, per_unread = self._passes
        first = order.peeked + order.read * per_read + order.unread * per_unread
        return (0, int(first)) if first < _MOST_PASSES else (order.read, 0)

    def can_serve(self, order: Order) -> bool:
        return self._locate(order)[0] == self._round

    def start(self, order: Order) -> int:
        return self._locate(order)[1] * PER_PASS

    def source(self) -> Tensor:
        """A random source that shares the generator, and so its position."""
        return tf.raw_ops.RandomDatasetV2(
            **self.seeds,
            seed_generator=self.generator,
            rerandomize_each_iteration=True,
            **streams.INT64_SCALARS,
        )
