"""Runs the rules and passes over the ops that one function has added to a graph."""

import functools
import logging
import math
import os
from collections.abc import Sequence

import tensorflow as tf

from keras_tfdata_patch._aliases import Nest, Op, Tensor
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import context, scopes
from keras_tfdata_patch._dispatch.context import Topic, Trace
from keras_tfdata_patch._optimizer import (
    constants,
    fusion,
    internals,
    ir,
    reading,
    sharing,
    writing,
)
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Block
from keras_tfdata_patch._optimizer.passes import (
    checked_shapes,
    lazy_where,
    pieces,
    samples,
)
from keras_tfdata_patch._optimizer.rules import (
    channels,
    counting,
    filters,
    gathers,
    hsv,
    late_casts,
    no_ops,
    normals,
    products,
    projective,
    reductions,
)
from keras_tfdata_patch._optimizer.summary import Summary

#: If it is 1, a crash of the optimiser raises. For tests.
STRICT = "KERAS_TFDATA_PATCH_STRICT"
#: Time is linear in the ops of a function and its branches, up to this many.
MOST_OPS = 20_000

#: These remove work, and run before and after the others.
TIDYING = (
    no_ops.fold_constant,
    no_ops.drop_no_op,
    no_ops.take_known_branch,
    late_casts.cast_late,
    late_casts.cast_once,
    channels.skip_stack,
)
#: These spell out one of TensorFlow's slow kernels in ops that XLA fuses.
LOWERING = (
    counting.count_one_hots,
    filters.add_shifted_rows,
    filters.one_axis_at_a_time,
    gathers.check_then_gather,
    hsv.convert_on_vectors,
    normals.draw_on_vectors,
    products.mix_channels,
    projective.warp_on_vectors,
    reductions.reduce_rows_first,
)

_logger = logging.getLogger(__name__.partition(".")[0])


def optimize(name: str, ops: Sequence[Op], outputs: Nest) -> Nest:
    """Gives `outputs`, with faster ops behind them where that can be done."""
    leaves = tf.nest.flatten(outputs)
    parts = [_parts(leaf) for leaf in leaves]
    old = [x for part in parts for x in part if tf.is_symbolic_tensor(x)]
    summary = Summary(name)
    try:
        with scopes.natively():
            new = _optimize(ops, old, summary)
    except Exception as error:
        if os.environ.get(STRICT) == "1":
            raise
        # The function is right as it is, so a fault of ours must not stop it.
        summary = Summary(name, f"the optimiser failed with {error!r}")
        summary.advice.append("not optimised, because of a fault. Please report it")
        _logger.warning("%s. Please report this.", summary, exc_info=True)
    record(summary)
    if summary.skipped:
        return outputs
    replaced = {id(tensor): result for tensor, result in zip(old, new, strict=True)}
    for index, (leaf, part) in enumerate(zip(leaves, parts, strict=True)):
        if any(id(tensor) in replaced for tensor in part):
            part = [replaced.get(id(tensor), tensor) for tensor in part]
            leaves[index] = tf.nest.pack_sequence_as(leaf, part, expand_composites=True)
            if (mask := keras_internals.get_keras_mask(leaf)) is not None:
                keras_internals.set_keras_mask(leaves[index], mask)
    return tf.nest.pack_sequence_as(outputs, leaves)


def record(summary: Summary) -> None:
    """Logs `summary`, and leaves its advice on the record of the pipeline function."""
    _logger.info("%s", summary)
    if trace := _pipeline_trace():
        trace.notes |= dict.fromkeys((Topic.SPEED, text) for text in summary.advice)
        trace.is_optimized |= not summary.skipped


def _pipeline_trace() -> Trace | None:
    return next((x for x in context.open_traces() if x.per_element), None)


def _parts(leaf: object) -> list[object]:
    if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
        return tf.nest.flatten(leaf, expand_composites=True)
    return [leaf]


def _optimize(
    ops: Sequence[Op], outputs: list[Tensor], summary: Summary
) -> list[Tensor]:
    trace = _pipeline_trace()
    batch_size = internals.batch_size_before(trace.dataset if trace else None)
    start = len((graph := tf.compat.v1.get_default_graph()).get_operations())
    summary.fired += ["fold_constants"] * constants.fold(reading.needed(ops, outputs))
    ops = reading.needed([*ops, *graph.get_operations()[start:]], outputs)
    if not any(_may_take_time(op, batch_size) for op in ops):
        summary.skipped = None if summary.fired else "it has no large tensors"
        return outputs
    block = reading.Reader().read(ops, outputs)
    block.prune()
    if (count := sum(1 for _ in block.walk())) > MOST_OPS:
        summary.skipped = f"it has {count} ops, and the limit is {MOST_OPS}"
        summary.advice.append(
            f"not optimised, because {summary.skipped}. Split it over several `map`s"
        )
        return outputs
    editor = Editor(summary)
    speed_up = functools.partial(_speed_up, editor=editor)
    checked_shapes.where_shapes_hold(block, editor, batch_size, speed_up)
    if not editor.gains:
        summary.skipped = None if summary.fired else "nothing would make it faster"
        return outputs
    with tf.name_scope(reading.SCOPE), tf.device("CPU:0"):
        sharing.share(block)
        results = writing.write(block)
        # The function's signature must be the one that it has without us.
        return [
            new if new.shape == old.shape else writing.opaque(new, old.shape)
            for new, old in zip(results, outputs, strict=True)
        ]


def _speed_up(block: Block, editor: Editor) -> None:
    """For a block without side effects, all of whose static shapes are true."""
    speed_up = functools.partial(_speed_up, editor=editor)
    editor.rewrite(block, *TIDYING)
    lazy_where.make_lazy(block, editor)
    sharing.share(block, speed_up)
    samples.cut(block, editor, speed_up)
    editor.rewrite(block, *LOWERING)
    editor.rewrite(block, *TIDYING)
    pieces.cut(block, editor, speed_up)
    fusion.fuse(block, editor)


def _may_take_time(op: Op, batch_size: int | None) -> bool:
    """A quick look, which spares small functions all that follows."""
    if op.type in ("Const", "Placeholder") or reading.SCOPE in op.name:
        return False
    for shape in (tensor.shape for tensor in (*op.outputs, *op.inputs)):
        if shape.rank is None:
            continue
        known = [size for size in shape if size is not None]
        if checked_shapes.lacks_only_batch_size(shape):
            known.append(batch_size or 1)
        is_image = shape.rank > 2 and shape.rank - len(known) > 1
        if is_image or math.prod(known) >= ir.LARGE:
            return True
    return False
