"""What one step draws, reads and has frozen, and where it loses speed."""

from collections.abc import Iterator
from typing import Any

from keras_tfdata_patch._compat import keras_internals, tf_internals
from keras_tfdata_patch._datasets import copies, repeatability
from keras_tfdata_patch._datasets.stages import Stage
from keras_tfdata_patch._dispatch.context import Topic, Trace
from keras_tfdata_patch._explain.steps import Step
from keras_tfdata_patch._weights.mirrors import AttributeMirror, Mirror
from keras_tfdata_patch._weights.records import Record
from keras_tfdata_patch._weights.tables import TableMirror

Finding = tuple[Topic, str]

_MOST_NAMES = 6
_FOLLOWED: dict[type, str] = {
    Mirror: "follows `assign` and your own loop at once, and `fit` at each epoch",
    AttributeMirror: "follows `adapt` and `load_weights` at once",
    TableMirror: "each new iterator follows it, and a running one raises",
}
_NO_SEED = "Give it a `seed`, or call `keras.utils.set_random_seed` first"


def of(step: Step, steps: list[Step]) -> list[Finding]:
    found = (x for stage in step.stages for x in _of_stage(stage, steps))
    return list(dict.fromkeys(found))


def _of_stage(stage: Stage, steps: list[Step]) -> Iterator[Finding]:
    for trace in stage.traces:
        yield from _notes(trace)
        yield from _changed_attributes(trace)
        if trace.draws and not trace.gets_keys:
            yield Topic.UNSEEDED, "no seed can repeat its draws. Draw in a `map`"
    yield from _tensorflows_draws(stage)
    if repeatability.has_unseeded_order(stage):
        yield Topic.UNSEEDED, f"another run gets another order. {_NO_SEED}"
    elif _is_shuffle_of_a_loader(stage) and tf_internals.global_seed() is None:
        yield Topic.UNSEEDED, "another run gets another order, unless you gave a `seed`"
    if any(map(_has_mask, (x for f in stage.functions for x in f.graph.outputs))):
        yield (
            Topic.LOST,
            "a Keras mask ends with this step. Return the mask as a tensor, or move "
            "the layer that makes it into the model",
        )
    for when, names in _weights(stage).items():
        if store := _store_after(stage, steps, "cache"):
            when = f"not followed, because step {store.number} stores the results"
        elif store := _store_after(stage, steps, "snapshot"):
            when = f"after a change, a new iterator makes step {store.number} anew"
        yield Topic.READS, f"{_listed(names)}; {when}"
    if stage.kind in ("cache", "snapshot"):
        yield from _stored(stage, steps)
    if stage.kind == "data_service":
        yield (
            Topic.UNSEEDED,
            "no run repeats the draws and the order of the service's workers. For "
            "the steps that they run, explain the dataset before `distribute`",
        )


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _notes(trace: Trace) -> Iterator[Finding]:
    """Yields the notes of `trace`, with one for all layers that draw alike."""
    drawers: dict[Finding, list[str]] = {}
    for topic, text in trace.notes:
        if topic in (Topic.DRAWS, Topic.UNSEEDED):
            name, _, how = text.rpartition("; ")
            drawers.setdefault((topic, how), []).append(name)
        elif topic not in (Topic.CALLS, Topic.MENDS):
            yield topic, text
    for (topic, how), names in drawers.items():
        yield topic, f"{', '.join(names)}; {how}"


def _changed_attributes(trace: Trace) -> Iterator[Finding]:
    for record in (x for x in trace.records if isinstance(x, Record)):
        for name in record.changed_attributes():
            yield (
                Topic.FROZEN,
                f"the old value of {record.name}.{name}, which has changed since the "
                "trace. Call `map` again. Your own layers, `Dropout` and "
                "`GaussianNoise` can also keep the value in a `keras.Variable`",
            )


def _tensorflows_draws(stage: Stage) -> Iterator[Finding]:
    """Reports the ops of `tf.random` that do not draw from the element's key."""
    if not all(x.gets_keys for x in stage.traces):
        return
    for node in repeatability.stateful_draws(stage):
        name = f"`tf.random` ({node.op})"
        if repeatability.is_seeded(node):
            what = "starts again with each iterator, so epochs repeat"
            yield Topic.FROZEN, f"{name} {what}. Use `keras.random`"
        else:
            yield Topic.UNSEEDED, f"{name}; another run gets other numbers. {_NO_SEED}"


def _is_shuffle_of_a_loader(stage: Stage) -> bool:
    """Keras's loaders make up a seed if they get none, and the two look alike."""
    call = stage.user_call
    return stage.reshuffles and call is not None and "_dataset_from_" in call.text


def _has_mask(output: Any) -> bool:
    while keras_internals.get_keras_mask(output) is None:
        if output.op.type != "Identity":
            return False
        output = output.op.inputs[0]
    return True


def _weights(stage: Stage) -> dict[str, list[str]]:
    """Groups the names of the weights that `stage` reads, by when it sees a change."""
    groups: dict[str, dict[str, None]] = {}
    for leaf in stage.leaves:
        if when := _FOLLOWED.get(type(leaf)):
            groups.setdefault(when, {})[leaf.name] = None
    for variable in copies.own_variables(stage):
        when = "follows each assignment and each step of `fit` at once"
        groups.setdefault(when, {})[variable.name.removesuffix(":0")] = None
    return {when: list(names) for when, names in groups.items()}


def _store_after(stage: Stage, steps: list[Step], kind: str) -> Step | None:
    stores = (step for step in steps if step.last.kind == kind)
    return next((store for store in stores if stage in store.last.upstream()), None)


def _stored(store: Stage, steps: list[Step]) -> Iterator[Finding]:
    before = set(store.upstream())
    for step in (step for step in steps if step.last in before):
        name = f"step {step.number}"
        for stage in step.stages:
            calls_keras_random = any(trace.draws for trace in stage.traces)
            if calls_keras_random or repeatability.stateful_draws(stage):
                what = f"the draws of {name}: every epoch gets those of the first"
                yield Topic.FROZEN, what
            if store.kind == "cache":
                for names in _weights(stage).values():
                    yield Topic.FROZEN, f"{_listed(names)}, as {name} first read it"
            if stage.reshuffles:
                yield Topic.FROZEN, f"the order of {name}"
