"""Faults in layers."""

from keras_tfdata_patch._fixes.layers import (
    annotations,
    crops,
    factors,
    geometry,
    mixing,
    pixel_values,
    precision,
    samples,
    schedules,
    unknown_sizes,
)
