"""The sweep's cases again: with only the channels known, and with variables."""

from unittest import mock

import keras
import pytest
import tensorflow as tf
from keras.tree import lists_to_tuples

from keras_tfdata_patch import _testing

from . import exceptions
from .layer_cases import LAYER_CASES
from .op_cases import OP_CASES
from .pinning import pinned_draws
from .test_sweep import check, unconverted

pytestmark = pytest.mark.slow


def with_channels_only(samples, static, one_element=_testing.one_element):
    def forget(x):
        kept = x.shape[-1:] if x.shape.rank > 2 else x.shape[1:]
        shape = [None] * (x.shape.rank - len(kept)) + list(kept)
        return tf.compat.v1.placeholder_with_default(x, shape)

    dataset = one_element(samples, static=True)
    return dataset.map(unconverted(lambda *xs: tf.nest.map_structure(forget, xs)))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.id, marks=exceptions.marks(case, "unknown_sizes"))
        for case in [*OP_CASES, *LAYER_CASES]
        # Those that fail with one unknown size are listed for that already.
        if not exceptions.limit_of(case, "call-unknown")
        and any(x.ndim > 2 for x in keras.tree.flatten(case.samples))
    ],
)
def test_unknown_sizes(case):
    keras.utils.set_random_seed(0)
    with mock.patch.object(_testing, "one_element", with_channels_only):
        with pinned_draws(case.draws):
            check(case.function(), case.samples, "call-unknown")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.id)
        for case in OP_CASES
        if not (case.variant or exceptions.limit_of(case, "call-static"))
        and not exceptions.is_not_in_keras(case, "variables")
        and all(x.dtype == "float32" for x in case.samples)
        and case.id != "ops.is_tensor"  # It is there to tell the two apart.
    ],
)
def test_variables_act_as_tensors(case):
    """On TensorFlow a variable reaches a fix as it is, unlike any tensor."""
    function, element = case.function(), tf.data.Dataset.from_tensors(case.samples)
    variables = [keras.Variable(x) for x in case.samples]
    with pinned_draws(case.draws):
        both = element.map(
            unconverted(
                lambda *xs: lists_to_tuples((function(*variables), function(*xs)))
            )
        )
    assert not _testing.differences(*both.get_single_element())
