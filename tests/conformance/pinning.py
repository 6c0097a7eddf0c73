"""Replaces Keras's draws with a fixed pattern that every backend computes alike."""

import contextlib
import functools
import importlib
import math
from unittest import mock

import keras
from keras import ops


def _fractions(shape):
    """Well-spread values in (0, 1), which float32 holds exactly."""
    shape = [shape[axis] for axis in range(len(shape))]
    steps = ops.mod(ops.arange(math.prod(shape), dtype="int32") * 37 + 19, 64)
    return ops.reshape((ops.cast(steps, "float32") + 0.5) / 64, shape)


def uniform(shape, minval=0.0, maxval=1.0, dtype=None, seed=None):
    low, high = ops.cast(minval, "float32"), ops.cast(maxval, "float32")
    return ops.cast(low + _fractions(shape) * (high - low), dtype or "float32")


def normal(shape, mean=0.0, stddev=1.0, dtype=None, seed=None):
    """The same along a fourth axis, so that fields drawn apart or at once agree."""
    if "float" not in keras.backend.standardize_dtype(dtype):
        raise TypeError(f"No backend draws normals as {dtype}.")
    shape = [shape[axis] for axis in range(len(shape))]
    field = uniform(
        shape[:3] + [1] * len(shape[3:]), mean - stddev, mean + stddev, dtype
    )
    return ops.broadcast_to(field, shape)


def randint(shape, minval, maxval, dtype="int32", seed=None):
    return ops.cast(ops.floor(uniform(shape, minval, maxval)), dtype)


def beta(shape, alpha, beta, dtype=None, seed=None):
    return uniform(shape, dtype=dtype)


def gamma(shape, alpha, dtype=None, seed=None):
    return uniform(shape, dtype=dtype)


def shuffle(x, axis=0, seed=None):
    return ops.roll(x, 1, axis)


def dropout(inputs, rate, noise_shape=None, seed=None):
    sizes = ops.shape(inputs)
    shape = [sizes[i] if n is None else n for i, n in enumerate(noise_shape or sizes)]
    return ops.where(_fractions(shape) < rate, 0.0, inputs / (1 - rate))


def _framework_normals():
    """`elastic_transform` draws with these, behind the back of `keras.random`."""
    yield mock.patch(
        "tensorflow.random.stateless_normal",
        lambda shape, *_, **kw: normal(shape, dtype=kw.get("dtype")),
    )
    if keras.config.backend() == "jax":
        yield mock.patch(
            "jax.random.normal", lambda _, shape, dtype: normal(shape, dtype=dtype)
        )
    if keras.config.backend() == "torch":
        yield mock.patch(
            "torch.normal", lambda *_, size, dtype, **__: normal(size, dtype=dtype)
        )


@contextlib.contextmanager
def pinned_draws(wanted=True):
    if not wanted:
        yield
        return
    with contextlib.ExitStack() as stack:
        for backend in {keras.config.backend(), "tensorflow"}:
            module = importlib.import_module(f"keras.src.backend.{backend}.random")
            for function in uniform, normal, randint, beta, gamma, shuffle, dropout:
                stack.enter_context(_replacing(module, function))
        for patch in _framework_normals():
            stack.enter_context(patch)
        yield


def _replacing(module, function):
    @functools.wraps(getattr(module, function.__name__))
    def replacement(*args, **kwargs):
        return function(*args, **kwargs)

    return mock.patch.object(module, function.__name__, replacement)
