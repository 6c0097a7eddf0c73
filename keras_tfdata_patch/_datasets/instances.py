"""Makes a dataset again from its stages, for the use of one iterator.

An instance has key streams of its own, its own numbers for the sites that draw,
and the present vocabularies. If its epoch was chosen, it has its own
order too. It shares all else with the dataset, such as the data and a cache.
Making one costs TensorFlow's rewrite of the pipeline, so an instance whose
iterator is gone serves the next one.

For that, its epoch must be able to change, and a variable would make `tf.data`
give up parallelism. So each of its streams adds up two random sources, which
both move on with each pass. The second is ahead of the first by the epoch.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import math
from collections.abc import Generator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._compat.checkpoint_internals import PER_PASS
from keras_tfdata_patch._core import captures, generators
from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._datasets import fingerprints, nesting, shuffles, streams, twins
from keras_tfdata_patch._datasets.epochs import Epoch
from keras_tfdata_patch._datasets.positions import Position
from keras_tfdata_patch._datasets.stages import Shards, Stage, shard_of
from keras_tfdata_patch._datasets.streams import KeyStream
from keras_tfdata_patch._random.sites import Site

_STORES = ("cache_dataset", "cache_dataset_v2", "snapshot_dataset_v2")
#: An instance serves so many epochs. Setting a larger position would be slow.
_ERA = 1024
#: A dataset that is concatenated more often than this is not made again. Its
#: further uses are further passes over the last copy, as under `repeat`.
_MOST_COPIES = 8


class Purpose(enum.Enum):
    ITERATOR = enum.auto()
    #: Iterators that go on from a checkpoint of an earlier release.
    ITERATOR_0_1 = enum.auto()
    ITERATOR_0_2 = enum.auto()
    #: To be read at any index, or hashed. Its keys are a plain range.
    STATELESS = enum.auto()
    SERVICE = enum.auto()


@dataclasses.dataclass(frozen=True)
class _Place:
    """What the stages between a stream and the reader mean for its keys."""

    branch: twins.Branch = ()
    shards: Shards = frozenset()
    #: The `shard` calls further on. They split a stream's keys with its elements,
    #: unless its dataset is itself an element.
    later_shards: Shards = frozenset()
    #: A cache or a snapshot keeps its draws, whichever epoch fills it.
    is_stored: bool = False
    stored_view: int = 0
    #: The passes over it that fill the cache, or 0 if that cannot be told.
    passes_per_fill: int = 0
    #: A `take` ends each pass over it, so that a cache may never be filled.
    is_cut_short: bool = False
    #: The passes over it that a resumed run does not read.
    skipped_passes: int = 0
    #: A snapshot gives all stages before it weights that never change.
    has_fixed_weights: bool = False
    #: It is sent to another device, where its position could not be set.
    is_exported: bool = False


@dataclasses.dataclass(frozen=True)
class Slot:
    """One place where an instance reads a key stream."""

    stream: KeyStream
    place: _Place
    #: Tells apart the uses of one dataset, as in `zip(views, views)`.
    occurrence: int
    shards: Shards
    view: int

    def seed(self, epoch: int) -> Tensor:
        shards = [number for shard in sorted(self.shards) for number in shard]
        epoch = 0 if self.place.is_stored else epoch
        view = [None, self.view] if self.view else []
        seed = generators.mix(epoch, self.occurrence, *shards, *view)
        return tf.constant(np.int64(seed))

    def head_start(self, epoch: int) -> int:
        """How far the second source is ahead of the first."""
        return 0 if self.place.is_stored else epoch % _ERA * PER_PASS


_Steps = Generator[Any, Tensor, Tensor]


class Instance:
    def __init__(self, stage: Stage, epoch: Epoch, purpose: Purpose) -> None:
        self.purpose, self.epoch = purpose, epoch
        self.slots: list[Slot] = []
        self.shuffles: dict[Stage, shuffles.Shuffle] = {}
        self._is_old = purpose in (Purpose.ITERATOR_0_1, Purpose.ITERATOR_0_2)
        self._is_exported = False
        self._shards = frozenset() if self._is_old else stage.shards
        self._sites = stage.contents.sites
        self._passes = [
            shuffles.passes_in(stage, *iterators) if epoch.order else {}
            for iterators in ((1, 0), (0, 1))
            if stage.has_shuffles
        ]
        #: The sources of each slot. They own the state that all copies share.
        self._sources: list[list[Tensor]] = []
        self._shuffle_places: list[_Place] = []
        self._occurrences: collections.Counter[KeyStream] = collections.Counter()
        self._copies: dict[tuple[Stage, _Place], list[Tensor]] = {}
        self._shared: dict[KeyStream, Tensor] = {}
        self._swaps = {source: source.swaps for source in stage.contents.sources}
        self._inputs = {k: v for x in self._swaps.values() if x for k, v in x.items()}
        self.variant = _run(self._make_stage(stage, _Place()))
        del self._copies
        twins.check(
            twins.Use(x.stream.draws, x.place.branch, way)
            for x in (() if self._is_old else self.slots)
            for way in [(x.place.is_stored, x.shards, x.view)]
        )

    @property
    def places(self) -> list[_Place]:
        """Where each stream, then each shuffle, stands in the dataset."""
        return [slot.place for slot in self.slots] + self._shuffle_places

    @functools.cached_property
    def _positions(self) -> list[list[Position]]:
        with tf.device("CPU:0"):
            sources = self._sources + [[x.source()] for x in self.shuffles.values()]
            return [list(map(Position, each)) for each in sources]

    def _starts(self) -> list[tuple[int, ...]]:
        """The position of each source at the start of the epoch."""
        number, order = self.epoch.number, self.epoch.order
        return [(0, slot.head_start(number)) for slot in self.slots] + [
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
        """The positions to go on from, for an iterator that has just been restored.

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
            and epoch.number // _ERA == self.epoch.number // _ERA
            and epoch.view == self.epoch.view
            and (order is None) == (self.epoch.order is None)
            and all(order and x.can_serve(order) for x in self.shuffles.values())
            and not self._is_exported
            and all(source.swaps is old for source, old in self._swaps.items())
        )

    def _make(self, value: Any, place: _Place, fork: Stage | None = None) -> _Steps:
        if isinstance(value, list | tuple):
            items = []
            for index, item in enumerate(value):
                branch = (*place.branch, (fork, index)) if fork else place.branch
                inner = dataclasses.replace(place, branch=branch)
                items.append((yield self._make(item, inner)))
            return items
        source = captures.source_of(value)
        if isinstance(source, Stage) and (
            place.has_fixed_weights or is_needed(source, self.epoch)
        ):
            copies = self._copies.setdefault((source, place), [])
            if len(copies) < _MOST_COPIES or self._is_old:
                copies.append((yield self._make_stage(source, place)))
            return copies[-1]
        if isinstance(source, KeyStream):
            with tf.device(value.device):
                return self._make_stream(source, place)
        if isinstance(source, Site):
            numbers = {} if self._is_old else self._sites.numbers
            number = numbers.get(source, source.traced)
            return source.as_input(number)
        if source is nesting.FORMAT:
            return nesting.format_flag(self.purpose is Purpose.ITERATOR_0_1)
        return self._inputs.get(id(value), value)

    def _make_stage(self, stage: Stage, place: _Place) -> _Steps:
        given, place = dict(stage.arguments), _with_passes(stage, place)
        if stage.name in _STORES and not place.is_stored:
            view = 0 if self._is_old else stage.contents.sites.claim_view("stored")
            place = dataclasses.replace(place, is_stored=True, stored_view=view)
        elif stage.name == "dataset_to_graph_v2":
            place = dataclasses.replace(place, is_exported=True)
            self._is_exported = True
        elif stage.name == "auto_shard_dataset" and _shards_by_hint(given):
            shard = given["num_workers"], given["index"]
            place = dataclasses.replace(place, shards=place.shards | {shard})
        if stage.name == "snapshot_dataset_v2" and stage.leaves:
            place = dataclasses.replace(place, has_fixed_weights=True)
        later_shards = place.later_shards | shard_of(stage.name, given)
        is_key_zip = any(isinstance(leaf, KeyStream) for leaf in stage.leaves)
        for name, value in stage.arguments.items():
            # Each shard reads the whole of a dataset that is captured, or an element.
            whole = {"other_arguments": stage.shards, "components": later_shards}
            shards = place.shards.union(whole.get(name, ()))
            inner = dataclasses.replace(place, shards=shards, later_shards=later_shards)
            if name in whole:
                inner = dataclasses.replace(inner, passes_per_fill=0)
            given[name] = yield self._make(value, inner, None if is_key_zip else stage)
        if stage.name == "snapshot_dataset_v2" and stage.varies:
            number = snapshot_hash(stage)
            if place.stored_view:
                number = generators.mix(number, place.stored_view)
            given |= {"hash_valid": True, "hash": number}
        elif "cache" in given and self.purpose is Purpose.STATELESS:
            given["cache"] = tf.raw_ops.DummyMemoryCache()  # Its name has no address.
        with tf.device(stage.device):
            return stage.op(**given | self._order_of(stage, place))

    def _order_of(self, stage: Stage, place: _Place) -> dict[str, Any]:
        """The arguments that give a shuffle the order of the epoch."""
        if not (stage.reshuffles and self.epoch.order):
            return {}
        if stage not in self.shuffles:
            read, unread = (passes[stage] for passes in self._passes)
            if place.is_exported or self.purpose is not Purpose.ITERATOR:
                read = math.inf  # No position reaches it, but a seed does.
            self._shuffle_places.append(place)
            self.shuffles[stage] = shuffles.Shuffle(
                stage, (read, unread), self.epoch.order, place.is_stored
            )
        shuffle = self.shuffles[stage]
        return shuffle.seeds | {"seed_generator": shuffle.generator}

    def _make_stream(self, stream: KeyStream, place: _Place) -> Tensor:
        if stream in self._shared:
            return self._shared[stream]
        # A shard in another branch counts too, or that would part equal generators.
        shards = stream.shards | place.shards | (self._shards - place.later_shards)
        view = place.stored_view if place.is_stored else self.epoch.view
        slot = Slot(stream, place, self._occurrences[stream], shards, view)
        self._occurrences[stream] += 1
        self.slots.append(slot)
        if self.purpose is Purpose.STATELESS:
            return streams.counting_from(slot.seed(self.epoch.number))
        on_worker = self.purpose is Purpose.SERVICE
        if on_worker or place.is_exported:
            sources = [streams.random_source(slot.seed(self.epoch.number))]
        elif self.purpose is Purpose.ITERATOR_0_1:
            sources = [streams.random_source(0)]
        else:
            seed = slot.seed(self.epoch.number // _ERA)
            sources = [streams.random_source(seed, seed2) for seed2 in (2, 3)]
        self._sources.append(sources)
        keys = streams.keys_from(*sources, on_worker=on_worker)
        if self.purpose is Purpose.ITERATOR_0_1:
            self._shared[stream] = keys
        return keys


def _with_passes(stage: Stage, place: _Place) -> _Place:
    if stage.name in _STORES:
        fills = int(not place.is_cut_short)
        return dataclasses.replace(place, passes_per_fill=fills, skipped_passes=0)
    if stage.skipped_passes:
        place = dataclasses.replace(place, skipped_passes=stage.skipped_passes)
    if stage.kind == "repeat":
        passes = place.passes_per_fill * max(int(stage.arguments["count"]), 0)
        return dataclasses.replace(place, passes_per_fill=passes, is_cut_short=False)
    is_cut_short = place.is_cut_short or stage.kind in ("take", "take_while")
    return dataclasses.replace(place, is_cut_short=is_cut_short)


def is_needed(stage: Stage, epoch: Epoch) -> bool:
    """Whether the dataset itself would give other elements than an instance."""
    return stage.varies or (stage.has_shuffles and epoch.order is not None)


def _run(steps: _Steps) -> Tensor:
    """Runs generators that yield their recursive calls, to any depth."""
    stack, result = [steps], None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as done:
            stack.pop()
            result = done.value
    return result


def _shards_by_hint(arguments: dict[str, Any]) -> bool:
    # The other policies shard the key stream too, or come after it.
    policy = arguments.get("auto_shard_policy")
    return bool(policy == tf.data.experimental.AutoShardPolicy.HINT)


def snapshot_hash(snapshot: Stage) -> int:
    """A name for the snapshot's files that is the same in every epoch and run."""
    variant = snapshot.arguments["input_dataset"]
    if isinstance(source := captures.source_of(variant), Stage) and source.varies:
        variant = Instance(source, Epoch(0), Purpose.STATELESS).variant
    fingerprint = fingerprints.fingerprint(variant)
    compression = str(snapshot.arguments.get("compression")).encode()
    return generators.mix(fingerprint, *compression)


def take(stage: Stage, epoch: Epoch, purpose: Purpose = Purpose.ITERATOR) -> Instance:
    """An instance at the start of `epoch`. Put it in `stage.idle` after use."""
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
