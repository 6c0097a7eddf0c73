"""Takes a channel from where it was made, without stacking it first."""

from typing import Any

import numpy as np

from keras_tfdata_patch._optimizer.editing import Declined, Editor, Outcome, rule
from keras_tfdata_patch._optimizer.ir import Node


@rule("StridedSlice", "Unpack")
def skip_stack(node: Node, editor: Editor) -> Outcome:
    stacked = node.inputs[0]
    if not (stack := stacked.made_by("Pack")) or not stacked.is_large:
        return Declined("it does not read a large stack of static shape")
    rank = stacked.shape.rank
    axis = stack.attrs["axis"].i % rank
    if node.type == "Unpack":
        is_same = node.attrs["axis"].i % rank == axis
        return stack.inputs if is_same else Declined("it unstacks another axis")
    if node.outputs[0].shape != stack.inputs[0].shape or not (index := index_of(node)):
        return Declined("it does not take one whole part")
    if any(isinstance(entry, slice) and entry.step != 1 for entry in index):
        return Declined("it flips or skips")
    # The same slice, of a view in which each element says where it came from.
    numbers = np.arange(len(stack.inputs)).reshape(-1, *[1] * (rank - 1 - axis))
    picked = np.broadcast_to(numbers, stacked.shape)[index]
    if any(
        step and size > 1
        for step, size in zip(picked.strides, picked.shape, strict=True)
    ):
        return Declined("it cuts across the parts")
    return [stack.inputs[picked.flat[0]]]


def index_of(node: Node) -> tuple[Any, ...]:
    """The Python index of a `StridedSlice`, if it is constant."""
    starts, stops, steps = (value.constant for value in node.inputs[1:])
    if starts is None or stops is None or steps is None:
        return ()

    def entry(position: int) -> object:
        def has(mask: str) -> bool:
            return bool(node.attrs[f"{mask}_mask"].i >> position & 1)

        start, stop = int(starts[position]), int(stops[position])
        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        if has("shrink_axis"):
            return start
        ends = None if has("begin") else start, None if has("end") else stop
        return slice(*ends, int(steps[position]))

    return tuple(map(entry, range(len(starts))))
