"""Compiles a run of nodes into one XLA function."""

import collections
import hashlib
import threading
from collections.abc import Callable

import tensorflow as tf

from keras_tfdata_patch._compat import graph_internals
from keras_tfdata_patch._core import scopes
from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._optimizer import inference, xla_ops
from keras_tfdata_patch._optimizer.arithmetic import Arithmetic
from keras_tfdata_patch._optimizer.ir import Block, Node, Value

Kernel = Callable[..., list[Tensor]]

# TensorFlow compiles once per function name, and never frees the result. So equal
# runs share a function, within one pipeline and from one to the next.
_MOST_REMEMBERED = 256
_kernels = collections.OrderedDict[str, Kernel]()
_lock = threading.Lock()


class RefusedError(Exception):
    """XLA is missing, or cannot compile a run."""


def compile_run(run: Block) -> Node:
    """A node with the outputs of `run`."""
    fixed = {x for n in run.nodes for x in n.inputs[xla_ops.COMPILED_IN[n.type]]}
    # Other constants stay arguments. XLA then cannot fold floats, and the steps of
    # an unrolled loop share one kernel.
    for node in run.nodes:
        if node.trusted or node.type in xla_ops.FASTER_WITH_CONSTANTS:
            fixed.update(value for value in node.inputs if value.dtype.is_integer)
    constants = [x for x in run.free_values() if x.constant is not None and x in fixed]
    known = set(constants)
    arguments = [value for value in run.free_values() if value not in known]
    name = _name(run, arguments, constants)
    with _lock:
        kernel = _kernels.pop(name, None)
    kernel = kernel or _trace(name, run, arguments, constants)
    with _lock:
        _kernels[name] = kernel
        if len(_kernels) > _MOST_REMEMBERED:
            _kernels.popitem(last=False)
    return Node("Kernel", arguments, function=kernel).returning(run.outputs)


def _name(run: Block, arguments: list[Value], constants: list[Value]) -> str:
    """Says what the kernel computes, as a service worker serves many programs."""
    results = [value for node in run.nodes for value in node.outputs]
    numbers = {x: n for n, x in enumerate([*arguments, *constants, *results])}
    description = (
        [inference.kind(value) for value in arguments],
        [inference.describe(value) for value in constants],
        [
            (n.type, inference.fingerprint(n.attrs), [numbers[x] for x in n.inputs])
            for n in run.nodes
        ],
        [xla_ops.plain_limit(node) for node in run.nodes],
        [numbers[value] for value in run.outputs],
    )
    digest = hashlib.blake2b(repr(description).encode(), digest_size=12)
    return f"fused_{digest.hexdigest()}"


def _trace(
    name: str, run: Block, arguments: list[Value], constants: list[Value]
) -> Kernel:
    # The function outlives this trace, so it must not keep the nodes.
    pending = [(run, arguments, constants)]

    def fused(zero: Tensor, *inputs: Tensor) -> list[Tensor]:
        run, arguments, constants = pending.pop()
        tensors = dict(zip(arguments, inputs, strict=True))
        tensors.update((x, tf.constant(x.constant, x.dtype)) for x in constants)
        arithmetic = Arithmetic(zero)
        for node in run.nodes:
            results = arithmetic.write(node, [tensors[x] for x in node.inputs])
            tensors.update(zip(node.outputs, results, strict=True))
        return [tensors[value] for value in run.outputs]

    fused.__name__ = name
    specs = [tf.TensorSpec((), tf.int32)]
    specs += [tf.TensorSpec(value.shape, value.dtype) for value in arguments]
    with scopes.outside_graph(), tf.device(None):
        function = tf.function(fused, autograph=False, jit_compile=True)
        try:
            concrete = function.get_concrete_function(*specs)
            # Finds out now, not at the first element, whether XLA can lower it.
            graph_internals.lower_to_hlo(concrete, specs)
        except (RuntimeError, ValueError, tf.errors.OpError) as error:
            raise RefusedError(str(error).partition("\n")[0]) from error
    return lambda *inputs: concrete(tf.constant(0), *inputs)
