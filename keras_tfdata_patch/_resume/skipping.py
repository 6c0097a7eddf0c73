"""Drops the first elements of a dataset, and computes as few of them as it can.

`dataset.skip(n)` would decode and augment all that it drops. So the skip is moved
towards the source, through each stage that holds no state: skipping 10 batches of
32 after a `map` is skipping 320 elements before it. Whole passes of a `repeat` are
not read at all, if each has the same length. The stages on the way are replaced by
copies, and the user's dataset stays as it is.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset, Tensor
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._datasets import fitting
from keras_tfdata_patch._datasets.stages import Stage, stage_of
from keras_tfdata_patch._datasets.streams import KeyStream
from keras_tfdata_patch._native import native
from keras_tfdata_patch._random.keys import KEY_SPEC
from keras_tfdata_patch._resume.exactness import holds_state
from keras_tfdata_patch._resume.progress import Progress
from keras_tfdata_patch._weights import captures

_UNCHANGED = ("options", "prefetch", "_same")
_BATCHES = ("batch", "padded_batch", "map_and_batch")
_SAME_LENGTH = (*_UNCHANGED, "map", "shuffle", "cache", "assert_cardinality")
#: They make the same elements, in whichever order they get their input.
_ORDER_FREE = (*_SAME_LENGTH, "filter", "flat_map", "interleave", "unbatch")
#: Each pass over one of them is one pass over each of its inputs.
_ONE_PASS = {*_ORDER_FREE, *_BATCHES, "zip", "take", "skip", "shard"} - {"cache"}
_COUNTED_TOGETHER = 64
_ALL = 2**62
_plain = tf.autograph.experimental.do_not_convert


def can_skip(steps: Any) -> bool:
    """Whether each step of this `EpochIterator` takes one element of a dataset."""
    dataset = getattr(steps.data_adapter, "_dataset", None)
    if (stage := stage_of(getattr(dataset, "_variant_tensor", None))) is None:
        return False
    if not all(x.inputs for x in stage.upstream() if "input_dataset" in x.arguments):
        return False  # A part of it was made before the import.
    strategy = getattr(steps, "_distribute_strategy", None)
    if strategy is None or strategy.num_replicas_in_sync == 1:
        return True
    # A strategy batches anew, and each worker may read files of its own.
    return native.process_count() == 1 and _batch_size(stage) is not None


def without_first(dataset: Dataset, count: int, progress: Progress) -> Dataset:
    """Like `dataset.skip(count)`, for one iterator of `fit`."""
    variant = dataset._variant_tensor
    rest = _Skip(_stage(variant), progress).into(variant, count)
    return tf_internals.VariantDataset(rest, dataset.element_spec)


def _stage(variant: Tensor) -> Stage:
    return captures.origin_of(variant)


def _new_stage(variant: Tensor, op: Any, arguments: dict[str, Any]) -> Tensor:
    """Returns a stand-in for `variant`, which its iterator makes by calling `op`."""
    old, new = _stage(variant), Stage(op, arguments)
    new.device, new.schedule = old.device, old.schedule
    new.varies = new.is_ours = True
    return captures.set_origin(tf.identity(variant), new)


def _changed(variant: Tensor, op: Any = None, **arguments: Any) -> Tensor:
    stage = _stage(variant)
    op = functools.wraps(stage.op)(op) if op else stage.op
    return _new_stage(variant, op, stage.arguments | arguments)


def _batch_size(stage: Stage) -> int | None:
    """Returns the size that all batches but the last one have, if that is known."""
    while stage.kind in _UNCHANGED:
        (stage,) = stage.inputs
    if stage.kind in _BATCHES:
        return int(stage.arguments["batch_size"])
    shape = tf.TensorShape(stage.arguments.get("output_shapes", [None])[0])
    return shape[0] if shape.rank else None


def _input_count(stage: Stage, count: int) -> int:
    """Returns how many elements `stage` reads to make `count`, or 0 if unknown."""
    given = stage.arguments
    if stage.kind in (*_BATCHES, "shard"):
        return count * int(
            given["num_shards" if stage.kind == "shard" else "batch_size"]
        )
    if stage.kind == "rebatch" and tf.size(given.get("batch_sizes", ())) == 1:
        rows, size = (
            count * int(np.sum(given["batch_sizes"])),
            _batch_size(stage.inputs[0]),
        )
        return rows // size if size and not rows % size else 0
    if stage.kind == "zip":
        return count * (len(stage.inputs) + _has_keys(stage) == len(stage.tensors))
    kinds = (*_UNCHANGED, "map", "take", "skip", "assert_cardinality")
    return count if stage.kind in kinds else 0


def _has_keys(stage: Stage) -> bool:
    """Whether it is the `zip` that gives a function which draws its keys."""
    return any(isinstance(leaf, KeyStream) for leaf in stage.leaves)


class _Skip:
    """Moves one skip into one dataset."""

    def __init__(self, last: Stage, progress: Progress) -> None:
        self._progress, self._schedule = progress, last.schedule
        self._readers = collections.Counter(
            x for s in last.upstream() for x in s.inputs
        )

    def into(self, variant: Tensor, count: int, is_repeated: bool = False) -> Tensor:
        """Returns `variant` without the first `count` elements of its first pass."""
        if not count:
            return variant
        stage = _stage(variant)
        if not self._gains(stage, count, is_repeated):
            return self._read_and_drop(variant, count, is_repeated)
        if stage.kind == "repeat":
            return self._into_repeat(variant, count)
        if stage.kind == "zip" and not _has_keys(stage):
            inputs = [self.into(x, count, is_repeated) for x in stage.tensors]
            return _changed(variant, input_datasets=inputs)
        inner = self.into(stage.tensors[0], _input_count(stage, count), is_repeated)
        if stage.kind == "zip":
            inputs = [inner, stage.tensors[1]]
            return _changed(variant, _zip_after(stage, count), input_datasets=inputs)
        if stage.kind in ("assert_cardinality", "_same"):
            _stage(inner).schedule = self._schedule
            return inner
        if stage.kind == "take" and (most := int(stage.arguments["count"])) >= 0:
            left = np.int64(max(most - count, 0))
            return _changed(variant, input_dataset=inner, count=left)
        return _changed(variant, input_dataset=inner)

    def _gains(self, stage: Stage, count: int, is_repeated: bool) -> bool:
        """Whether a skip can move up from `stage`, and then saves a `map` or a pass."""
        if self._readers[stage] > 1 or holds_state(stage):
            return False
        if stage.kind in ("repeat", "take", "assert_cardinality") and is_repeated:
            return False  # Their numbers would change for later passes too.
        if stage.kind == "repeat":
            return True
        count = _input_count(stage, count)
        inputs = (self._gains(x, count, is_repeated) for x in stage.inputs)
        return bool(count) and (stage.kind.startswith("map") or any(inputs))

    def _into_repeat(self, variant: Tensor, count: int) -> Tensor:
        stage = _stage(variant)
        inner, times = stage.tensors[0], int(stage.arguments["count"])
        length = self._length(inner, count)
        if not length or (length <= count and not self._can_jump(_stage(inner))):
            if times < 0 and _stage(inner).kind == "map":
                if self._gains(_stage(inner), count, is_repeated=True):
                    return self._repeat_before_map(variant, count)
            return self._read_and_drop(variant, count)
        passes, rest = (0, count) if length > count else divmod(count, int(length))
        is_finite = _cardinality(inner) != math.inf
        if self._gains(_stage(inner), rest, is_finite):
            inner, rest = self.into(inner, rest, is_finite), 0

        def repeat_less(**given: Any) -> Tensor:
            left = times if times < 0 else max(times - passes, 0)
            return stage.op(**given | {"count": np.int64(left)})

        repeated = _changed(variant, repeat_less, input_dataset=inner)
        _stage(repeated).skipped_passes = passes
        return self._read_and_drop(repeated, rest) if rest else repeated

    def _repeat_before_map(self, variant: Tensor, count: int) -> Tensor:
        """Skips in `x.repeat().map(f)`, which gives what `x.map(f).repeat()` gives."""
        mapped = _stage(variant).tensors[0]
        unmapped = _stage(mapped).tensors[0]
        types = [x.dtype for x in _stage(unmapped).as_dataset(unmapped).element_spec]
        structure = {"output_types": types, "output_shapes": [None] * len(types)}
        repeated = _changed(variant, input_dataset=unmapped, **structure)
        return _changed(mapped, input_dataset=self._into_repeat(repeated, count))

    def _can_jump(self, last: Stage) -> bool:
        """Whether a pass moves each shuffle and key stream by one, and nothing else."""
        pending, is_cut_short = [last], False
        while pending:
            stage = pending.pop()
            is_cut_short |= stage.kind in ("take", "zip") and not _has_keys(stage)
            if stage.kind == "cache" and not is_cut_short:
                continue  # Only the first pass that is read opens its input.
            if holds_state(stage):
                return False
            if stage.has_shuffles or stage.contents.streams:
                captures_datasets = stage.kind != "zip" and len(stage.inputs) > 1
                is_shared = self._readers[stage] > 1
                if captures_datasets or is_shared or stage.kind not in _ONE_PASS:
                    return False
            pending += stage.inputs
        return True

    def _length(self, variant: Tensor, most: int) -> float | None:
        """Returns the length that each pass has, or any number if it is over `most`."""
        if (known := _cardinality(variant)) is not None:
            return known
        stage = _stage(variant)
        if stage.kind in _SAME_LENGTH or (_has_keys(stage) and stage.inputs):
            return self._length(stage.tensors[0], most)
        if stage.kind in _BATCHES:
            size = int(stage.arguments["batch_size"])
            rows = self._length(stage.tensors[0], (most + 1) * size)
            rounded = math.floor if stage.arguments["drop_remainder"] else math.ceil
            return rows and rounded(rows / size)
        for each in stage.upstream():
            is_reordered = each.has_shuffles and each.kind not in _ORDER_FREE
            if is_reordered or _has_keys(each) or holds_state(each, or_draws=True):
                return None
        return self._count(variant, most + 1)

    def _count(self, variant: Tensor, most: int) -> int:
        dataset = fitting.scheduled(_stage(variant).as_dataset(variant), self._schedule)
        numbered = tf.data.Dataset.zip(dataset, tf.data.Dataset.range(1, most + 1))
        numbers = numbered.map(_plain(_second), synchronous=True)
        batches = iter(numbers.batch(_COUNTED_TOGETHER))
        counted, total = 0, math.ceil(most / _COUNTED_TOGETHER)
        for size in self._progress.chunks(total, may_end_sooner=True):
            read = list(itertools.islice(batches, size))
            counted = int(read[-1][-1]) if read else counted
            if len(read) < size:
                break
        return counted

    def _read_and_drop(
        self, variant: Tensor, count: int, is_repeated: bool = False
    ) -> Tensor:
        """Skips beside a second dataset, whose Python code times or ends the skip."""
        sizes, kept = self._progress.chunks(count), []

        def next_size() -> int:
            size = next(sizes, _ALL)
            return 0 if self._progress.has_given_up else size

        def flags(size: Tensor) -> Dataset:
            return tf.data.Dataset.from_tensors(tf.equal(size, _ALL)).repeat(size)

        def skip(input_dataset: Tensor) -> Tensor:
            whole = _stage(variant).as_dataset(input_dataset)
            chunks = tf.data.Dataset.range(_ALL).map(_in_python(next_size))
            chunks = chunks.take_while(_plain(lambda size: size > 0))
            ticks = chunks.flat_map(_plain(flags if is_repeated else chunks.range))
            pairs = tf.data.Dataset.zip(whole, ticks)
            # `skip` is faster, but would drop elements from every pass.
            rest = pairs.filter(_plain(_second)) if is_repeated else pairs.skip(count)
            # `take` keeps this `map` from being fused with a `batch`, which is slow.
            kept.append(rest.map(_plain(lambda x, _: x), synchronous=True).take(_ALL))
            return kept[-1]._variant_tensor  # The dataset owns the Python function.

        return _new_stage(variant, skip, {"input_dataset": variant})


def _zip_after(stage: Stage, count: int) -> Callable[..., Tensor]:
    """Returns the op of a `zip` with keys, without the first `count` keys."""
    skipped, kept = _in_python(_only_once(count)), []

    def count_on(first: Tensor) -> Dataset:  # Keys are consecutive numbers.
        return tf.data.Dataset.range(first + skipped(), tf.int64.max)

    def zip_after(input_datasets: list[Tensor], **others: Any) -> Tensor:
        elements, keys = input_datasets
        first = tf_internals.VariantDataset(keys, KEY_SPEC).take(1)
        kept.append(first.flat_map(_plain(count_on)))  # It owns a Python function.
        return stage.op(input_datasets=[elements, kept[-1]._variant_tensor], **others)

    return zip_after


def _second(_: Any, second: Tensor) -> Tensor:
    return second


def _cardinality(variant: Tensor) -> float | None:
    number = int(tf.raw_ops.DatasetCardinality(input_dataset=variant))
    if number == tf.data.UNKNOWN_CARDINALITY:
        return None
    return math.inf if number == tf.data.INFINITE_CARDINALITY else number


def _only_once(number: int) -> Callable[[], int]:
    """Returns a function that gives `number` at its first call, and then 0."""
    return functools.partial(next, iter([number]), 0)


def _in_python(function: Callable[[], int]) -> Callable[..., Tensor]:
    def call(*_: Tensor) -> Tensor:
        number = tf.numpy_function(lambda: np.int64(function()), [], tf.int64)
        return tf.ensure_shape(number, ())

    return _plain(call)
