"""Every rule about dtypes, and the operators and indices of graph tensors.

There is one reference, the eager call, except that no 64-bit element is narrowed.
"""

from keras_tfdata_patch._operators import (
    constants,
    indexing,
    layer_inputs,
    op_calls,
    operators,
)
