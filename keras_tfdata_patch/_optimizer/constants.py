"""Computes once what does not depend on the element, such as a matrix of mel bands.

TensorFlow does that for a `tf.function`, but not in `tf.data`. The values come from
the same kernels, and no shape has to be taken on trust.
"""

from collections.abc import Sequence

import tensorflow as tf

from keras_tfdata_patch._aliases import Op
from keras_tfdata_patch._optimizer import internals, reading

# Each iterator copies the constants, and a rule may have a better form for these ops.
_MOST_VALUES, _FEWEST_OPS = 2**17, 4


def fold(ops: Sequence[Op]) -> int:
    """Gives the readers of such ops a constant instead, and returns how many."""
    depths: dict[Op, int] = {}
    count = 0
    for op in ops:
        is_fixed = (
            all(x.op in depths for x in op.inputs) and "Placeholder" not in op.type
        )
        is_small = all(
            (x.shape.num_elements() or 0) <= _MOST_VALUES for x in op.outputs
        )
        if is_fixed and is_small and reading.is_pure(op):
            depths[op] = 1 + max((depths[x.op] for x in op.inputs), default=-1)
            continue
        for position, x in enumerate(op.inputs):
            if depths.get(x.op, 0) >= _FEWEST_OPS and x.dtype.is_numeric:
                value = internals.try_evaluate_constant(x)
                if value is not None and value.size <= _MOST_VALUES:
                    internals.replace_input(op, position, tf.constant(value, x.dtype))
                    count += 1
    return count
