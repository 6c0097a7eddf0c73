"""Cuts chains of arithmetic on pixels that are too long for XLA to vectorise.

LLVM unrolls the loop over the channels only while its body is short. Beyond that
it takes one value at a time, which costs ten times as much as one more pass.
"""

from keras_tfdata_patch._optimizer import xla_ops
from keras_tfdata_patch._optimizer.ir import (
    FEW_CHANNELS,
    Block,
    Node,
    Value,
    dtype_attr,
)

_MOST_INSTRUCTIONS = 48


def cut(block: Block, fusable: set[Node]) -> None:
    chains: dict[Value, set[Node]] = {}
    fences: dict[Value, Node] = {}
    for node in filter(fusable.__contains__, block.nodes):
        chain = {node}.union(*(chains.get(value, ()) for value in node.inputs))
        is_long = _is_on_pixels(node) and _length(chain) > _MOST_INSTRUCTIONS
        if is_long or _takes_a_channel(node):
            for value in node.inputs:
                if _length(chains.get(value, set())) > _MOST_INSTRUCTIONS / 4:
                    chain -= chains.pop(value)
                    dtype = {"T": dtype_attr(value.dtype)}
                    fences[value] = Node("PreventGradient", [value], dtype)
        if len(chain) <= _MOST_INSTRUCTIONS * 2:
            chains.update(dict.fromkeys(node.outputs, chain))
    block.replace({x: node.returning([x]).outputs[0] for x, node in fences.items()})
    block.nodes = [
        each
        for node in block.nodes
        for each in (node, *(fences[x] for x in node.outputs if x in fences))
    ]


def _is_on_pixels(node: Node) -> bool:
    """Whether `node` has a few channels, and is not a rule's, which has fences."""
    shape = node.outputs[0].shape
    return not node.trusted and shape.rank > 1 and 1 < shape[-1] <= FEW_CHANNELS


def _takes_a_channel(node: Node) -> bool:
    """Whether `node` picks a channel, for which XLA would compute all pixels again."""
    if node.type not in ("StridedSlice", "Unpack"):
        return False
    pixels, channel = node.inputs[0], node.outputs[0]
    is_narrow = pixels.shape.rank > 1 and 1 < pixels.shape[-1] <= FEW_CHANNELS
    return is_narrow and channel.size == pixels.shape[:-1].num_elements()


def _length(chain: set[Node]) -> int:
    return sum(map(xla_ops.instructions, chain))
