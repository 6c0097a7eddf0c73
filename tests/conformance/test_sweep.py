"""Runs every case, in every mode, through the check of `assert_matches_eager`."""

import re
import subprocess
import sys
import zlib
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_tfdata_patch import _testing

from . import exceptions
from .cases import FUNCTIONS, LAYERS, floats
from .layer_cases import ANNOTATED_CASES, DRAWING_CASES, LAYER_CASES
from .op_cases import DRAW_CASES, OP_CASES
from .pinning import pinned_draws
from .plain import ANNOTATED_MODES, LAYER_MODES, OP_MODES, as_node

# AutoGraph would spend longer on the tables' lambdas than the checks take.
unconverted = tf.autograph.experimental.do_not_convert

# JAX compiles each primitive of the eager call, and these have dozens.
COSTLY_ON_JAX = re.compile(
    "ctc_|stft|Spectrogram|_transform|_translate|attention|Attention|LSTM|GRU|RNN|Bidir"
    "|Mix|Mosaic|Augment|Equalization|Erasing|Perspective|[aA]daptive|beta|gamma|binom"
)


def is_quick(case, rank):
    """Whether a case runs by default in its first mode, or its second, and so on."""
    backend = keras.config.backend()
    if case.variant or backend == "tensorflow":
        return False
    lot = zlib.crc32(case.name.encode())
    if backend == "jax":
        return rank == 0 and lot % 4 == 0 and not COSTLY_ON_JAX.search(case.name)
    return rank == 0 or (rank == 1 and lot % 8 == 0)


def sweep(cases, modes):
    """Parametrizes a test by case and by mode, such as "node-static"."""
    return pytest.mark.parametrize(
        ("case", "mode"),
        [
            pytest.param(
                case,
                mode,
                id=f"{case.id}-{mode}",
                marks=exceptions.marks(case, mode)
                + [pytest.mark.slow] * (not is_quick(case, rank)),
            )
            for case in cases
            for rank, mode in enumerate(modes)
            if not exceptions.is_not_in_keras(case, mode)
        ],
    )


def check(function, samples, mode):
    static = mode.endswith("static")
    if mode.startswith("node"):
        function = as_node(function, samples, static)
    wrapped = unconverted(lambda *samples: function(*samples))
    _testing.check(wrapped, samples, static, exact_dtypes=True)


def make_layer(case):
    """The case's layer, and a function that calls it."""
    keras.utils.set_random_seed(0)
    layer = case.make()
    return layer, case.function(layer)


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


@pytest.mark.slow
def test_keras_without_the_import_fails_where_the_sweep_says_so():
    command = [sys.executable, "-m", "tests.conformance.plain"]
    root = Path(__file__).parents[2]
    run = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, ""), run.stderr


@sweep(OP_CASES, OP_MODES)
def test_op(case, mode):
    with pinned_draws(case.draws):
        check(case.function(), case.samples, mode)


@sweep(LAYER_CASES, LAYER_MODES)
def test_layer(case, mode):
    layer, call = make_layer(case)
    with pinned_draws(case.draws):
        if mode.startswith("call"):
            _testing.call_eagerly(call, case.samples)
            # Biases of zero and scales of one would hide a weight that is ignored.
            for index, weight in enumerate(layer.weights):
                weight.assign(floats(*weight.shape, low=0.1, high=0.9, seed=index))
        check(call, case.samples, mode)


@sweep(ANNOTATED_CASES, ANNOTATED_MODES)
def test_image_layer_with_annotations(case, mode):
    _, call = make_layer(case)
    with pinned_draws():
        check(call, case.samples, mode)


@sweep(DRAW_CASES, ["call-unknown", "call-static"])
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


@sweep(DRAWING_CASES, ["draw-unknown", "draw-static"])
def test_random_layer_draws_anew_for_each_element(case, mode):
    _, call = make_layer(case)

    outputs = draw_in_pipeline(call, case, mode, count=12)
    with pinned_draws():
        native = keras.ops.convert_to_numpy(_testing.call_eagerly(call, case.samples))

    assert {(x.shape, x.dtype) for x in outputs} == {(native.shape, native.dtype)}
    assert np.isfinite(outputs).all()
    assert len({x.tobytes() for x in outputs}) > 1
