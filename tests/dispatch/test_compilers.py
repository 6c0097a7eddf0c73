"""A trace in one thread does not disturb `torch.compile` in another."""

import contextlib
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, mapped, only_on, to_numpy
from keras import layers, ops
from numpy.testing import assert_allclose

pytestmark = only_on("torch")


@contextlib.contextmanager
def another_thread_tracing():
    begun, may_end = threading.Event(), threading.Event()

    @tf.autograph.experimental.do_not_convert
    def wait(x):
        begun.set()
        may_end.wait()
        return ops.add(x, 1)

    thread = threading.Thread(target=Dataset.range(1).map, args=(wait,))
    thread.start()
    try:
        assert begun.wait(60)
        yield
    finally:
        may_end.set()
        thread.join()


@pytest.mark.parametrize("compiles_during_a_trace", [False, True])
def test_nothing_is_compiled_again(compiles_during_a_trace):
    import torch

    torch.compiler.reset()
    inputs, graphs = keras.Input((4,)), []
    model = keras.Model(inputs, ops.exp(layers.Dense(2)(inputs)))
    x = np.ones((3, 4), "float32")
    expected = to_numpy(model(x))
    compiled = torch.compile(
        lambda x: model(x), backend=lambda graph, _: graphs.append(graph) or graph
    )

    def run(during_a_trace):
        with another_thread_tracing() if during_a_trace else contextlib.nullcontext():
            assert_allclose(to_numpy(compiled(torch.tensor(x))), expected, rtol=1e-6)
        return len(graphs)

    count = run(compiles_during_a_trace)
    assert run(True) == run(False) == count > 0
    assert_allclose(mapped(model, x), expected, rtol=1e-5)
