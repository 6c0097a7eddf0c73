"""Replaces runs of nodes with calls to XLA-compiled copies of them."""

import functools

from keras_tfdata_patch._optimizer import ir, xla_functions, xla_ops
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Block, Node

# XLA gains by not writing intermediate tensors. Below this many of their
# elements, the call into XLA costs more than that saves.
_ELEMENTS_THAT_PAY = 2**16
# A larger run is an unrolled Python loop, which XLA compiles and runs slowly.
_MOST_OPS = 500
# Each different kernel takes XLA about a fifth of a second to compile.
_MOST_KERNELS = 64
# Several larger ones in one block would be mapped from the system at each call.
_LARGEST_TEMPORARY = 2**19
_NO_WORK = ("Const", "PreventGradient", "Shape")
_OUT_OF_ROOM = (
    "not compiled, because the process has compiled all that it may keep. Each "
    "static size needs code of its own, so use fewer sizes, or leave them unknown"
)


def fuse(block: Block, editor: Editor) -> None:
    for branch in block.usual_branches():
        fuse(branch, editor)

    def is_fusable(node: Node) -> bool:
        if node.branches or node.function or node.type in _NO_WORK:
            return False
        if reason := xla_ops.objection(node):
            editor.decline(f"compiling {node.type}", reason, node)
        return reason is None and node.is_large

    fusable = set(filter(is_fusable, block.nodes))
    fusable.update(filter(_is_inner_fence, block.nodes))
    readers = block.readers()
    for node in reversed(block.nodes):
        # A view is free outside a kernel, and a copy as one of its outputs.
        if xla_ops.is_view(node) and fusable.isdisjoint(readers[node.outputs[0]]):
            fusable.discard(node)
    ir.group(block, fusable.__contains__, functools.partial(_compile, editor=editor))


def _is_inner_fence(node: Node) -> bool:
    """One kernel with several loops saves calls, and allocates for all at once."""
    size = node.type == "PreventGradient" and node.outputs[0].size
    return ir.LARGE <= (size or 0) <= _LARGEST_TEMPORARY


def _gain(run: Block) -> float:
    cost = sum(map(xla_ops.cost_without_xla, run.nodes))
    return cost - sum(value.size or 0 for value in run.outputs) - _ELEMENTS_THAT_PAY


def _objection(run: Block, editor: Editor) -> str | None:
    if _gain(run) < 0:
        return "it is too little work to pay for a call to XLA"
    if len(run.nodes) > _MOST_OPS:
        return "it has too many ops for XLA to be faster"
    if len(editor.kernels) == _MOST_KERNELS:
        return "more kernels would take too long to compile"
    return None


def _compile(run: Block, editor: Editor) -> Block | None:
    if reason := _objection(run, editor):
        editor.decline(f"compiling the run up to {run.nodes[-1].type}", reason)
        return None
    kernel = xla_functions.Kernel(run)
    editor.kernels.add(kernel.name)
    editor.gains += _gain(run)
    if function := kernel.compiled():
        editor.summary.compiled.append([node.type for node in run.nodes])
    else:
        editor.summary.advice.append(_OUT_OF_ROOM)
    node = Node("Kernel", kernel.arguments, function=function or kernel.as_plain_ops)
    return Block([node], node.returning(run.outputs).outputs)
