"""Runs a function with the passes off and on, and compares the results."""

import os
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import graph_of, start_seeded
from numpy.testing import assert_allclose, assert_array_equal

from keras_tfdata_patch import jit_compile

SWITCH = "KERAS_TFDATA_PATCH_OPTIMIZE"


def traced(make, source, how):
    """`source.map(make())`, where `how` is "off", "default" or "jit"."""
    start_seeded(1)
    with mock.patch.dict(os.environ, {SWITCH: "0" if how == "off" else "1"}):
        return source.map(jit_compile(make()) if how == "jit" else make())


def report_of(dataset):
    while not hasattr(dataset, "_map_func"):
        dataset = dataset._input_dataset
    return graph_of(dataset)._tfdata_trace.reports[0]


def arrays_of(dataset):
    return [x.numpy() for x in tf.nest.flatten(list(dataset), expand_composites=True)]


def assert_same_bits(got, want):
    """Which of two NaNs an op passes on is up to the compiler, in TensorFlow too."""
    if isinstance(want, np.ndarray | np.floating) and want.dtype.kind == "f":
        got, want = (
            np.where(np.isnan(x), np.nan, x).astype(x.dtype).view(f"u{x.itemsize}")
            for x in (got, want)
        )
    assert_array_equal(got, want, strict=True)


def compare(make, source, how, atol=None, rtol=0.0):
    """Checks bits, or floats to within `atol`. Gives the optimiser's report."""
    plain, optimised = traced(make, source, "off"), traced(make, source, how)
    assert "failed" not in str(report_of(optimised))
    assert "refused" not in str(report_of(optimised))
    assert optimised.element_spec == plain.element_spec
    for got, want in zip(arrays_of(optimised), arrays_of(plain), strict=True):
        if atol is not None and np.asarray(want).dtype.kind == "f":
            assert_allclose(got, want, atol=atol, rtol=rtol, strict=True)
        else:
            assert_same_bits(got, want)
    return report_of(optimised)


def compiled_ops(report):
    return {op for part in report.compiled for op in part}


def in_keras(function):
    """Makes a function of `tf.*` ops one that calls Keras, which the passes need."""

    def with_keras(*element):
        keras.ops.cast(element[0], "int32")
        return function(*element)

    return tf.autograph.experimental.do_not_convert(with_keras)


def quick(cases, count=1):
    """Marks all but the first `count` cases as slow. A tuple holds arguments."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[pytest.mark.slow] * (index >= count),
        )
        for index, case in enumerate(cases)
    ]
