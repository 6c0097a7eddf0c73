"""Brings keys and current weights to the functions of `tf.data` pipelines."""

from keras_tfdata_patch._datasets import (
    checkpoints,
    fitting,
    functions,
    iteration,
    recording,
    service,
    transformations,
)
