"""Runs the passes over the ops that one function has just added to a graph."""

import logging
import math
from collections.abc import Sequence

import tensorflow as tf

from keras_tfdata_patch._compat import graph_internals, keras_internals
from keras_tfdata_patch._core import context, scopes
from keras_tfdata_patch._core.aliases import Nest, Op, Tensor
from keras_tfdata_patch._core.context import Trace
from keras_tfdata_patch._optimizer import (
    grappler,
    ir,
    kernels,
    reading,
    reordering,
    sharing,
    writing,
)
from keras_tfdata_patch._optimizer.editing import Editor, Rule
from keras_tfdata_patch._optimizer.fusion import Fusion
from keras_tfdata_patch._optimizer.ir import Block
from keras_tfdata_patch._optimizer.lowerings import (
    filters,
    jpeg,
    normals,
    products,
    reductions,
)
from keras_tfdata_patch._optimizer.passes import (
    channels,
    counting,
    depthwise,
    full_batches,
    gathers,
    hsv,
    late_casts,
    lazy_where,
    no_ops,
    truncation,
    warps,
)
from keras_tfdata_patch._optimizer.report import Report
from keras_tfdata_patch._optimizer.sizes import Sizes

#: Time is linear in the ops of a function and its branches, up to this many.
MOST_OPS = 20_000
NOTHING_LARGE = "it has no large tensors"

_TIDYING: tuple[Rule, ...] = (
    no_ops.fold_constants,
    no_ops.drop_no_ops,
    late_casts.cast_late,
    late_casts.resize_bytes,
    channels.skip_stacks,
)
_EXACT: tuple[Rule, ...] = (
    counting.count_one_hots,
    depthwise.batch_as_channels,
    gathers.check_then_gather,
    hsv.spell_out,
    truncation.truncate_on_vectors,
    warps.spell_out,
)
_LOWERINGS: tuple[Rule, ...] = (
    filters.lower_depthwise,
    normals.lower_normal,
    products.lower_channel_product,
    reductions.reduce_rows_first,
)

_logger = logging.getLogger(__name__.partition(".")[0])


def optimize(name: str, ops: Sequence[Op], outputs: Nest, exact: bool) -> Nest:
    """Gives `outputs`, with faster ops behind them where that can be done."""
    leaves = tf.nest.flatten(outputs)
    parts = [_parts(leaf) for leaf in leaves]
    old = [x for part in parts for x in part if tf.is_symbolic_tensor(x)]
    try:
        with scopes.natively():
            report, new = _optimize(name, ops, old, exact)
    except kernels.RefusedError as error:
        report = Report(name, f"XLA is missing or refused it: {error}")
    except Exception as error:
        # The function is right as it is, so a fault of ours must not stop it.
        report = Report(name, f"the optimiser failed with {error!r}")
        _logger.warning("%s. Please report this.", report, exc_info=True)
    record(report)
    if report.skipped:
        return outputs
    replaced = {id(tensor): result for tensor, result in zip(old, new, strict=True)}
    for index, (leaf, part) in enumerate(zip(leaves, parts, strict=True)):
        if any(id(tensor) in replaced for tensor in part):
            part = [replaced.get(id(tensor), tensor) for tensor in part]
            leaves[index] = tf.nest.pack_sequence_as(leaf, part, expand_composites=True)
            if (mask := keras_internals.get_keras_mask(leaf)) is not None:
                keras_internals.set_keras_mask(leaves[index], mask)
    return tf.nest.pack_sequence_as(outputs, leaves)


def record(report: Report) -> None:
    """Logs `report`, and adds it to the record of the pipeline function."""
    trace = _pipeline_trace()
    if trace is None or (trace.reports and report.skipped == NOTHING_LARGE):
        return  # `jit_compile` has taken all that there was.
    _logger.info("%s", report)
    trace.reports.append(report)


