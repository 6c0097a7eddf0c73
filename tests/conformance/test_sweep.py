"""Runs every case, in every mode, through the check of `assert_matches_eager`."""

import contextlib
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_tfdata_patch import _testing

from . import exceptions
from .cases import FUNCTIONS, LAYERS, floats
from .exceptions import NativeError
from .layer_cases import ANNOTATED_CASES, DRAWING_CASES, LAYER_CASES
from .op_cases import DRAW_CASES, OP_CASES
from .pinning import pinned_draws

# AutoGraph would spend longer on the tables' lambdas than the checks take.
unconverted = tf.autograph.experimental.do_not_convert

# JAX compiles each primitive of the eager call, and these have dozens.
COSTLY_ON_JAX = re.compile(
    "ctc_|stft|Spectrogram|_transform|_translate|attention|Attention|LSTM|GRU|RNN|Bidir"
    "|Mix|Mosaic|Augment|Equalization|Erasing|Perspective|[aA]daptive|beta|gamma|binom"
)


def is_slow(case, mode, default):
    if case.variant or mode not in default or keras.config.backend() == "tensorflow":
        return True
    # PyTorch still runs these by default.
    on_jax = keras.config.backend() == "jax"
    return on_jax and bool(COSTLY_ON_JAX.search(case.name) or mode != default[0])


def sweep(cases, default, slow):
    """Parametrizes a test by case and by mode, such as "node-static"."""
    return pytest.mark.parametrize(
        ("case", "mode"),
        [
            pytest.param(
                case,
                mode,
                id=f"{case.id}-{mode}",
                marks=exceptions.marks(case, mode)
                + [pytest.mark.slow] * is_slow(case, mode, default),
            )
            for case in cases
            for mode in default + slow
        ],
    )


@contextlib.contextmanager
def needs_no_pipeline():
    """Tells a failure in native Keras from one in a pipeline."""
    try:
        yield
    except Exception as error:
        raise NativeError(f"{type(error).__name__}: {error}") from error


def as_node(function, samples, static):
    """`function` as a Functional model."""

    def placeholder(sample):
        shape = sample.shape if static or not sample.ndim else (None, *sample.shape[1:])
        dtype = "string" if sample.dtype.kind == "U" else sample.dtype.name
        return keras.Input(batch_shape=shape, dtype=dtype)

    inputs = keras.tree.map_structure(placeholder, samples)
    model = keras.Model(keras.tree.flatten(inputs), function(*inputs))

    def call(*samples):
        # Outside a pipeline, only a TensorFlow model takes strings.
        if tf.executing_eagerly() and model.inputs[0].dtype == "string":
            return function(*samples)
        return model(keras.tree.flatten(samples))

    return call


def check(function, samples, mode):
    static = mode.endswith("static")
    if mode.startswith("node"):
        with needs_no_pipeline():
            function = as_node(function, samples, static)
    wrapped = unconverted(lambda *samples: function(*samples))
    try:
        _testing.check(wrapped, samples, static, exact_dtypes=True)
    except Exception:
        with needs_no_pipeline():
            _testing.call_eagerly(function, samples)
        raise


def make_layer(case):
    """The case's layer, and a function that calls it."""
    keras.utils.set_random_seed(0)
    with needs_no_pipeline():
        layer = case.make()

    def call(*samples):
        # Layers with several inputs take them as a list.
        samples = [list(x) if isinstance(x, tuple) else x for x in samples]
        return layer(*samples, **case.call)

    return layer, call


def draw_in_pipeline(function, case, mode, count):
    dataset = _testing.one_element(case.samples, static=mode.endswith("static"))
    return list(dataset.repeat(count).map(unconverted(function)).as_numpy_iterator())


def distribution_distance(one, other):
    """The Kolmogorov-Smirnov statistic of two samples."""
    one, other = np.sort(one, axis=None), np.sort(other, axis=None)
    points = np.concatenate([one, other])
    shares = [np.searchsorted(x, points, side="right") / x.size for x in (one, other)]
    return np.abs(shares[0] - shares[1]).max()


def test_every_function_and_layer_has_a_case():
    cases = [*OP_CASES, *DRAW_CASES, *LAYER_CASES, *ANNOTATED_CASES]
    assert {case.id for case in cases if not case.variant} == {*FUNCTIONS, *LAYERS}
    assert len({case.id for case in cases}) == len(cases)
    listed = {name for limit in exceptions.LIMITS for name in limit.cases.split()}
    assert listed <= {case.id for case in cases}


@sweep(OP_CASES, ["call-unknown", "node-unknown"], ["call-static", "node-static"])
def test_op(case, mode):
    check(case.make(), case.samples, mode)


@sweep(
    LAYER_CASES,
    ["unbuilt-unknown"],
    ["unbuilt-static", "call-unknown", "call-static", "node-unknown", "node-static"],
)
def test_layer(case, mode):
    layer, call = make_layer(case)
    draws = case.call.get("training")
    with pinned_draws() if draws else contextlib.nullcontext():
        if mode.startswith("call"):
            _testing.call_eagerly(call, case.samples)
            # Biases of zero and scales of one would hide a weight that is ignored.
            for index, weight in enumerate(layer.weights):
                weight.assign(floats(*weight.shape, low=0.1, high=0.9, seed=index))
        check(call, case.samples, mode)


@sweep(ANNOTATED_CASES, [], ["unbuilt-unknown"])
def test_image_layer_with_annotations(case, mode):
    _, call = make_layer(case)
    with pinned_draws():
        check(call, case.samples, mode)


@sweep(DRAW_CASES, ["call-unknown", "call-static"], [])
def test_draw_has_the_native_distribution(case, mode):
    function, seed = case.make(), keras.random.SeedGenerator(0)

    def draw(*samples):
        return function(*samples, seed=seed)

    first, second = draw_in_pipeline(draw, case, mode, count=2)
    native = keras.ops.convert_to_numpy(_testing.call_eagerly(draw, case.samples))

    assert (first.shape, first.dtype) == (native.shape, native.dtype)
    assert not np.array_equal(first, second)
    # Two samples of 4,000 from one distribution pass but for once in 100,000.
    assert distribution_distance(first, native) < 0.04


@sweep(DRAWING_CASES, ["draw-unknown"], ["draw-static"])
def test_random_layer_draws_anew_for_each_element(case, mode):
    _, call = make_layer(case)

    outputs = draw_in_pipeline(call, case, mode, count=12)
    with pinned_draws():
        native = keras.ops.convert_to_numpy(_testing.call_eagerly(call, case.samples))

    assert {(x.shape, x.dtype) for x in outputs} == {(native.shape, native.dtype)}
    assert np.isfinite(outputs).all()
    assert len({x.tobytes() for x in outputs}) > 1
