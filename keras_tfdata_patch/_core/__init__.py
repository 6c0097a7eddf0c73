"""What all subpackages share: the context, traces, tensors, dtypes and errors."""

from keras_tfdata_patch._core import tracing
from keras_tfdata_patch._native import compilers, native
from keras_tfdata_patch._patching import Patch

PATCHES = (
    Patch(
        "tensorflow.python.framework.func_graph",
        "func_graph_from_py_func",
        tracing.route_while_tracing,
        reason="Keras has no way to learn that a TensorFlow trace has begun.",
    ),
    Patch(
        "tensorflow.python.autograph.core.config",
        "CONVERSION_RULES",
        tracing.skip_this_package,
        reason="AutoGraph leaves Keras alone, but would rewrite this package.",
    ),
    Patch(
        "torch",
        "compile",
        compilers.keep_patches,
        reason="Patches that come and go would fail its guards in other threads.",
        in_place=True,
        needed=native.guards_compiled_code,
    ),
)