def _pipeline_trace() -> Trace | None:
    trace = context.current().trace
    traces = trace.and_parents() if trace else ()
    return next((each for each in traces if each.per_element), None)


def _parts(leaf: object) -> list[object]:
    if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
        return tf.nest.flatten(leaf, expand_composites=True)
    return [leaf]


def _optimize(
    name: str, ops: Sequence[Op], outputs: list[Tensor], exact: bool
) -> tuple[Report, list[Tensor]]:
    batch_size = _usual_batch_size()
    ops = reading.needed(ops, outputs)
    if not any(_may_take_time(op, batch_size) for op in ops):
        return Report(name, NOTHING_LARGE), outputs
    block = reading.Reader(exact).read(ops, outputs)
    if reason := _reason_to_step_aside(block, exact):
        return Report(name, reason), outputs
    editor, fusion = Editor(exact), Fusion(exact)
    block = _run_passes(block, editor, batch_size)
    fusion.fuse(block)
    left_out = tuple((why, tuple(types)) for why, types in fusion.left_out.items())
    if not (editor.rewrites or fusion.compiled):
        return Report(name, "no pass would make it faster", left_out=left_out), outputs
    with tf.name_scope(reading.SCOPE), tf.device("CPU:0"):
        sharing.share(block)
        results = writing.write(block)
    rewrites = tuple(editor.rewrites.elements())
    compiled = tuple(map(tuple, fusion.compiled))
    # The function's signature must be the one that it has without us.
    results = list(map(_with_shape_of, results, outputs))
    return Report(name, None, rewrites, compiled, left_out), results


def _with_shape_of(new: Tensor, old: Tensor) -> Tensor:
    if new.shape == old.shape:
        return new
    with tf.name_scope(reading.SCOPE):
        return tf.raw_ops.PlaceholderWithDefault(input=new, shape=old.shape)


def _run_passes(block: Block, editor: Editor, batch_size: int | None) -> Block:
    block = grappler.settle(block, editor.inference)
    block.prune()
    if batch_size is not None:
        full_batches.specialise(block, editor, batch_size)
    editor.rewrite(block, *_TIDYING)
    lazy_where.make_lazy(block, editor, Sizes(block, editor.inference))
    if not editor.exact:
        jpeg.decode_windows(block, editor)
        editor.rewrite(block, *_LOWERINGS)
    editor.rewrite(block, *_EXACT)
    editor.rewrite(block, *_TIDYING)
    return block


def _may_take_time(op: Op, batch_size: int | None) -> bool:
    """A quick look, which spares small functions all that follows."""
    if op.type in ("Const", "Placeholder") or reading.SCOPE in op.name:
        return False
    for shape in (tensor.shape for tensor in (*op.outputs, *op.inputs)):
        if shape.rank is None:
            continue
        known = [size for size in shape if size is not None]
        if full_batches.lacks_only_batch_size(shape):
            known.append(batch_size or 1)
        is_image = shape.rank > 2 and shape.rank - len(known) > 1
        if is_image or math.prod(known) >= ir.LARGE:
            return True
    return False


def _reason_to_step_aside(block: Block, exact: bool) -> str | None:
    if (count := sum(1 for _ in block.walk())) > MOST_OPS:
        return f"it has {count} ops, and the limit is {MOST_OPS}"
    calls = (node for node in block.nodes if node.pinned and "Call" in node.type)
    if exact and any(graph_internals.is_inlined(node.pinned) for node in calls):
        # Grappler reorders arithmetic across the call, and we cannot see into it.
        return "it calls a `tf.function` that has side effects or a loop"
    if exact and not reordering.is_predictable(block):
        return "TensorFlow may reorder one of its sums or products in unknown ways"
    return None


def _usual_batch_size() -> int | None:
    """The size given to the nearest `batch` before the function being traced."""
    trace = _pipeline_trace()
    return graph_internals.batch_size_before(trace.dataset if trace else None)
