"""Compiles a run of nodes into one XLA function."""

import hashlib
import threading
from collections.abc import Callable

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._dispatch import scopes
from keras_tfdata_patch._optimizer import internals, shape_inference, writing, xla_ops
from keras_tfdata_patch._optimizer.arithmetic import Arithmetic, XlaArithmetic
from keras_tfdata_patch._optimizer.ir import Block

Function = Callable[..., list[Tensor]]

#: TensorFlow compiles once per function name, and never frees the result. So equal
#: runs share a function, and a process compiles no more than fits into this.
MOST_MEGABYTES = 450
#: Each function, and the megabytes that it holds once it has run.
_compiled: dict[str, tuple[Function, float]] = {}
_lock = threading.Lock()


class Kernel:
    """A run, as a function that gives the same bits with XLA as without."""

    def __init__(self, run: Block) -> None:
        fixed = {x for n in run.nodes for x in n.inputs[xla_ops.COMPILED_IN[n.type]]}
        # Other constants stay arguments. XLA then cannot fold floats, and the steps
        # of an unrolled loop share one kernel.
        for node in run.nodes:
            if node.trusted:
                fixed.update(x for x in node.inputs if x.node and x.node.trusted)
            if node.trusted or node.type in xla_ops.FASTER_WITH_CONSTANTS:
                fixed.update(value for value in node.inputs if value.dtype.is_integer)
        given = run.free_values()
        self._run = run
        self._constants = [x for x in given if x.constant is not None and x in fixed]
        self.arguments = [x for x in given if x.constant is None or x not in fixed]
        self.name = self._name()

    def compiled(self) -> Function | None:
        """Returns the XLA function, or `None` if the process has no room for it."""
        # Measured over warps, blurs, colours and draws. The sizes hardly matter, but a
        # table of unknown size is compiled again for each power of two.
        megabytes = 1 + 0.09 * len(self._run.nodes)
        megabytes *= 1 if all(x.size for x in self.arguments) else 4
        with _lock:
            held = sum(size for _, size in _compiled.values())
            if self.name not in _compiled and held + megabytes <= MOST_MEGABYTES:
                _compiled[self.name] = self._compile(), megabytes
            return _compiled.get(self.name, (None,))[0]

    def as_plain_ops(self, *inputs: Tensor) -> list[Tensor]:
        """Writes ordinary ops with the same bits, for a process that has no room."""
        results = self.write(Arithmetic(), *map(writing.opaque, inputs))
        return list(map(writing.opaque, results))

    def write(self, arithmetic: Arithmetic, *inputs: Tensor) -> list[Tensor]:
        tensors = dict(zip(self.arguments, inputs, strict=True))
        tensors.update((x, tf.constant(x.constant, x.dtype)) for x in self._constants)
        for node in self._run.nodes:
            results = arithmetic.write(node, [tensors[x] for x in node.inputs])
            tensors.update(zip(node.outputs, results, strict=True))
        return [tensors[value] for value in self._run.outputs]

    def _name(self) -> str:
        """Says what the kernel computes, as a service worker serves many programs."""
        nodes = self._run.nodes
        results = [value for node in nodes for value in node.outputs]
        values = [*self.arguments, *self._constants, *results]
        numbers = {value: number for number, value in enumerate(values)}
        description = (
            [shape_inference.kind(value) for value in self.arguments],
            [shape_inference.describe(value) for value in self._constants],
            [(node.type, shape_inference.fingerprint(node.attrs)) for node in nodes],
            [[numbers[value] for value in node.inputs] for node in nodes],
            [xla_ops.plain_limit(node) for node in nodes],
            [numbers[value] for value in self._run.outputs],
        )
        digest = hashlib.blake2b(repr(description).encode(), digest_size=12)
        return f"fused_{digest.hexdigest()}"

    def _compile(self) -> Function:
        pending = [self]  # The function outlives this trace, and must keep no nodes.

        def fused(zero: Tensor, *inputs: Tensor) -> list[Tensor]:
            return pending.pop().write(XlaArithmetic(zero), *inputs)

        fused.__name__ = self.name
        specs = [tf.TensorSpec((), tf.int32)]
        specs += [tf.TensorSpec(value.shape, value.dtype) for value in self.arguments]
        with scopes.outside_graph(), tf.device(None):
            function = tf.function(fused, autograph=False, jit_compile=True)
            concrete = function.get_concrete_function(*specs)
            # Finds out now, not at the first element, whether XLA can lower it.
            shapes = ([size or 1 for size in spec.shape] for spec in specs)
            dtypes = (spec.dtype for spec in specs)
            internals.lower_to_hlo(concrete, [*map(tf.TensorSpec, shapes, dtypes)])
        return lambda *inputs: concrete(tf.constant(0), *inputs)
