"""Makes the graphs of pipeline functions faster, and changes nothing but rounding.

`driver.py` holds the order of the work. The ops that a function has traced are
read into nodes, rewritten by `rules/` (one op at a time) and `passes/` (whole
blocks), fused into XLA kernels, and written back. All of the result is TensorFlow
ops.
"""

from keras_tfdata_patch._optimizer.jit import jit_compile

__all__ = ["jit_compile"]
