"""Numbers the places that draw, within the dataset that is read.

A generator's first site has the number 0, its second 1, and so on. So equal
generators draw alike, and one generator that is used twice does not. A function
cannot know which dataset it will be part of, and takes each number as an input.

Two datasets would then get the same draws from one generator. They are told apart
by their view: how many others have been read with that generator in that epoch.
"""

import collections
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._compat import keras_internals, tf_internals
from keras_tfdata_patch._core import captures, context, generators
from keras_tfdata_patch._core.aliases import Generator, Tensor
from keras_tfdata_patch._random import reseeding
from keras_tfdata_patch._weights import following

_SPEC = tf.TensorSpec((), tf.int64)
_ages = itertools.count()
_lock = threading.RLock()


class Owner:
    """What has sites: a generator, or a `tf.function` whose calls must differ."""

    def __init__(self, generator: Generator | None = None) -> None:
        self.generator = (lambda: None) if generator is None else weakref.ref(generator)
        # The global one changes its seed with each native draw.
        shared = keras_internals.get_global_attribute("global_seed_generator")
        is_followed = generator is not None and generator is not shared
        self.seed = reseeding.Seed(generator) if is_followed else None
        #: How many sites the process has traced.
        self.traced = 0
        #: For each epoch, the view of each dataset that has been read in it.
        self.views: dict[Hashable, dict[int, int]] = {}


@dataclasses.dataclass(eq=False)
class Site:
    owner: Owner
    seed: int | None
    #: Its number among all sites of the process. It serves where no whole dataset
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
                source = weakref.ref(self)
                self._inputs[number] = captures.WritableInput(
                    self.value(number), source
                )
            return self._inputs[number].packed

    def set_seed(self, seed: int) -> None:
        with _lock:
            self.seed = seed
            for number, each in self._inputs.items():
                each.write(self.value(number))


def take(owner: Owner, seed: int | None = None) -> Tensor:
    """The number of a new site, hashed with `seed` if there is one."""
    site = Site(owner, seed, owner.traced)
    owner.traced += 1
    if owner.seed:
        owner.seed.add(site)
    return _read(site)


def _read(site: Site) -> Tensor:
    innermost = context.current().trace
    for each in innermost.and_parents() if innermost else ():
        if site not in each.draws:
            each.draws.append(site)
    if site.owner.seed:
        following.record(site.owner.seed)
    trace = captures.current_trace()
    if trace is None or not trace.in_pipeline or tf_internals.in_save_context():
        return tf.constant(site.value(site.traced))
    if not trace.per_element:  # Other pipelines may call this `tf.function` too.
        return captures.hidden_argument(trace, site, _SPEC, lambda: _read(site))
    with captures.at_top_of(trace):
        return captures.read_input(site.as_input(site.traced), _SPEC)


def forget(sites: Iterable[Site]) -> None:
    """Frees the numbers of the last sites, whose trace was thrown away."""
    for site in sites:
        site.owner.traced = min(site.owner.traced, site.traced)


def bookmark() -> Callable[[], None]:
    """A function that forgets the sites from here on, as of an abandoned attempt."""
    innermost = context.current().trace
    marks = [(t, len(t.draws)) for t in (innermost.and_parents() if innermost else ())]
    age = next(_ages)

    def go_back() -> None:
        for trace, length in marks:
            forget(site for site in trace.draws[length:] if site.age > age)
            del trace.draws[length:]

    return go_back


class Numbering:
    """The sites of one dataset."""

    def __init__(self, sites: Iterable[Site]) -> None:
        counts: dict[Owner, itertools.count[int]]
        counts = collections.defaultdict(itertools.count)
        in_order = sorted(set(sites), key=lambda site: site.age)
        self.numbers = {site: next(counts[site.owner]) for site in in_order}
        self._owners = list(counts)
        self._name = generators.mix(*(site.age for site in in_order))

    def epochs_read(self) -> set[Hashable]:
        """Those in which any dataset has been read with one of its generators."""
        with _lock:
            return {epoch for owner in self._owners for epoch in owner.views}

    def view_in(self, epoch: Hashable, as_in: Hashable = None) -> int:
        """Its view in `epoch`. It keeps that of the epoch `as_in`, if that is free."""
        with _lock:
            taken = [owner.views.get(epoch, {}) for owner in self._owners]
            if taken and self._name in taken[0]:
                return taken[0][self._name]
            others = {view for views in taken for view in views.values()}
            before = self._owners[0].views.get(as_in, {}) if taken else {}
            if self._name in before and before[self._name] not in others:
                return before[self._name]
            # The highest of any generator, so that equal generators stay paired.
            return max(others, default=-1) + 1

    def take_view(self, epoch: Hashable, view: int) -> int:
        with _lock:
            for owner in self._owners:
                owner.views.setdefault(epoch, {})[self._name] = view
        return view

    def claim_view(self, epoch: Hashable, as_in: Hashable = None) -> int:
        with _lock:
            return self.take_view(epoch, self.view_in(epoch, as_in))
