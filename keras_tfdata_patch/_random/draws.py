"""Numbers the places that draw, within the dataset that is read.

A `Draw` is one such place in a traced function. A generator's first has the number
0, its second 1, and so on. So equal generators draw alike, and one generator that is
used twice does not. A function cannot know which dataset it will be part of, and
takes each number as an input.

Two datasets would then get the same draws from one generator. So each also has a
dataset number: how many others have been read with that generator in that epoch.
"""

import collections
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Generator, Tensor
from keras_tfdata_patch._compat import keras_internals, tf_internals
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._random import generators
from keras_tfdata_patch._weights import captures, following

_SPEC = tf.TensorSpec((), tf.int64)
_ages = itertools.count()
_lock = threading.RLock()


class DrawOwner:
    """Counts the draws of a generator, or the calls of a `tf.function` that draws."""

    def __init__(self, generator: Generator | None = None) -> None:
        self.generator = (lambda: None) if generator is None else weakref.ref(generator)
        # The global one changes its seed with each native draw.
        shared = keras_internals.get_global_attribute("global_seed_generator")
        is_followed = generator is not None and generator is not shared
        self.seed = generators.Seed(generator) if is_followed else None
        #: How many draws the process has traced.
        self.traced = 0
        #: For each epoch, the number of each dataset that has been read in it.
        self.dataset_numbers: dict[Hashable, dict[int, int]] = {}


@dataclasses.dataclass(eq=False)
class Draw:
    owner: DrawOwner
    seed: int | None
    #: Its number among all draws of the process. It serves where no whole dataset
    #: is in sight, and for the checkpoints of releases 0.1 and 0.2.
    traced: int
    age: int = dataclasses.field(default_factory=_ages.__next__)
    _inputs: dict[int, captures.WritableInput] = dataclasses.field(default_factory=dict)

    def value(self, number: int) -> np.int64:
        return np.int64(
            number if self.seed is None else generators.mix(self.seed, number)
        )

    def as_input(self, number: int) -> Tensor:
        with _lock:
            if number not in self._inputs:
                origin = weakref.ref(self)
                self._inputs[number] = captures.WritableInput(
                    self.value(number), origin
                )
            return self._inputs[number].packed

    def set_seed(self, seed: int) -> None:
        with _lock:
            self.seed = seed
            for number, each in self._inputs.items():
                each.write(self.value(number))


def take(owner: DrawOwner, seed: int | None = None) -> Tensor:
    """Adds a draw, and returns its number, hashed with `seed` if there is one."""
    draw = Draw(owner, seed, owner.traced)
    owner.traced += 1
    if owner.seed:
        owner.seed.add(draw)
    return _read(draw)


def _read(draw: Draw) -> Tensor:
    for each in context.open_traces():
        if draw not in each.draws:
            each.draws.append(draw)
    if draw.owner.seed:
        following.record(draw.owner.seed)
    trace = captures.current_trace()
    if trace is None or not trace.in_pipeline or tf_internals.in_save_context():
        return tf.constant(draw.value(draw.traced))
    if not trace.per_element:  # Other pipelines may call this `tf.function` too.
        return captures.hidden_argument(trace, draw, _SPEC, lambda: _read(draw))
    with captures.at_top_of(trace):
        return captures.read_input(draw.as_input(draw.traced), _SPEC)


def forget(draws: Iterable[Draw]) -> None:
    """Frees the numbers of the last draws, whose trace was thrown away."""
    for draw in draws:
        draw.owner.traced = min(draw.owner.traced, draw.traced)


def bookmark() -> Callable[[], None]:
    """Returns a function that forgets all draws from here on, for a second attempt."""
    marks = [(t, len(t.draws)) for t in context.open_traces()]
    age = next(_ages)

    def go_back() -> None:
        for trace, length in marks:
            forget(draw for draw in trace.draws[length:] if draw.age > age)
            del trace.draws[length:]

    return go_back


def portable_inputs(draws: list[Draw]) -> dict[Draw, Tensor]:
    """Returns inputs for the draws of one function, the same in every process.

    A generator that was given no seed has made one up, so its place stands in.
    """
    inputs, numbers = {}, Numbering(draws).numbers
    for place, draw in enumerate(draws):
        generator = draw.owner.generator()
        if generator and generator._initial_seed is not None:
            inputs[draw] = draw.as_input(numbers[draw])
        else:
            number = tf.constant(np.int64(generators.mix(None, place)))
            inputs[draw] = captures.as_input(number, None)
    return inputs


class Numbering:
    """The draws of one dataset."""

    def __init__(self, draws: Iterable[Draw]) -> None:
        counts: dict[DrawOwner, itertools.count[int]]
        counts = collections.defaultdict(itertools.count)
        in_order = sorted(set(draws), key=lambda draw: draw.age)
        self.numbers = {draw: next(counts[draw.owner]) for draw in in_order}
        self._owners = list(counts)
        self._name = generators.mix(*(draw.age for draw in in_order))

    def epochs_read(self) -> set[Hashable]:
        """Returns the epochs in which a dataset has used one of these generators."""
        with _lock:
            return {epoch for owner in self._owners for epoch in owner.dataset_numbers}

    def dataset_number_in(self, epoch: Hashable, as_in: Hashable = None) -> int:
        """Returns a number that tells this dataset from others with its generators.

        The first dataset to read a generator in `epoch` gets 0, and the next gets 1.
        It keeps the number that it had in the epoch `as_in`, if no other has that.
        """
        with _lock:
            taken = [owner.dataset_numbers.get(epoch, {}) for owner in self._owners]
            if taken and self._name in taken[0]:
                return taken[0][self._name]
            others = {number for numbers in taken for number in numbers.values()}
            before = self._owners[0].dataset_numbers.get(as_in, {}) if taken else {}
            if self._name in before and before[self._name] not in others:
                return before[self._name]
            # The highest of any generator, so that equal generators stay paired.
            return max(others, default=-1) + 1

    def set_dataset_number(self, epoch: Hashable, dataset_number: int) -> int:
        with _lock:
            for owner in self._owners:
                owner.dataset_numbers.setdefault(epoch, {})[self._name] = dataset_number
        return dataset_number

    def claim_dataset_number(self, epoch: Hashable, as_in: Hashable = None) -> int:
        with _lock:
            return self.set_dataset_number(epoch, self.dataset_number_in(epoch, as_in))
