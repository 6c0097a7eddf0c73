"""The one rewrite that cannot wait for the graph, because tracing it is the cost."""

from typing import Any

import tensorflow as tf

from keras_tfdata_patch._core.aliases import Layer, Tensor, TensorLike
from keras_tfdata_patch._optimizer import jit
from keras_tfdata_patch._optimizer.rules import counting
from keras_tfdata_patch._patching import Function, around


@around
def count_histogram(
    original: Function, layer: Layer, values: TensorLike, value_range: Any, nbins: int
) -> Tensor:
    if not (tf.is_symbolic_tensor(values) and jit.is_on()):
        return original(layer, values, value_range, nbins)
    # Keras's own steps, so that each value falls in the same bin.
    low, high = (tf.cast(limit, tf.float32) for limit in value_range)
    scaled = (tf.cast(values, tf.float32) - low) * (nbins - 1) / (high - low)
    indices = tf.clip_by_value(tf.cast(scaled, tf.int32), 0, nbins - 1)
    return counting.count(indices, nbins)
