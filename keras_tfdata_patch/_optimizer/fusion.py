"""Replaces runs of graph ops with calls to XLA-compiled copies of them."""

import collections
import dataclasses
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._core import scopes
from keras_tfdata_patch._core.types import Op
from keras_tfdata_patch._optimizer import graph_editing, xla_ops
from keras_tfdata_patch._optimizer.graph_editing import Constants, size_of

# XLA gains by not writing intermediate tensors. Below this many of their
# elements, the call into XLA costs more than that saves.
_ELEMENTS_THAT_PAY = 2**17
# A larger part is an unrolled Python loop, which XLA compiles and runs slowly.
_MOST_OPS = 500


@dataclasses.dataclass
class Report:
    """The types of the ops that were compiled, and of the others by reason."""

    compiled: list[list[str]] = dataclasses.field(default_factory=list)
    left_out: dict[str, list[str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )


def fuse(ops: list[Op], outputs: list[Any], report: Report) -> list[Any]:
    """Compiles what it can of `ops`, and returns the tensors to use as outputs.

    The replaced ops stay in the graph, unused, and TensorFlow prunes them.
    """
    constants = Constants(ops)
    _fold_static_shapes(ops, constants)
    ops = graph_editing.needed(ops, outputs)
    ops = [op for op in ops if not _is_constant(op, constants)]
    objections = {op: xla_ops.objection(op, constants) for op in ops}
    for op, reason in objections.items():
        if reason is not None:
            report.left_out[reason].append(op.type)
    for segment in _segments(ops, {op for op in ops if objections[op] is None}):
        others = set(ops) - set(segment)
        results = [
            tensor
            for op in segment
            for tensor in op.outputs
            if any(tensor is output for output in outputs)
            or others.intersection(tensor.consumers())
        ]
        names = [op.type for op in segment]
        if _elements_saved(segment, results) < _ELEMENTS_THAT_PAY:
            report.left_out["too little work to pay for a call to XLA"] += names
            continue
        if len(segment) > _MOST_OPS:
            report.left_out["too many ops for XLA to be faster"] += names
            continue
        try:
            compiled = _compile(segment, results, constants)
        except (ValueError, tf.errors.OpError) as error:
            report.left_out[f"XLA refused them: {error}"] += names
            continue
        report.compiled.append(names)
        for old, new in zip(results, compiled, strict=True):
            graph_editing.redirect(old, new, others.intersection(old.consumers()))
            outputs = [new if output is old else output for output in outputs]
    return outputs


def _is_constant(op: Op, constants: Constants) -> bool:
    if op.type in ("Const", "Placeholder"):
        return True
    return bool(op.outputs) and all(constants.get(x) is not None for x in op.outputs)


def _fold_static_shapes(ops: list[Op], constants: Constants) -> None:
    """Stops ops that need only a tensor's static shape from keeping it alive."""
    for op in ops:
        if op.type in ("Rank", "Shape", "Size") and _is_constant(op, constants):
            (old,) = op.outputs
            new = tf.constant(constants.get(old), old.dtype)
            graph_editing.redirect(old, new, old.consumers())


def _segments(ops: list[Op], fusable: set[Any]) -> list[list[Any]]:
    """Groups the fusable ops so that no path leaves a group and returns to it.

    Each op goes in the last group that it can, so that an early cast is not cut
    off from its users by the random draws that they wait for.
    """
    depth = dict.fromkeys(ops, 0)
    for op in reversed(ops):
        for source in (*(tensor.op for tensor in op.inputs), *op.control_inputs):
            if source in depth:
                crosses = source in fusable and op not in fusable
                depth[source] = max(depth[source], depth[op] + crosses)
    groups = collections.defaultdict(list)
    for op in filter(fusable.__contains__, ops):
        groups[depth[op]].append(op)
    return [groups[level] for level in sorted(groups, reverse=True)]


def _elements_saved(segment: list[Op], results: list[Any]) -> float:
    return sum(map(xla_ops.cost_without_xla, segment)) - sum(
        size_of(tensor) or 0 for tensor in results
    )


def _compile(segment: list[Op], results: list[Any], constants: Constants) -> list[Any]:
    inside = set(segment)
    sources = {x.ref(): x for op in segment for x in op.inputs if x.op not in inside}
    known = {ref: constants.get(x) for ref, x in sources.items()}
    inputs = {ref: x for ref, x in sources.items() if known[ref] is None}

    def fused(*tensors: Any) -> list[Any]:
        given = dict(zip(inputs, tensors, strict=True))
        for ref in sources.keys() - inputs.keys():
            given[ref] = tf.constant(known[ref], sources[ref].dtype)
        copies = graph_editing.copy_ops(segment, given, xla_ops.copy_for_xla)
        return [copies[tensor.ref()] for tensor in results]

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs.values()]
    function = tf.function(fused, specs, autograph=False, jit_compile=True)
    with scopes.outside_graph():
        # Finds out now, not at the first element, whether XLA can lower it.
        function.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")
    with scopes.pipeline_device():
        return function.get_concrete_function()(*inputs.values())
