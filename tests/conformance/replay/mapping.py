"""Makes a call in `Dataset.map`, and says how that compares with the eager call."""

import inspect
import math
import re

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch import _testing

from .calls import Failure
from .making import as_numpy, function_of

_SETTINGS = re.compile(".*kernel|q|indices_or_sections")
_ROUNDING_IN_64_BITS = 1e-12
#: What is defined of some results. Singular vectors, say, may have either sign.
_DEFINED_PART = {
    **dict.fromkeys(["ops.eig", "ops.eigh", "ops.qr", "ops.svd"], np.abs),
    "ops.empty_like": np.zeros_like,
}


def _settings(call):
    """The arrays that are weights or settings, and so have known shapes."""
    if call.is_layer or call.case:
        return []
    given = inspect.signature(call.public).bind(*call.args, **call.kwargs)
    return [x for name, x in given.arguments.items() if _SETTINGS.fullmatch(name)]


def _unknown_shape(call, array, channels_first):
    """All sizes are unknown but those that a decoder or a layer's weights fix."""
    shape = [None] * array.ndim
    if any(array is setting for setting in _settings(call)):
        return array.shape
    if array.ndim > (1 if call.is_layer else 2):
        single = array.ndim == 3 and ("image" in call.name or call.is_layer)
        for axis in ([0, 1] if single else [1]) if channels_first else [-1]:
            shape[axis] = array.shape[axis]
    return shape


def _in_a_map(call, static):
    with function_of(call) as (function, channels_first):

        @tf.autograph.experimental.do_not_convert
        def mapped(*tensors):
            if not static:
                shapes = [_unknown_shape(call, x, channels_first) for x in call.arrays]
                tensors = map(tf.compat.v1.placeholder_with_default, tensors, shapes)
            # `tf.data` would stack a list, and an element cannot be `()`.
            return keras.tree.lists_to_tuples(function(*tensors)), 0

        dataset = tf.data.Dataset.from_tensors(tuple(call.arrays)).map(mapped)
        return dataset.get_single_element()[0]


def _gap(actual, expected):
    """The largest error as a share of the largest value, whatever the dtypes."""
    sides = [keras.tree.flatten(as_numpy(side)) for side in (actual, expected)]
    try:
        pairs = [np.array(pair, "complex128") for pair in zip(*sides, strict=True)]
    except (TypeError, ValueError):  # Other shapes, or no numbers.
        return math.inf
    one, other = np.concatenate([pair.reshape(2, -1) for pair in pairs], axis=1)
    wrong = ~np.isclose(one, other, rtol=0, atol=0, equal_nan=True)
    if not np.isfinite([one[wrong], other[wrong]]).all():
        return math.inf
    largest = np.abs(other[np.isfinite(other)]).max(initial=1e-30)
    return float(np.abs(one[wrong] - other[wrong]).max(initial=0) / largest)


def _failure(call, expected, static):
    mode = "static" if static else "unknown"
    try:
        actual = _in_a_map(call, static)
    except Exception as error:
        return Failure(mode, True, f"{type(error).__name__}: {error}")
    actual = keras.tree.map_structure(
        lambda x: tf.constant(as_numpy(x)) if isinstance(x, tf.SparseTensor) else x,
        actual,
    )
    if defined := _DEFINED_PART.get(call.name):
        actual, expected = keras.tree.map_structure(defined, (actual, expected))
    if call.is_beyond_eager:
        gap = _gap(actual, expected)
        is_wrong = gap > _ROUNDING_IN_64_BITS
        return Failure(mode, False, f"{gap:.1g} from NumPy", gap) if is_wrong else None
    wide = _testing.dtypes_that_may_stay_wide(list(map(tf.constant, call.arrays)))
    differences = _testing.differences(actual, expected, wide)
    if not differences:
        return None
    return Failure(mode, False, "; ".join(differences), _gap(actual, expected))


def failures(call, expected):
    """What goes wrong with static sizes, and with unknown ones."""
    found = (_failure(call, expected, static) for static in (True, False))
    return [failure for failure in found if failure]
