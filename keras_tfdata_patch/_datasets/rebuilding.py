"""Makes a dataset again from its stages, for the use of one reader.

The new dataset has key streams of its own, its own numbers for the draws, and the
present vocabularies. If its epoch was chosen, it has its own order too. It shares
all else with the old one, such as the data and a cache.

It lacks each `prefetch` that comes before a cache or a snapshot. When an iterator is
dropped, as after Keras's look at the first batch, a `prefetch` reports the end of its
data. The cache would then count as complete, and lose the rest for all later epochs.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._compat.checkpoint_internals import PER_PASS
from keras_tfdata_patch._datasets import nesting, pairing, shuffles, snapshots, streams
from keras_tfdata_patch._datasets.epochs import Epoch
from keras_tfdata_patch._datasets.stages import Shards, Stage, shard_of, stage_of
from keras_tfdata_patch._datasets.streams import KeyStream
from keras_tfdata_patch._random import generators
from keras_tfdata_patch._random.draws import Draw
from keras_tfdata_patch._weights import captures

_STORES = ("cache_dataset", "cache_dataset_v2", "snapshot_dataset_v2")
#: An instance serves so many epochs. Setting a larger position would be slow.
EPOCHS_PER_SEED = 1024
#: A dataset that is concatenated more often than this is not made again. Its
#: further uses are further passes over the last copy, as under `repeat`.
_MOST_COPIES = 8


class Purpose(enum.Enum):
    """What a copy is for. An iterator's value is the format of its checkpoints."""

    #: Iterators that go on from a checkpoint of an earlier release keep its format.
    ITERATOR_0_1, ITERATOR_0_2, ITERATOR_0_3 = 1, 2, 3
    ITERATOR = 4
    #: To be read at any index, or hashed. Its keys are a plain range.
    STATELESS = enum.auto()
    SERVICE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Place:
    """What the stages between a stream and the reader mean for its keys."""

    branch: pairing.Branch = ()
    shards: Shards = frozenset()
    #: The `shard` calls further on. They split a stream's keys with its elements,
    #: unless its dataset is itself an element.
    later_shards: Shards = frozenset()
    #: A cache or a snapshot keeps its draws, whichever epoch fills it.
    is_stored: bool = False
    stored_number: int = 0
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
class StreamUse:
    """One place where an instance reads a key stream."""

    stream: KeyStream
    place: Place
    #: Tells apart the uses of one dataset, as in `zip(crops, crops)`.
    occurrence: int
    shards: Shards
    dataset_number: int

    def seed(self, epoch: int) -> Tensor:
        shards = [number for shard in sorted(self.shards) for number in shard]
        epoch = 0 if self.place.is_stored else epoch
        dataset_number = [None, self.dataset_number] if self.dataset_number else []
        seed = generators.mix(epoch, self.occurrence, *shards, *dataset_number)
        return tf.constant(np.int64(seed))

    def for_pairing(self) -> pairing.Use:
        way = self.place.is_stored, self.shards, self.dataset_number
        return pairing.Use(self.stream.draws, self.place.branch, way)

    def head_start(self, epoch: int) -> int:
        """How far the second source is ahead of the first."""
        return 0 if self.place.is_stored else epoch % EPOCHS_PER_SEED * PER_PASS


_Steps = Generator[Any, Tensor, Tensor]


