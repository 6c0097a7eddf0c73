"""Runs a function with the optimiser off and on, and compares the results."""

import os
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import start_seeded
from numpy.testing import assert_allclose, assert_array_equal

from keras_tfdata_patch import jit_compile
from keras_tfdata_patch._optimizer import driver, xla_functions
from keras_tfdata_patch._optimizer.passes import checked_shapes, samples

SWITCH = "KERAS_TFDATA_PATCH_OPTIMIZE"


def traced(make, source, how="default", cost=0):
    """`source.map(make())`, with what the optimiser did as its `summary`.

    `how` is "off", "default", "jit", or "no room" for more compiled code. With no
    `cost` for the check of shapes, rules fire on inputs that are quick to test.
    """
    start_seeded(1)
    with (
        mock.patch.dict(os.environ, {SWITCH: "0" if how == "off" else "1"}),
        mock.patch.object(driver, "record", wraps=driver.record) as record,
        mock.patch.object(xla_functions, "MOST_MEGABYTES", 10**9 * (how != "no room")),
        mock.patch.object(checked_shapes, "COST", cost),
        mock.patch.object(samples, "FEWEST_STEPS", 1),
        mock.patch.dict(xla_functions._compiled, clear=how == "no room"),
    ):
        dataset = source.map(jit_compile(make()) if how == "jit" else make())
    dataset.summary = record.call_args_list[0].args[0] if record.called else None
    return dataset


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


def compare(make, source, how="default", atol=None, rtol=0.0):
    """Checks bits, or floats to within `atol`. Gives the optimiser's summary."""
    plain, optimised = traced(make, source, "off"), traced(make, source, how)
    assert optimised.element_spec == plain.element_spec
    for got, want in zip(arrays_of(optimised), arrays_of(plain), strict=True):
        if atol is not None and np.asarray(want).dtype.kind == "f":
            assert_allclose(got, want, atol=atol, rtol=rtol, strict=True)
        else:
            assert_same_bits(got, want)
    return optimised.summary


def check(function, source, rule=None, compiled=None, **tolerances):
    """The same for a function, in which `rule` must fire, and an op be `compiled`."""
    summary = compare(lambda: in_keras(function), source, **tolerances)
    assert rule is None or rule in summary.fired, summary
    assert compiled is None or any(compiled in x for x in summary.compiled), summary
    return summary


def in_keras(function):
    """Makes a function of `tf.*` ops one that calls Keras, so that it is optimised."""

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
