"""`tensorflow_scope` and `native_scope`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, collect, count_distinct, foreign_only, mapped
from keras import ops

from keras_tfdata_patch import native_scope, tensorflow_scope

pytestmark = pytest.mark.core
NATIVE_TENSOR = type(ops.ones(1))


def test_scopes_nest():
    with tensorflow_scope():
        with native_scope():
            inner = keras.config.backend(), type(ops.ones(1))
        outer = keras.config.backend(), tf.is_tensor(ops.ones(1))
    assert (inner, outer) == ((NATIVE, NATIVE_TENSOR), ("tensorflow", True))


def test_scopes_decorate():
    @tensorflow_scope()
    def outer():
        return keras.config.backend(), native_scope()(keras.config.backend)()

    assert outer() == outer() == ("tensorflow", NATIVE)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, GeneratorExit])
def test_scopes_unwind_on_any_exception(error):
    with pytest.raises(error), tensorflow_scope(), native_scope(), tensorflow_scope():
        raise error
    assert (keras.config.backend(), type(ops.ones(1))) == (NATIVE, NATIVE_TENSOR)


def test_layers_run_eagerly_as_tensorflow_and_stay_native():
    with tensorflow_scope():
        model = keras.Sequential([keras.layers.Dense(2), keras.layers.Dropout(0.5)])
        outputs = model(np.ones((1, 3), "float32"))
        draws = [keras.random.normal(()).numpy() for _ in range(2)]
    assert tf.is_tensor(outputs) and draws[0] != draws[1]
    native = model(np.ones((1, 3), "float32"))
    np.testing.assert_allclose(outputs, ops.convert_to_numpy(native), atol=1e-6)


def test_tensorflow_scope_puts_constants_in_the_graph():
    @tensorflow_scope()
    def fn(x):
        assert tf.is_symbolic_tensor(ops.ones(1))
        return x

    assert mapped(fn, 1) == 1


@foreign_only
def test_native_scope_in_a_map_runs_built_in_layers_natively():
    def fn(x):
        with native_scope():
            doubled = keras.layers.Rescaling(2.0)(np.ones(1))
        assert type(doubled) is NATIVE_TENSOR
        return x * doubled

    assert mapped(fn, 3.0) == 6


def test_map_made_inside_native_scope_still_draws_per_element():
    with native_scope():
        dataset = Dataset.range(4).map(lambda _: keras.random.normal(()))
    assert count_distinct(collect(dataset)) == 4


def test_other_threads_stay_native():
    with tensorflow_scope(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(keras.config.backend).result() == NATIVE
        assert type(pool.submit(ops.ones, 1).result()) is NATIVE_TENSOR


def test_lookup_survives_the_end_of_a_trace_on_another_thread():
    from keras.src import backend

    inside, leave = threading.Event(), threading.Event()

    def pause(x):
        inside.set()
        leave.wait(60)
        return x

    with ThreadPoolExecutor(1) as pool:
        traced = pool.submit(Dataset.range(1).map, pause)
        assert inside.wait(60)
        look_up = type(backend).__getattribute__  # A lookup that is under way.
        leave.set()
        traced.result()
    assert look_up is not type(backend).__getattribute__
    assert look_up(backend, "Variable") is backend.Variable


def test_clear_session_inside_a_scope():
    with tensorflow_scope():
        keras.utils.clear_session(free_memory=False)
        assert tf.is_tensor(ops.ones(1))
    assert mapped(ops.square, 3) == 9


def test_backend_functions_can_still_be_mocked():
    with tensorflow_scope(), mock.patch("keras.src.backend.random.normal") as normal:
        with native_scope():
            assert keras.random.normal(()) is normal.return_value
    assert type(keras.random.normal(())) is NATIVE_TENSOR
