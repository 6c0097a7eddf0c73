"""What one stage draws, reads, has frozen and has optimised."""

import re
from collections.abc import Iterator

from keras_tfdata_patch._core.context import Topic, Trace
from keras_tfdata_patch._datasets import copies
from keras_tfdata_patch._datasets.stages import Stage
from keras_tfdata_patch._explain.titles import kind_of
from keras_tfdata_patch._weights.mirrors import AttributeMirror, Mirror
from keras_tfdata_patch._weights.records import Record, TableMirror

Finding = tuple[Topic, str]

_STORES = ("cache", "snapshot")
_TENSORFLOWS_DRAWS = re.compile(r"Random(?!Dataset)|Multinomial|.*TruncatedNormal")
_MOST_NAMES = 6
_FOLLOWED: dict[type, str] = {
    Mirror: ("follows `assign` and your own loop at once, and `fit` at each epoch"),
    AttributeMirror: "follows `adapt` and `load_weights` at once",
    TableMirror: "each new iterator follows it, and a running one raises",
}


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _tensorflows_draws(stage: Stage) -> list[str]:
    ops = {node.op for node in stage.own_nodes() if "Stateless" not in node.op}
    return sorted(filter(_TENSORFLOWS_DRAWS.match, ops))


def _draws(stage: Stage) -> bool:
    return any(trace.draws for trace in stage.traces) or bool(_tensorflows_draws(stage))


def _weights(stage: Stage) -> dict[str, list[str]]:
    """The names of what it reads, by when it sees a change."""
    groups: dict[str, dict[str, None]] = {}
    for leaf in stage.leaves:
        if when := _FOLLOWED.get(type(leaf)):
            groups.setdefault(when, {})[leaf.name] = None
    for variable in copies.own_variables(stage):
        when = "follows each assignment and each step of `fit` at once"
        groups.setdefault(when, {})[variable.name.removesuffix(":0")] = None
    return {when: list(names) for when, names in groups.items()}


def _outdated(trace: Trace) -> Iterator[Finding]:
    for record in trace.records:
        for name in record.changed_attributes() if isinstance(record, Record) else ():
            yield (
                Topic.FROZEN,
                f"the old value of {record.name}.{name}, which has changed since the "
                "trace. Call `map` again, or keep the value in a `keras.Variable`",
            )


def _drawers(trace: Trace) -> Iterator[Finding]:
    """One line for all layers that draw in the same way."""
    names: dict[str, list[str]] = {}
    for topic, text in trace.notes:
        if topic is Topic.DRAWS:
            name, _, how = text.rpartition("; ")
            names.setdefault(how, []).append(name)
    return ((Topic.DRAWS, f"{', '.join(who)}; {how}") for how, who in names.items())


def _stored(store: Stage, numbers: dict[Stage, int]) -> Iterator[Finding]:
    before = sorted(filter(numbers.get, store.upstream()), key=numbers.__getitem__)
    for stage in before:
        number = numbers[stage]
        if _draws(stage):
            what = f"the draws of stage {number}: every epoch gets those of the first"
            yield Topic.FROZEN, what
        if _weights(stage) and kind_of(store) == "cache":
            yield Topic.FROZEN, f"the weights that stage {number} reads"
        if kind_of(stage) == "shuffle":
            yield Topic.FROZEN, f"the order of stage {number}"


def _store_after(stage: Stage, numbers: dict[Stage, int], kind: str) -> Stage | None:
    stores = (each for each in numbers if kind_of(each) == kind)
    return next((store for store in stores if stage in store.upstream()), None)


def of(stage: Stage, numbers: dict[Stage, int]) -> Iterator[Finding]:
    for trace in stage.traces:
        yield from _drawers(trace)
        if trace.draws and not trace.gets_keys:
            yield Topic.DRAWS, "not repeatably after all, since this stage has no keys"
    if (ops := _tensorflows_draws(stage)) and all(x.gets_keys for x in stage.traces):
        yield (
            Topic.DRAWS,
            f"`tf.random` ({_listed(ops)}), which follows neither the epoch nor the "
            "element's position",
        )
    for when, names in _weights(stage).items():
        if store := _store_after(stage, numbers, "cache"):
            when = f"not followed, because stage {numbers[store]} stores the results"
        elif store := _store_after(stage, numbers, "snapshot"):
            when = f"after a change, a new iterator makes stage {numbers[store]} anew"
        yield Topic.READS, f"{_listed(names)}; {when}"
    for trace in stage.traces:
        yield from (note for note in trace.notes if note[0] is not Topic.DRAWS)
        yield from _outdated(trace)
        yield from ((Topic.SPEED, str(report)) for report in trace.reports)
        if not (trace.reports or trace.calls_keras):
            yield Topic.SPEED, "not optimised, because no Keras op runs in it"
    if kind_of(stage) in _STORES:
        yield from _stored(stage, numbers)
    if kind_of(stage) == "data_service":
        yield (
            Topic.FROZEN,
            "the workers' weights, until a new iterator sends them again. Their draws "
            "are not repeatable. "
            "For the stages that they run, explain the dataset before `distribute`",
        )
