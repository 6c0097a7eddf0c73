"""Works out what a symbolic tensor would be if its model's inputs had known sizes."""

import contextlib
import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras

from keras_tfdata_patch._outputs import python_values
from keras_tfdata_patch._outputs.python_values import Unknown
from keras_tfdata_patch._patching import Function


class Example(NamedTuple):
    batch: int
    size: int


# Far apart, and divisible by the usual strides, patch sizes and window sizes.
EXAMPLES = (Example(2, 224), Example(3, 448), Example(5, 96), Example(7, 192))
# Divisible by none, so that the padding to a whole window is not 0 in all of them.
ODD_EXAMPLE = Example(11, 211)

#: The ops behind the operators of a `KerasTensor`, for use on Python numbers.
_ARITHMETIC: dict[str, Function] = {
    "Add": operator.add,
    "Divide": operator.truediv,
    "FloorDivide": operator.floordiv,
    "Mod": operator.mod,
    "Multiply": operator.mul,
    "Negative": operator.neg,
    "Power": operator.pow,
    "Subtract": operator.sub,
    "TrueDivide": operator.truediv,
}


def reshaped(tensor: Any, shape: Iterable[int | None]) -> Any:
    return keras.KerasTensor(
        tuple(shape),
        tensor.dtype,
        sparse=getattr(tensor, "sparse", False) is True,
        ragged=getattr(tensor, "ragged", False) is True,
    )


def producer(tensor: Any) -> Any:
    """The node that made `tensor`, or `None` if it is an input."""
    operation, index, _ = getattr(tensor, "_keras_history", (None, 0, 0))
    node = None if operation is None else operation._inbound_nodes[index]
    return None if node is None or node.is_input else node


def arithmetic_of(node: Any) -> Function | None:
    """The Python operator for a node that only combines Python numbers."""
    operation = node.operation
    function = _ARITHMETIC.get(type(operation).__name__)
    if function is None or isinstance(operation, keras.Layer):
        return None
    return function if all(map(is_unknown_number, node.input_tensors)) else None


def is_unknown_number(value: Any) -> bool:
    if isinstance(value, Unknown):
        return True
    if not isinstance(value, keras.KerasTensor) or value.shape != ():
        return False
    node = producer(value)
    return node is not None and arithmetic_of(node) is not None


def filled(leaf: Any, example: Example) -> Any:
    if not isinstance(leaf, keras.KerasTensor) or None not in leaf.shape:
        return leaf
    fill = itertools.chain([example.batch], itertools.repeat(example.size))
    sizes = zip(leaf.shape, fill, strict=False)
    return reshaped(leaf, (other if size is None else size for size, other in sizes))


def replayed(leaf: Any, example: Example) -> Any:
    """What `leaf` would be if the model's inputs had the sizes of `example`.

    Filling in each tensor by itself would not do: a sequence of patches must be
    as long as the product of the height and the width that come with it.
    """
    if not isinstance(leaf, keras.KerasTensor):
        return leaf

    def cache(tensor: Any) -> dict[Example, Any]:
        return vars(tensor).setdefault("_tfdata_examples", {})

    pending = [leaf]  # A stack, since a model may be deeper than Python recurses.
    while pending:
        tensor = pending.pop()
        if example in cache(tensor):
            continue
        if (node := producer(tensor)) is None:
            cache(tensor)[example] = filled(tensor, example)
        elif missing := [x for x in node.input_tensors if example not in cache(x)]:
            pending += [tensor, *missing]
        else:
            arguments = node.arguments.convert(
                lambda x: cache(x)[example] if isinstance(x, keras.KerasTensor) else x
            )
            values = _replay_node(node, *arguments)
            for output, value in zip(node.outputs, values, strict=True):
                cache(output)[example] = filled(value, example)
            cache(tensor).setdefault(example, filled(tensor, example))
    return cache(leaf)[example]


def _replay_node(node: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if function := arithmetic_of(node):
        return [function(*args)]
    with contextlib.suppress(Exception):
        outputs = node.operation.compute_output_spec(*args, **kwargs)
        if len(flat := keras.tree.flatten(outputs)) == len(node.outputs):
            return flat
    return python_values.reveal(list(node.outputs))  # Its own shapes are all we have.
