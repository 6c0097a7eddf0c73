"""The private parts of Keras that Python values need."""

import sys
from typing import Any

import keras

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._patching import resolve

require_attributes(
    {
        "keras:Function": (
            "_assert_input_compatibility _inputs _nodes_by_depth _outputs_struct "
            "_run_through_graph"
        ),
        "keras:Layer": (
            "_allow_non_tensor_positional_args _call_has_training_arg _call_signature "
            "_inbound_nodes"
        ),
        "keras:Sequential": "_functional",
        "keras.layers:Lambda": "_output_shape",
        "keras.src.ops.node:Node": "_keras_history",
    }
)
native_output_spec = resolve("keras.src.backend:compute_output_spec")
tensorflow_output_spec = resolve("keras.src.backend.tensorflow:compute_output_spec")


def op_path(cls: type) -> str | None:
    """A name such as `numpy:Reshape`, if `cls` is the class of a `keras.ops` op."""
    package, _, module = cls.__module__.rpartition(".")
    is_op = package == "keras.src.ops" and not issubclass(cls, keras.Function)
    return f"{module}:{cls.__name__}" if is_op else None


def op_class(path: str) -> Any:
    """The inverse of `op_path`. The name may come from a file."""
    module, _, name = path.partition(":")
    cls: Any = getattr(sys.modules.get(f"keras.src.ops.{module}"), name, None)
    is_operation = isinstance(cls, type) and issubclass(cls, keras.Operation)
    if not (is_operation and op_path(cls)):
        raise ValueError(f"This release of Keras has no op '{path}'.")
    return cls
