"""Tells whether a resumed run can get the batches that the unbroken run would get."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Model
from keras_tfdata_patch._compat.dataset_internals import OptionsProto
from keras_tfdata_patch._datasets import checkpoints, epochs, repeatability
from keras_tfdata_patch._datasets.stages import Stage, stage_of
from keras_tfdata_patch._native import native

#: The arguments of a stage that decide which elements it has made at a given step.
_SIZES = ("batch_size", "count", "start", "stop", "step", "num_shards", "size", "shift")
_ORDERS = ("seed", "seed2", "cycle_length", "block_length", "index")
_MOVES_NO_ELEMENT = re.compile(
    r"(assert_cardinality|cache|map|options|prefetch|zip)\(|\w+Spec\("
)
#: Stateful ops that give the same results whichever elements came before.
_REPEATABLE = re.compile(r"Dummy\w+|PrintV2|ReadFile|ReadVariableOp|ResourceGather\w*")
_SEED_IT = ". Pass a `seed`, or call `keras.utils.set_random_seed` first"


def _stages_of(data: Any) -> list[Stage]:
    last = stage_of(getattr(data, "_variant_tensor", None))
    return list(last.upstream())[::-1] if last else []


def describe(model: Model, arguments: dict[str, Any]) -> dict[str, list[str]]:
    """Lists what must be the same in a `fit` for a position to mean the same."""
    stages = _stages_of(arguments["x"])
    sizes = [_call(x, _SIZES) for x in stages]
    if not isinstance(arguments["x"], tf.data.Dataset):
        sizes.append("an input that is no `tf.data.Dataset`")
    sizes += [f"{x}={arguments[x]}" for x in ("batch_size", "steps_per_epoch")]
    sizes += [
        f"steps_per_execution={model.steps_per_execution}",
        f"backend={native.name}",
    ]
    orders = [_call(x, _ORDERS) for x in stages if x.arguments.keys() & _ORDERS]
    seeds = {draw.seed for x in stages for trace in x.traces for draw in trace.draws}
    orders += [f"draws(seed={seed})" for seed in sorted(seeds - {None})]
    return {"input": sizes, "orders": orders}


def _call(stage: Stage, names: tuple[str, ...]) -> str:
    given = stage.arguments
    if stage.kind == "shuffle":
        names += ("buffer_size",)
    texts = [f"{name}={int(given[name])}" for name in names if name in given]
    if stage.kind == "tensor_slice":
        texts.append(f"{given['components'][0].shape[0]} rows")
    return f"{stage.kind}({', '.join(texts)})"


def change_between(saved: dict[str, Any], now: dict[str, list[str]]) -> str | None:
    """Names the first difference between two descriptions that moves an element."""
    old, new = (
        [text for text in each["input"] if not _MOVES_NO_ELEMENT.match(text)]
        for each in (saved, now)
    )
    return _difference(old, new)


def _difference(old: list[str], new: list[str]) -> str | None:
    for then, here in itertools.zip_longest(old, new, fillvalue="nothing"):
        if then != here:
            return f"its data had `{then}` where it now has `{here}`"
    return None


def causes_in(data: Any, saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Names all that gives a run other elements at the same position."""
    causes = [cause for stage in _stages_of(data) for cause in _causes_in(stage)]
    if difference := _difference(saved.get("orders", now["orders"]), now["orders"]):
        causes.append(f"{difference}. Its seeds must be the same in each run{_SEED_IT}")
    return causes


def _causes_in(stage: Stage) -> Iterator[str]:
    if repeatability.has_unseeded_order(stage):
        yield f"its data has an unseeded shuffle{_SEED_IT}"
    for node in repeatability.stateful_draws(stage):
        if not repeatability.is_seeded(node):
            yield f"its data draws with an unseeded `{node.op}`{_SEED_IT}"
        elif "parallel" in stage.name:
            yield f"threads race for the draws of `{node.op}`. Use `keras.random`"
    for op_type in checkpoints.other_state(stage.own_nodes()):
        if op_type.startswith(("Rng", "Stateful")):
            yield "its data draws from a `tf.random.Generator`. Use `keras.random`"
        elif re.match(r"Assign|ResourceScatter|LookupTableInsert", op_type):
            yield f"its data keeps a state that no backup holds (`{op_type}`)"
    options = OptionsProto.FromString(stage.arguments.get("serialized_options", b""))
    is_any_order = options.HasField("deterministic") and not options.deterministic
    if is_any_order or stage.arguments.get("deterministic") == "false":
        yield "its data has `deterministic=False`, so that threads decide the order"
    if stage.kind == "data_service":
        yield "no run repeats the order of the workers of the `tf.data` service"


def holds_state(stage: Stage, or_draws: bool = False) -> bool:
    """Whether an element of `stage` may depend on the elements before it.

    An unseeded draw does not, and counts only with `or_draws`.
    """
    draws = repeatability.stateful_draws(stage)
    if any(or_draws or repeatability.is_seeded(node) for node in draws):
        return True
    others = checkpoints.other_state(stage.own_nodes()) - {node.op for node in draws}
    return not all(map(_REPEATABLE.fullmatch, others))


def may_start_anew(arguments: dict[str, Any]) -> bool:
    """Whether a new iterator would give other batches than the run began with."""
    data = arguments["x"]
    if native.process_count() > 1:  # Each would decide by its own clock.
        return False
    if isinstance(data, tf.data.Dataset | tf.distribute.DistributedDataset):
        pending = epochs.stages_in(data)
        while pending and not pending[-1].reshuffles:
            stage = pending.pop()
            if stage.kind not in ("cache", "snapshot"):
                pending += [x for x in stage.inputs if x.has_shuffles]
        nodes = (node for stage in _stages_of(data) for node in stage.own_nodes())
        return bool(pending) or any(node.op == "GeneratorDataset" for node in nodes)
    if sampler := getattr(data, "sampler", None):  # PyTorch's `DataLoader`.
        return "Random" in type(sampler).__name__
    is_reshuffled = isinstance(data, keras.utils.PyDataset) and arguments["shuffle"]
    return inspect.isgenerator(data) or bool(is_reshuffled)
