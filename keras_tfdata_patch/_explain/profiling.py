"""Times the steps of a pipeline, in a copy that runs one step at a time.

A first run counts how many elements each step makes. Then the pipeline is cut
off after each step in turn, and timed for that many. A step's own time is what
it adds to that of its inputs.
"""

import inspect
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset, Tensor
from keras_tfdata_patch._compat.dataset_internals import ops
from keras_tfdata_patch._datasets import streams
from keras_tfdata_patch._datasets.stages import Stage
from keras_tfdata_patch._explain.steps import Step
from keras_tfdata_patch._weights import captures

# They hold state that the dataset shares, or run ahead, and pass each element on.
_LEFT_OUT = ("cache", "snapshot", "shuffle", "prefetch", "options")
_SEQUENTIAL = {
    "map": ops.map_dataset,
    "batch": ops.batch_dataset_v2,
    "interleave": ops.interleave_dataset,
}


def _copy(order: list[Stage], finish: Callable[[Stage, Tensor], Tensor]) -> Any:
    """A copy of each stage, with keys that belong to no epoch."""
    copies: dict[Stage, Tensor] = {}

    def replace(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(replace, value))
        origin = captures.origin_of(value)
        if isinstance(origin, streams.KeyStream):
            return streams.counting_from(0)
        return copies.get(origin, getattr(origin, "packed", value))

    for stage in order:
        given = {name: replace(value) for name, value in stage.arguments.items()}
        if stage.kind in _LEFT_OUT:
            variant = given["input_dataset"]
        else:
            # Not our patch of the op, which would give the copy a stage and an epoch.
            op = inspect.unwrap(_SEQUENTIAL.get(stage.kind, stage.op))
            names = inspect.signature(op).parameters
            variant = op(**{name: given[name] for name in given if name in names})
        copies[stage] = finish(stage, variant)
    return copies


def _is_timed(step: Step) -> bool:
    return any(stage.kind not in _LEFT_OUT for stage in step.stages)


def _as_written(dataset: Dataset) -> Dataset:
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)


def _count(
    order: list[Stage], timed: set[Stage], elements: int
) -> tuple[int, dict[Stage, int]]:
    """How many elements the pipeline made, and how many each stage made for them."""
    counters: dict[Stage, tf.Variable] = {}

    def counted(stage: Stage, variant: Tensor) -> Tensor:
        if stage not in timed:
            return variant
        counter = counters[stage] = tf.Variable(0, dtype=tf.int64)
        dataset = stage.as_dataset(variant)
        return dataset.filter(lambda *_: counter.assign_add(1) > 0)._variant_tensor

    whole = order[-1].as_dataset(_copy(order, counted)[order[-1]])
    made = sum(1 for _ in _as_written(whole.take(elements)))
    return made, {stage: int(counter) for stage, counter in counters.items()}


def _seconds_for(dataset: Dataset, count: int) -> float:
    """Times a dataset's elements outside Python, without its start-up."""
    marks = dataset.repeat().enumerate().filter(lambda i, _: i % count == 0)
    iterator = iter(_as_written(marks))
    next(iterator)
    start = time.perf_counter()
    next(iterator, None)  # A Python generator may not start again.
    return time.perf_counter() - start


def measure(
    order: list[Stage], steps: list[Step], elements: int
) -> tuple[int, dict[Step, float]]:
    """The number of elements timed, and each step's seconds for one of them."""
    order[-1].contents.catch_up()
    with tf.device("CPU:0"):
        timed = {step.last for step in steps if _is_timed(step)}
        made, counts = _count(order, timed, elements)
        if not made:
            raise ValueError("Cannot profile this dataset, because it is empty.")
        copies = _copy(order, lambda _, variant: variant)
        totals: dict[Step, float] = {}
        own = {}
        for step in steps:
            totals[step] = inputs = sum(totals[x] for x in step.inputs)
            if count := counts.get(last := step.last):
                seconds = _seconds_for(last.as_dataset(copies[last]), count)
                seconds -= _seconds_for(tf.data.Dataset.range(count), count)  # Ours.
                totals[step] = max(inputs, seconds)
                own[step] = (totals[step] - inputs) / made
    return made, own
