"""Makes the graphs of pipeline functions faster, and changes nothing but rounding.

`driver.py` holds the order of the work. The ops that a function has traced are
read into nodes, rewritten by `rules/` (one op at a time) and `passes/` (whole
blocks), fused into XLA kernels, and written back. All of the result is TensorFlow
ops.
"""

from keras_tfdata_patch._optimizer import equalization, jit
from keras_tfdata_patch._patching import Patch

PATCHES = (
    Patch(
        "tensorflow.python.data.ops.structured_function:StructuredFunctionWrapper",
        "__init__",
        jit.optimize_pipeline_function,
        reason="Keras's augmentations would compute every side of each `where`, "
        "and write a whole batch to memory for each op.",
    ),
    Patch(
        "keras.layers:Equalization",
        "_custom_histogram_fixed_width",
        equalization.count_histogram,
        reason="Keras unrolls 256 comparisons for each channel, so that "
        "`RandAugment` and `AugMix` would take up to minutes to trace.",
        while_tracing=True,
    ),
)
