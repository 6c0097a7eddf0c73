"""Takes a channel from where it was made, without stacking it first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Node, Value


def skip_stacks(node: Node, editor: Editor) -> Sequence[Value] | None:
    if node.type not in ("StridedSlice", "Unpack"):
        return None
    stacked = node.inputs[0]
    if not (stack := stacked.made_by("Pack")) or not stacked.is_large:
        return None
    rank = stacked.shape.rank
    axis = stack.attrs["axis"].i % rank
    if node.type == "Unpack":
        return stack.inputs if node.attrs["axis"].i % rank == axis else None
    if node.outputs[0].shape != stack.inputs[0].shape or not (index := _index(node)):
        return None
    # The same slice, of a view in which each element says where it came from.
    numbers = np.arange(len(stack.inputs)).reshape(-1, *[1] * (rank - 1 - axis))
    picked = np.broadcast_to(numbers, stacked.shape)[index]
    if any(
        step and size > 1
        for step, size in zip(picked.strides, picked.shape, strict=True)
    ):
        return None
    return [stack.inputs[picked.flat[0]]]


def _index(node: Node) -> tuple[Any, ...]:
    """The Python index of a `StridedSlice` that is constant and runs forwards."""
    starts, stops, steps = (value.constant for value in node.inputs[1:])
    if starts is None or stops is None or steps is None or (steps != 1).any():
        return ()

    def entry(position: int) -> object:
        def has(mask: str) -> bool:
            return bool(node.attrs[f"{mask}_mask"].i >> position & 1)

        start, stop = int(starts[position]), int(stops[position])
        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        if has("shrink_axis"):
            return start
        return slice(None if has("begin") else start, None if has("end") else stop)

    return tuple(map(entry, range(len(starts))))
