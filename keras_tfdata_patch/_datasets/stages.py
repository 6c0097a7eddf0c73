"""How each dataset was made, so that it can be made again with other inputs.

A dataset is an immutable object in TensorFlow's runtime, which all its iterators
share. To give an iterator an epoch of its own, it needs a dataset of its own.
So the tensor that stands for a dataset remembers the op call that made it. That
also finds the datasets that `Dataset._inputs()` hides: those that are elements
of another, and those that a function captures.
"""

import dataclasses
import functools
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset, Tensor
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._datasets.streams import EpochCount, KeyStream
from keras_tfdata_patch._datasets.user_calls import UserCall
from keras_tfdata_patch._dispatch.context import Trace
from keras_tfdata_patch._random.draws import Numbering
from keras_tfdata_patch._weights import captures
from keras_tfdata_patch._weights.following import Dependency, dependencies_in

#: The number of shards and the index, for each `shard` that elements have passed.
Shards = frozenset[tuple[int, int]]
_RESHUFFLES = ("reshuffle_each_iteration", "rerandomize_each_iteration")


class Stage:
    """One call of an op, with the arguments by name."""

    def __init__(self, op: Callable[..., Tensor], arguments: dict[str, Any]) -> None:
        self.op, self.arguments = op, arguments
        self.name = op.__name__
        #: The name of the `Dataset` method, as a rule.
        self.kind = re.sub(r"^parallel_|_dataset(_v\d)?$", "", self.name)
        self.tensors = [x for x in _flat(arguments) if isinstance(x, tf.Tensor)]
        self.functions = [x for x in arguments.values() if hasattr(x, "function_def")]
        self.traces = [trace for f in self.functions if (trace := trace_of(f))]
        origins = [x for x in map(captures.origin_of, self.tensors) if x is not None]
        self.inputs = [x for x in origins if isinstance(x, Stage)]
        self.leaves = [x for x in origins if not isinstance(x, Stage)]
        self.leaves += [record for trace in self.traces for record in trace.records]
        #: Each iterator needs this stage made again.
        self.varies: bool = any(x.varies for x in self.inputs) or not all(
            isinstance(leaf, Dependency) and leaf.replacements is None
            for leaf in self.leaves
        )
        #: Each pass over it has another order, or other numbers.
        self.reshuffles = "seed_generator" in arguments and any(
            arguments.get(name) for name in _RESHUFFLES
        )
        self.count = EpochCount() if self.reshuffles else None
        self.has_shuffles: bool = self.reshuffles or any(
            x.has_shuffles for x in self.inputs
        )
        self.has_prefetch: bool = self.kind == "prefetch" or any(
            x.has_prefetch for x in self.inputs
        )
        #: A `cache` or a `snapshot` comes after a `prefetch`, which copies leave out.
        self.stores_prefetch: bool = any(x.stores_prefetch for x in self.inputs) or (
            self.has_prefetch and self.kind in ("cache", "snapshot")
        )
        #: It draws, shuffles, reads layers or weights, or has `stores_prefetch`.
        self.is_ours: bool = bool(self.leaves or self.stores_prefetch) or (
            self.reshuffles or any(x.is_ours for x in self.inputs)
        )
        self.shards: Shards = shard_of(self.name, arguments).union(
            *(x.shards for x in self.inputs), *(x.shards for x in self.traces)
        )
        self.device = ""
        self.user_call: UserCall | None = None
        #: Gives the epoch for its iterators, in place of its own counts.
        self.schedule: Any = next((x.schedule for x in self.inputs if x.schedule), None)
        #: The epoch that `set_epoch` has set for its next iterator.
        self.next_epoch: int | None = None
        self.is_counted_by_hand = False
        #: The passes of a `repeat` that a resumed run does not read.
        self.skipped_passes = 0
        #: Copies of the dataset that no iterator is using.
        self.idle: list[Any] = []

    def upstream(self) -> Iterator["Stage"]:
        """This stage and all that it is made from, once each."""
        seen, pending = {self}, [self]
        while pending:
            yield (stage := pending.pop())
            new = [x for x in dict.fromkeys(stage.inputs) if x not in seen]
            pending += new
            seen.update(new)

    @functools.cached_property
    def seeds(self) -> tuple[int, int]:
        """The two seeds of a shuffle. If it has none, all its copies share new ones."""
        seed, seed2 = int(self.arguments["seed"]), int(self.arguments["seed2"])
        return (seed, seed2) if seed or seed2 else (secrets.randbits(63), 1)

    @functools.cached_property
    def contents(self) -> "Contents":
        stages = [stage for stage in self.upstream() if stage.is_ours]
        leaves = list(dict.fromkeys(x for stage in stages for x in stage.leaves))
        return Contents(
            [leaf for leaf in leaves if isinstance(leaf, KeyStream)],
            dependencies_in(leaves),
            [trace for stage in stages for trace in stage.traces],
            [stage.count for stage in stages if stage.count],
        )

    def own_nodes(self) -> Iterator[Any]:
        """The ops in the functions of this stage, and in all that those call."""
        for function in self.functions:
            yield from function.function_def.node_def
            for callee in function.graph._functions.values():
                yield from callee.cached_definition.node_def

    def nodes(self) -> Iterator[Any]:
        return (node for stage in self.upstream() for node in stage.own_nodes())

    def as_dataset(self, variant: Tensor) -> Dataset:
        """Wraps a variant of this stage. Its elements are tuples of flat tensors."""
        stage, given = self, self.arguments
        while not {"output_types", "components"} & given.keys() and stage.inputs:
            given = (stage := stage.inputs[0]).arguments
        components = [tf.as_dtype(x.dtype) for x in given.get("components", ())]
        types = given.get("output_types") or components or [tf.string]  # A file reader.
        specs = tuple(tf.TensorSpec(None, dtype) for dtype in types)
        return tf_internals.VariantDataset(variant, specs)


@dataclasses.dataclass(frozen=True)
class Contents:
    """The key streams, dependencies, traces and shuffles of a whole pipeline."""

    streams: list[KeyStream]
    dependencies: list[Dependency]
    traces: list[Trace]
    shuffles: list[EpochCount]

    @functools.cached_property
    def numbering(self) -> Numbering:
        return Numbering(draw for trace in self.traces for draw in trace.draws)

    def catch_up(self) -> None:
        """Follows what has changed since the functions were traced, or raises."""
        for dependency in self.dependencies:
            dependency.refresh()


def _flat(arguments: dict[str, Any]) -> Iterator[Any]:
    for value in arguments.values():
        yield from value if isinstance(value, list | tuple) else [value]


def stage_of(variant: object) -> Stage | None:
    origin = captures.origin_of(variant)
    return origin if isinstance(origin, Stage) else None


def trace_of(function: Any) -> Trace | None:
    return getattr(getattr(function, "graph", None), "_tfdata_trace", None)


def shard_of(op_name: str, arguments: dict[str, Any]) -> Shards:
    if op_name == "shard_dataset":
        count, index = (
            tf.get_static_value(arguments[name]) for name in ("num_shards", "index")
        )
        if count is not None and index is not None and count > 1:
            return frozenset({(int(count), int(index))})
    return frozenset()
