"""Gives each row of a `vectorized_map` draws of its own."""

import inspect
from typing import Any

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._weights import captures


@around(
    "tensorflow.python.ops.parallel_for.control_flow_ops", "pfor", while_tracing=True
)
def key_rows(original: Function, loop_fn: Function, *args: Any, **kwargs: Any) -> Any:
    """All rows of a `vectorized_map` would share one draw."""
    if "pfor_config" in inspect.signature(loop_fn).parameters:
        return original(loop_fn, *args, **kwargs)  # TensorFlow's own reductions.

    def row(index: Tensor) -> Any:
        indices = trace.row_indices if (trace := captures.current_trace()) else []
        indices.append(index)
        try:
            return loop_fn(index)
        finally:
            indices.pop()

    return original(row, *args, **kwargs)
