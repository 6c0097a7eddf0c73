"""Refuses a parallel stage in which thread timing would decide the draws."""

import re
from typing import Any

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._datasets import stages
from keras_tfdata_patch._datasets.stages import Stage

# Stages that open their inputs once, as soon as they are opened themselves.
_PROMPT = re.compile(
    r"(Parallel|Padded)?(Map|MapAndBatch|Batch|Unbatch|Rebatch|Filter|Zip|Take|Skip"
    r"|Shard|Prefetch|Options|AssertCardinality)Dataset(V\d)?|Identity",
    re.IGNORECASE,
)


def _is_prompt(op_name: str) -> bool:
    return bool(_PROMPT.fullmatch(op_name.replace("_", "")))


def _opens_late(captured: Stage, argument: Tensor) -> bool:
    """Whether a stream in a captured dataset can begin a pass while it is read."""
    drawing = (x for x in captured.upstream() if x.varies and x.contents.streams)
    pending, ops = [argument], set[Any]()
    while pending:
        new = set(pending.pop().consumers()) - ops
        ops |= new
        pending += [output for op in new for output in op.outputs]
    return not all(map(_is_prompt, [x.name for x in drawing] + [x.type for x in ops]))


def refuse(stage: Stage) -> None:
    """Raises if threads would race for the keys of a dataset that `stage` captures.

    Only a parallel `interleave` opens them in the order of its elements.
    """
    if str(stage.arguments.get("deterministic")) == "false":
        return
    values = list(stage.arguments.get("other_arguments", ()))
    for place, captured in enumerate(map(stages.stage_of, values), -len(values)):
        if not (captured and captured.contents.streams):
            continue
        argument = stage.functions[0].graph.inputs[place]
        is_in_order = stage.name.startswith("parallel_interleave_dataset_v")
        if not is_in_order or _opens_late(captured, argument):
            raise ValueError(
                "This function runs in parallel, and reads a dataset that was made "
                "outside it and draws random numbers. Thread timing would decide "
                "which element gets which draw. Call the `map` that draws inside "
                "the function or after this stage, or leave out `num_parallel_calls`. "
                "If any order will do, pass `deterministic=False`."
            )
