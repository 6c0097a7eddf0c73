"""Makes a dataset again from its stage, for the use of one iterator.

An instance has key streams of its own, and the present values of adapted layers.
It shares all else with the dataset, such as the data, a cache, and the order of
a shuffle. Making one costs TensorFlow's rewrite of the pipeline, so an instance
whose iterator is gone serves the next one.

For that, its epoch must be able to change, and a variable would make `tf.data`
give up parallelism. So each of its streams adds up two random sources, which
both move on with each pass. The second is ahead of the first by the epoch.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
from collections.abc import Generator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._core import captures, generators
from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._datasets import fingerprints, nesting, positions, streams
from keras_tfdata_patch._datasets.stages import Shards, Stage, shard_of
from keras_tfdata_patch._datasets.streams import KeyStream
from keras_tfdata_patch._random import pairing
from keras_tfdata_patch._weights.mirrors import AttributeMirror

_STORES = ("cache_dataset", "cache_dataset_v2", "snapshot_dataset_v2")
#: An instance serves so many epochs. Setting a larger position would be slow.
_ERA = 1024


class Purpose(enum.Enum):
    ITERATOR = enum.auto()
    #: An iterator that goes on from a checkpoint of release 0.1.
    ITERATOR_0_1 = enum.auto()
    #: To be read at any index, or hashed. Its keys are a plain range.
    STATELESS = enum.auto()
    SERVICE = enum.auto()


@dataclasses.dataclass(frozen=True)
class _Place:
    """What the stages between a stream and the reader mean for its keys."""

    purpose: Purpose
    shards: Shards = frozenset()
    #: The `shard` calls further on. They split a stream's keys with its elements,
    #: unless its dataset is itself an element.
    later_shards: Shards = frozenset()
    #: A cache or a snapshot keeps its draws, whichever epoch fills it.
    is_stored: bool = False
    #: It is sent to another device, where its position could not be set.
    is_exported: bool = False


@dataclasses.dataclass(frozen=True)
class Slot:
    """One place where an instance reads a key stream."""

    stream: KeyStream
    place: _Place
    #: Tells apart the uses of one dataset, as in `zip(views, views)`.
    occurrence: int

    @property
    def shards(self) -> Shards:
        return self.stream.shards | self.place.shards

    def seed(self, epoch: int) -> Tensor:
        shards = [number for shard in sorted(self.shards) for number in shard]
        epoch = 0 if self.place.is_stored else epoch
        return tf.constant(generators.mix(epoch, self.occurrence, *shards), tf.int64)

    def lead(self, epoch: int) -> int:
        """How far the second source is ahead of the first."""
        return 0 if self.place.is_stored else epoch % _ERA * positions.PER_PASS


_Steps = Generator[Any, Tensor, Tensor]


class Instance:
    def __init__(self, stage: Stage, epoch: int, purpose: Purpose) -> None:
        self.purpose, self.epoch = purpose, epoch
        self.slots: list[Slot] = []
        #: The sources of each slot. They own the state that all copies share.
        self._sources: list[list[Tensor]] = []
        self._occurrences: collections.Counter[KeyStream] = collections.Counter()
        self._shared: dict[KeyStream, Tensor] = {}
        self._values: dict[AttributeMirror, Tensor] = {}
        self.variant = _run(self._make_stage(stage, _Place(purpose)))

    @functools.cached_property
    def _positions(self) -> list[list[positions.Position]]:
        with tf.device("CPU:0"):
            return [list(map(positions.Position, each)) for each in self._sources]

    def get_positions(self) -> list[int]:
        """How far each stream has come since the start of the epoch."""
        return [first.get() for first, *_ in self._positions]

    def set_positions(self, epoch: int, values: list[int]) -> None:
        self.epoch = epoch
        # A stateless instance has slots, and no sources.
        for slot, each, value in zip(self.slots, self._positions, values, strict=False):
            for position, lead in zip(each, (0, slot.lead(epoch)), strict=False):
                position.set(value + lead)

    def can_serve(self, epoch: int) -> bool:
        """Whether it can be moved to `epoch`, and has today's adapted values."""
        return (
            self.purpose is Purpose.ITERATOR
            and epoch // _ERA == self.epoch // _ERA
            and not any(slot.place.is_exported for slot in self.slots)
            and all(mirror.packed is old for mirror, old in self._values.items())
        )

    def start(self, epoch: int) -> None:
        """Moves all streams to the start of `epoch`."""
        self.set_positions(epoch, [0] * len(self.slots))
        pairing.warn_if_unpaired(
            (slot.stream.draws, slot.shards, slot.place.is_stored)
            for slot in self.slots
        )

    def _make(self, value: Any, place: _Place) -> _Steps:
        if isinstance(value, list | tuple):
            items = []
            for item in value:
                items.append((yield self._make(item, place)))
            return items
        source = captures.source_of(value)
        if isinstance(source, Stage) and source.varies:
            return (yield self._make_stage(source, place))
        if isinstance(source, KeyStream):
            with tf.device(value.device):
                return self._make_stream(source, place)
        if isinstance(source, AttributeMirror):
            return self._values.setdefault(source, source.packed)
        if source is nesting.FORMAT:
            return nesting.format_flag(place.purpose is Purpose.ITERATOR_0_1)
        return value

    def _make_stage(self, stage: Stage, place: _Place) -> _Steps:
        given = dict(stage.arguments)
        if stage.name in _STORES:
            place = dataclasses.replace(place, is_stored=True)
        elif stage.name == "dataset_to_graph_v2":
            place = dataclasses.replace(place, is_exported=True)
        elif stage.name == "auto_shard_dataset" and _shards_by_hint(given):
            shard = given["num_workers"], given["index"]
            place = dataclasses.replace(place, shards=place.shards | {shard})
        later_shards = place.later_shards | shard_of(stage.name, given)
        for name, value in stage.arguments.items():
            # Each shard reads the whole of a dataset that is captured, or an element.
            whole = {"other_arguments": stage.shards, "components": later_shards}
            shards = place.shards.union(whole.get(name, ()))
            given[name] = yield self._make(
                value,
                dataclasses.replace(place, shards=shards, later_shards=later_shards),
            )
        if stage.name == "snapshot_dataset_v2":
            given |= {"hash_valid": True, "hash": snapshot_hash(stage)}
        elif "cache" in given and place.purpose is Purpose.STATELESS:
            given["cache"] = tf.raw_ops.DummyMemoryCache()  # Its name has no address.
        with tf.device(stage.device):
            return stage.op(**given)

    def _make_stream(self, stream: KeyStream, place: _Place) -> Tensor:
        if stream in self._shared:
            return self._shared[stream]
        slot = Slot(stream, place, self._occurrences[stream])
        self._occurrences[stream] += 1
        self.slots.append(slot)
        if place.purpose is Purpose.STATELESS:
            return streams.counting_from(slot.seed(self.epoch))
        on_worker = place.purpose is Purpose.SERVICE
        if on_worker or place.is_exported:
            sources = [streams.random_source(slot.seed(self.epoch))]
        elif place.purpose is Purpose.ITERATOR_0_1:
            sources = [streams.random_source(0)]
        else:
            seed = slot.seed(self.epoch // _ERA)
            sources = [streams.random_source(seed, seed2) for seed2 in (2, 3)]
        self._sources.append(sources)
        keys = streams.keys_from(*sources, on_worker=on_worker)
        if place.purpose is Purpose.ITERATOR_0_1:
            self._shared[stream] = keys
        return keys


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
        variant = Instance(source, 0, Purpose.STATELESS).variant
    fingerprint = fingerprints.fingerprint(variant)
    compression = str(snapshot.arguments.get("compression")).encode()
    return generators.mix(fingerprint, *compression)


def take(stage: Stage, epoch: int, purpose: Purpose = Purpose.ITERATOR) -> Instance:
    """An instance at the start of `epoch`. Put it in `stage.idle` after use."""
    idle = None
    if purpose is Purpose.ITERATOR:
        with contextlib.suppress(IndexError):  # Another thread may get there first.
            idle = stage.idle.pop()
    can_serve = idle and idle.can_serve(epoch)
    instance = idle if idle and can_serve else Instance(stage, epoch, purpose)
    instance.start(epoch)
    return instance
