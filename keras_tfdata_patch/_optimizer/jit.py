"""`jit_compile`, for `tf.data` functions."""

import collections
import functools
import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from keras_tfdata_patch._compat import graph_internals, keras_internals
from keras_tfdata_patch._core import context
from keras_tfdata_patch._core.types import Nest, Op, Tensor
from keras_tfdata_patch._optimizer import fusion, graph_editing

P = ParamSpec("P")
T = TypeVar("T")

_logger = logging.getLogger(__name__.partition(".")[0])


def jit_compile(fn: Callable[P, T]) -> Callable[P, T]:
    """Compiles a `tf.data` function with XLA, where that helps.

    Only parts with static shapes are compiled, so resize and batch first. After
    `batch(n)`, full batches are compiled and a shorter last one is not.

    Decoding, strings, lookups, draws, convolutions and small tensors stay
    ordinary graph ops, so the values are those of `fn` to within rounding. The
    `keras_tfdata_patch` logger tells, at level `INFO`, what was compiled and why
    the rest was not. Outside `tf.data`, the result just calls `fn`.

    Args:
        fn: A function, a layer or a model.

    Example:

    >>> halve = jit_compile(lambda x: keras.ops.cast(x, "float32") / 2)
    >>> dataset = tf.data.Dataset.range(4).batch(4).map(halve)
    >>> next(dataset.as_numpy_iterator()).tolist()
    [0.0, 0.5, 1.0, 1.5]
    """
    if not callable(fn):
        raise TypeError(
            f"`fn` must be a function, a layer or a model. Received: fn={fn!r}"
        )

    @functools.wraps(fn, updated=())
    def compiled(*args: P.args, **kwargs: P.kwargs) -> T:
        return _call(fn, args, kwargs)

    # Otherwise AutoGraph would take this for `fn`, whose name it bears.
    return graph_internals.autograph_artifact(compiled)


def _call(fn: Callable[..., T], args: Any, kwargs: Any) -> T:
    if context.current().trace is None or tf.executing_eagerly():
        return fn(*args, **kwargs)
    # AutoGraph stops at the wrapper, so hand `fn` to it as `tf.data` would.
    status = graph_internals.ag_ctx.ControlStatusCtx(
        graph_internals.ag_ctx.Status.ENABLED
    )
    converted = graph_internals.tf_convert(fn, status)
    if not (context.in_pipeline() and context.routing()):
        return converted(*args, **kwargs)
    graph = tf.compat.v1.get_default_graph()
    start = len(graph.get_operations())
    outputs = converted(*args, **kwargs)
    report = fusion.Report()
    outputs = _compile(graph.get_operations()[start:], outputs, report)
    _log(getattr(fn, "__name__", None) or getattr(fn, "name", repr(fn)), report)
    return outputs


def _compile(ops: list[Op], outputs: Nest, report: fusion.Report) -> Any:
    made_here = set(ops)

    def is_ours(leaf: Any) -> bool:
        return tf.is_symbolic_tensor(leaf) and leaf.op in made_here

    leaves = tf.nest.flatten(outputs)
    parts = tf.nest.flatten(outputs, expand_composites=True)
    tensors = list(filter(is_ours, parts))
    new = _fuse_full_batches(ops, tensors, report) or fusion.fuse(ops, tensors, report)
    if not report.compiled:
        return outputs
    remaining = iter(new)
    parts = [next(remaining) if is_ours(part) else part for part in parts]
    outputs = tf.nest.pack_sequence_as(outputs, parts, expand_composites=True)
    for old, leaf in zip(leaves, tf.nest.flatten(outputs), strict=True):
        if (mask := keras_internals.get_keras_mask(old)) is not None:
            keras_internals.set_keras_mask(leaf, mask)
    return outputs


def _usual_batch_size() -> int | None:
    """The size given to the nearest `batch` before the function being traced."""
    trace = context.current().trace
    while trace is not None and not trace.per_element:
        trace = trace.parent
    stage = None if trace is None else trace.dataset
    while stage is not None:
        size = getattr(stage, "_batch_size", None)
        if size is not None:
            size = tf.get_static_value(size)
            return None if size is None else int(size)
        stage = next(iter(stage._inputs()), None)
    return None


def _lacks_only_batch_size(tensor: Tensor) -> bool:
    shape = tensor.shape
    return bool(shape.rank) and shape[0] is None and shape[1:].is_fully_defined()


def _fuse_full_batches(
    ops: list[Op], outputs: list[Any], report: fusion.Report
) -> list[Any] | None:
    """Compiles for the usual batch size, and keeps plain ops for any other."""
    size = _usual_batch_size()
    ops = graph_editing.needed(ops, outputs)
    body = {op for op in ops if op.type != "Placeholder"}
    batches = {
        tensor.ref(): tensor
        for op in ops
        for tensor in op.inputs
        if tensor.op not in body and _lacks_only_batch_size(tensor)
    }
    ops = [op for op in ops if op in body and op.type != "ReadVariableOp"]
    # The ops are copied, so each must be free of side effects.
    has_effects = any(op._is_stateful or op.control_inputs for op in ops)
    if size is None or not (batches and outputs) or has_effects:
        return None
    trial = fusion.Report()

    def copied(inputs: dict[Any, Any]) -> list[Any]:
        copies = graph_editing.copy_ops(ops, inputs)
        return [copies.get(output.ref(), output) for output in outputs]

    def full_batch() -> list[Any]:
        static = {
            ref: tf.ensure_shape(tensor, [size, *tensor.shape[1:]])
            for ref, tensor in batches.items()
        }
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        results = [graph.capture(result) for result in copied(static)]
        return fusion.fuse(graph.get_operations()[start:], results, trial)

    sizes = tf.stack([tf.shape(tensor)[0] for tensor in batches.values()])
    try:
        is_full = tf.reduce_all(tf.equal(sizes, size))
        new = tf.compat.v1.cond(is_full, full_batch, lambda: copied({}), strict=True)
    except ValueError:
        return None  # These tensors are not batches of that size after all.
    if not trial.compiled:
        return None
    report.compiled, report.left_out = trial.compiled, trial.left_out
    for old, tensor in zip(outputs, new, strict=True):
        tensor.set_shape(old.shape)
    return list(new)


def _log(name: str, report: fusion.Report) -> None:
    def listed(types: list[str]) -> str:
        counts = collections.Counter(types).items()
        return ", ".join(f"{op} x{n}" if n > 1 else op for op, n in counts)

    lines = [f"jit_compile({name}): {len(report.compiled)} part(s) compiled"]
    lines += [f"  compiled: {listed(types)}" for types in report.compiled]
    lines += [
        f"  not compiled ({reason}): {listed(types)}"
        for reason, types in report.left_out.items()
    ]
    _logger.info("\n".join(lines))