class Rebuilt:
    """A dataset that has been made again for `epoch`. It is in `variant`."""

    def __init__(self, stage: Stage, epoch: Epoch, purpose: Purpose) -> None:
        self.purpose, self.epoch = purpose, epoch
        self.stream_uses: list[StreamUse] = []
        self.shuffles: dict[Stage, shuffles.Shuffle] = {}
        self._is_old = purpose in (Purpose.ITERATOR_0_1, Purpose.ITERATOR_0_2)
        #: Earlier releases kept every `prefetch`, and their checkpoints need them.
        self.lacks_prefetch = stage.stores_prefetch and purpose is Purpose.ITERATOR
        self._is_exported = False
        self._shards = frozenset() if self._is_old else stage.shards
        self._numbering = stage.contents.numbering
        self._passes = [
            shuffles.passes_in(stage, *iterators) if epoch.order else {}
            for iterators in ((1, 0), (0, 1))
            if stage.has_shuffles
        ]
        #: The sources of each use. They own the state that all copies share.
        self._sources: list[list[Tensor]] = []
        self._shuffle_places: list[Place] = []
        self._occurrences: collections.Counter[KeyStream] = collections.Counter()
        self._copies: dict[tuple[Stage, Place], list[Tensor]] = {}
        self._shared: dict[KeyStream, Tensor] = {}
        self._replacements = {x: x.replacements for x in stage.contents.dependencies}
        self._inputs = {
            k: v for x in self._replacements.values() if x for k, v in x.items()
        }
        self.variant = _run(self._make_stage(stage, Place()))
        del self._copies
        if not self._is_old:
            pairing.check(use.for_pairing() for use in self.stream_uses)

    def _make(self, value: Any, place: Place, fork: Stage | None = None) -> _Steps:
        if isinstance(value, list | tuple):
            items = []
            for index, item in enumerate(value):
                branch = (*place.branch, (fork, index)) if fork else place.branch
                inner = replace(place, branch=branch)
                items.append((yield self._make(item, inner)))
            return items
        origin = captures.origin_of(value)
        if isinstance(origin, Stage) and (
            place.has_fixed_weights
            or (place.is_stored and origin.has_prefetch)
            or is_needed(origin, self.epoch)
        ):
            copies = self._copies.setdefault((origin, place), [])
            if len(copies) < _MOST_COPIES or self._is_old:
                copies.append((yield self._make_stage(origin, place)))
            return copies[-1]
        if isinstance(origin, KeyStream):
            with tf.device(value.device):
                return self._make_stream(origin, place)
        if isinstance(origin, Draw):
            numbers = {} if self._is_old else self._numbering.numbers
            number = numbers.get(origin, origin.traced)
            return origin.as_input(number)
        if origin is nesting.FORMAT:
            return nesting.format_flag(self.purpose is Purpose.ITERATOR_0_1)
        return self._inputs.get(id(value), value)

    def _make_stage(self, stage: Stage, place: Place) -> _Steps:
        given, place = dict(stage.arguments), _with_passes(stage, place)
        if stage.name in _STORES and not place.is_stored:
            numbering = stage.contents.numbering
            number = 0 if self._is_old else numbering.claim_dataset_number("stored")
            place = replace(place, is_stored=True, stored_number=number)
        elif stage.name == "dataset_to_graph_v2":
            place = replace(place, is_exported=True)
            self._is_exported = True
        elif stage.name == "auto_shard_dataset" and _shards_by_hint(given):
            shard = given["num_workers"], given["index"]
            place = replace(place, shards=place.shards | {shard})
        if stage.name == "snapshot_dataset_v2" and stage.leaves:
            place = replace(place, has_fixed_weights=True)
        later_shards = place.later_shards | shard_of(stage.name, given)
        is_key_zip = any(isinstance(leaf, KeyStream) for leaf in stage.leaves)
        for name, value in stage.arguments.items():
            # Each shard reads the whole of a dataset that is captured, or an element.
            whole = {"other_arguments": stage.shards, "components": later_shards}
            shards = place.shards.union(whole.get(name, ()))
            inner = replace(place, shards=shards, later_shards=later_shards)
            if name in whole:
                inner = replace(inner, passes_per_fill=0)
            given[name] = yield self._make(value, inner, None if is_key_zip else stage)
        if self.lacks_prefetch and place.is_stored and stage.kind == "prefetch":
            return given["input_dataset"]
        if stage.name == "snapshot_dataset_v2" and stage.varies:
            number = snapshot_hash(stage)
            if place.stored_number:
                number = generators.mix(number, place.stored_number)
            given |= {"hash_valid": True, "hash": number}
        elif "cache" in given and self.purpose is Purpose.STATELESS:
            given["cache"] = tf.raw_ops.DummyMemoryCache()  # Its name has no address.
        with tf.device(stage.device):
            return stage.op(**given | self._order_of(stage, place))

    def _order_of(self, stage: Stage, place: Place) -> dict[str, Any]:
        """The arguments that give a shuffle the order of the epoch."""
        if not (stage.reshuffles and self.epoch.order):
            return {}
        if stage not in self.shuffles:
            read, unread = (passes[stage] for passes in self._passes)
            has_no_iterator = self.purpose in (Purpose.STATELESS, Purpose.SERVICE)
            if place.is_exported or has_no_iterator:
                read = math.inf  # No position reaches it, but a seed does.
            self._shuffle_places.append(place)
            self.shuffles[stage] = shuffles.Shuffle(
                stage, (read, unread), self.epoch.order, place.is_stored
            )
        shuffle = self.shuffles[stage]
        return shuffle.seeds | {"seed_generator": shuffle.generator}

    def _make_stream(self, stream: KeyStream, place: Place) -> Tensor:
        if stream in self._shared:
            return self._shared[stream]
        # A shard in another branch counts too, or that would part equal generators.
        shards = stream.shards | place.shards | (self._shards - place.later_shards)
        number = place.stored_number if place.is_stored else self.epoch.dataset_number
        use = StreamUse(stream, place, self._occurrences[stream], shards, number)
        self._occurrences[stream] += 1
        self.stream_uses.append(use)
        if self.purpose is Purpose.STATELESS:
            return streams.counting_from(use.seed(self.epoch.number))
        on_worker = self.purpose is Purpose.SERVICE
        if on_worker or place.is_exported:
            sources = [streams.random_source(use.seed(self.epoch.number))]
        elif self.purpose is Purpose.ITERATOR_0_1:
            sources = [streams.random_source(0)]
        else:
            seed = use.seed(self.epoch.number // EPOCHS_PER_SEED)
            sources = [streams.random_source(seed, seed2) for seed2 in (2, 3)]
        self._sources.append(sources)
        keys = streams.keys_from(*sources, on_worker=on_worker)
        if self.purpose is Purpose.ITERATOR_0_1:
            self._shared[stream] = keys
        return keys


def _with_passes(stage: Stage, place: Place) -> Place:
    if stage.name in _STORES:
        fills = int(not place.is_cut_short)
        return replace(place, passes_per_fill=fills, skipped_passes=0)
    if stage.skipped_passes:
        place = replace(place, skipped_passes=stage.skipped_passes)
    if stage.kind == "repeat":
        passes = place.passes_per_fill * max(int(stage.arguments["count"]), 0)
        return replace(place, passes_per_fill=passes, is_cut_short=False)
    is_cut_short = place.is_cut_short or stage.kind in ("take", "take_while")
    return replace(place, is_cut_short=is_cut_short)


def is_needed(stage: Stage, epoch: Epoch) -> bool:
    """Whether the dataset itself would give other elements than an instance."""
    has_order = stage.has_shuffles and epoch.order is not None
    return stage.varies or has_order or stage.stores_prefetch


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
    """Returns a name for a snapshot's files, the same in every epoch and run."""
    variant = snapshot.arguments["input_dataset"]
    if (stage := stage_of(variant)) and stage.varies:
        variant = Rebuilt(stage, Epoch(0), Purpose.STATELESS).variant
    fingerprint = snapshots.fingerprint(variant)
    compression = str(snapshot.arguments.get("compression")).encode()
    return generators.mix(fingerprint, *compression)
