"""Finds the stages that a user wrote among the stages, and names them."""

import re

from keras_tfdata_patch._datasets.stages import Stage
from keras_tfdata_patch._datasets.streams import KeyStream

_HELPERS = ("tensorflow.python.data.", "keras_tfdata_patch._datasets.")
_METHODS = {
    "tensor": "from_tensors",
    "tensor_slice": "from_tensor_slices",
    "parallel_map": "map",
    "parallel_batch": "batch",
    "parallel_interleave": "interleave",
    "tf_record": "TFRecordDataset",
    "text_line": "TextLineDataset",
}


def in_order(last: Stage) -> list[Stage]:
    """All stages of a pipeline, each after its inputs, and branch by branch."""
    order: dict[Stage, None] = {}
    pending = [last]
    while pending:
        missing = [x for x in pending[-1].inputs if x not in order]
        if missing:
            pending.append(missing[0])
        else:
            order[pending.pop()] = None
    return list(order)


def kind_of(stage: Stage) -> str:
    """The name of the `Dataset` method, as a rule."""
    name = re.sub(r"_dataset(_v\d)?$", "", stage.name)
    return _METHODS.get(name, name)


def is_users(stage: Stage) -> bool:
    """False for keys, for options, and for a `map` that is part of another method."""
    is_helper = any(trace.module.startswith(_HELPERS) for trace in stage.traces)
    return not (
        stage.name.startswith("_")
        or kind_of(stage) == "options"
        or any(isinstance(leaf, KeyStream) for leaf in stage.leaves)
        or (is_helper and kind_of(stage) == "map")
    )


def users_inputs(stage: Stage) -> list[Stage]:
    return [
        found
        for each in stage.inputs
        for found in ([each] if is_users(each) else users_inputs(each))
    ]


def title(stage: Stage, numbers: dict[Stage, int]) -> str:
    """Such as `map(augment)`, or `zip of stages 2, 4` where it is no plain chain."""
    names = ", ".join(trace.name for trace in stage.traces)
    text = f"{kind_of(stage)}({names})" if names else kind_of(stage)
    inputs = [numbers[each] for each in users_inputs(stage)]
    if inputs in ([], [numbers[stage] - 1]):
        return text
    return f"{text} of stage{'s' * (len(inputs) > 1)} {', '.join(map(str, inputs))}"
