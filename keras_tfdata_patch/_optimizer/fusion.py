"""Replaces runs of nodes with calls to XLA-compiled copies of them."""

import collections

from keras_tfdata_patch._optimizer import ir, kernels, xla_ops
from keras_tfdata_patch._optimizer.ir import Block, Node
from keras_tfdata_patch._optimizer.passes import long_chains

# XLA gains by not writing intermediate tensors. Below this many of their
# elements, the call into XLA costs more than that saves.
_ELEMENTS_THAT_PAY = 2**16
# A larger run is an unrolled Python loop, which XLA compiles and runs slowly.
_MOST_OPS = 500
# Each different kernel takes XLA about a fifth of a second to compile.
_MOST_KERNELS = 64
_NO_WORK = ("Const", "PreventGradient", "Shape", *xla_ops.VIEWS)


class Fusion:
    """Fuses, and notes the types of the ops that it did and did not compile."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._kernels: set[object] = set()
        self.compiled: list[list[str]] = []
        self.left_out = collections.defaultdict[str, list[str]](list)

    def fuse(self, block: Block) -> None:
        """Raises `kernels.RefusedError` if XLA does not take a run."""
        for node in block.nodes:
            for branch in node.branches:
                if not branch.is_rare:
                    self.fuse(branch)

        def is_fusable(node: Node) -> bool:
            if node.branches:
                return False
            reason = xla_ops.objection(node, self._exact)
            if reason and any(x.may_be_large for x in (*node.inputs, *node.outputs)):
                self._leave_out(reason, [node])
            return reason is None and node.is_large

        fusable = set(filter(is_fusable, block.nodes))
        readers = block.readers()
        for node in reversed(block.nodes):
            # A view is free outside a kernel, and a copy as one of its outputs.
            if xla_ops.is_view(node) and fusable.isdisjoint(readers[node.outputs[0]]):
                fusable.discard(node)
        long_chains.cut(block, fusable)
        ir.group(block, fusable.__contains__, self._compile)

    def _leave_out(self, reason: str, nodes: list[Node]) -> None:
        if types := [node.type for node in nodes if node.type not in _NO_WORK]:
            self.left_out[reason] += types

    def _compile(self, run: Block) -> Block | None:
        cost = sum(map(xla_ops.cost_without_xla, run.nodes))
        if cost - sum(value.size or 0 for value in run.outputs) < _ELEMENTS_THAT_PAY:
            self._leave_out("too little work to pay for a call to XLA", run.nodes)
            return None
        if len(run.nodes) > _MOST_OPS:
            self._leave_out("too many ops for XLA to be faster", run.nodes)
            return None
        if len(self._kernels) == _MOST_KERNELS:
            self._leave_out("more kernels would take too long to compile", run.nodes)
            return None
        kernel = kernels.compile_run(run)
        self._kernels.add(kernel.function)
        self.compiled.append([node.type for node in run.nodes])
        return Block([kernel], kernel.outputs)
