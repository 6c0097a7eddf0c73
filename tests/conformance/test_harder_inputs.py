"""The sweep's cases again, as a decoder gives them: of unknown sizes, or uint8."""

import contextlib
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_tfdata_patch import _testing

from . import exceptions
from .cases import LAYERS
from .layer_cases import FIXED_IMAGE_LAYERS, LAYER_CASES, RANDOM_IMAGE_LAYERS
from .op_cases import OP_CASES
from .pinning import pinned_draws
from .test_sweep import check, make_layer, unconverted

pytestmark = pytest.mark.slow

# They give floats for uint8 by design, which `test_builtin_layers.py` covers.
IMAGE_LAYERS = {f"layers.{name}" for name in FIXED_IMAGE_LAYERS | RANDOM_IMAGE_LAYERS}


def cases(mode, wanted):
    """The cases that pass the sweep, and have a sample that is `wanted`."""
    return pytest.mark.parametrize(
        "case",
        [
            pytest.param(case, id=case.id, marks=exceptions.marks(case, mode))
            for case in [*OP_CASES, *LAYER_CASES]
            if not exceptions.marks(case, "call-unknown")
            and any(wanted(case, x) for x in keras.tree.flatten(case.samples))
        ],
    )


def run(case, samples):
    function = make_layer(case)[1] if case.name in LAYERS else case.make()
    with pinned_draws() if case.call.get("training") else contextlib.nullcontext():
        check(function, samples, "call-unknown")


def with_channels_only(samples, static, one_element=_testing.one_element):
    def forget(x):
        kept = x.shape[-1:] if x.shape.rank > 2 else x.shape[1:]
        shape = [None] * (x.shape.rank - len(kept)) + list(kept)
        return tf.compat.v1.placeholder_with_default(x, shape)

    dataset = one_element(samples, static=True)
    return dataset.map(unconverted(lambda *xs: tf.nest.map_structure(forget, xs)))


@cases("unknown_sizes", lambda case, x: x.ndim > 2)
def test_unknown_sizes(case):
    with mock.patch.object(_testing, "one_element", with_channels_only):
        run(case, case.samples)


def as_uint8(x):
    if x.dtype != np.float32:
        return x
    scale = 255 if 0 <= x.min() <= x.max() <= 1 else 50
    return np.abs(np.nan_to_num(x, posinf=0, neginf=0) * scale).astype("uint8")


@pytest.mark.skipif(
    keras.config.backend() == "tensorflow", reason="the eager call is the same code"
)
@cases("uint8", lambda case, x: x.dtype == np.float32 and case.name not in IMAGE_LAYERS)
def test_uint8_matches_or_raises(case):
    """Many ops are for floats only. They may refuse, but not give another answer."""
    first, *others = case.samples
    samples = (keras.tree.map_structure(as_uint8, first), *others)
    with contextlib.suppress(
        exceptions.NativeError, TypeError, ValueError, tf.errors.OpError
    ):
        run(case, samples)
