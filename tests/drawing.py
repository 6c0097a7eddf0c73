"""Small pipelines that draw, and ways to look at their draws."""

import contextlib
import itertools
import warnings

import keras
import tensorflow as tf
from helpers import Dataset
from tensorflow.python.framework.config import disable_op_determinism


def drawer(seed=1):
    """A function for `map`, with a new generator. Its draws do not collide."""
    generator = keras.random.SeedGenerator(seed)
    return lambda *_: keras.random.uniform((3,), seed=generator)


def noise(size=3, seed=1):
    return Dataset.range(size).map(drawer(seed))


def draws(source, count=None):
    """The first elements of a dataset or an iterator, as tuples."""
    elements = itertools.islice(source, count)
    flat = (tf.nest.flatten(element) for element in elements)
    return [tuple(n for x in xs for n in x.numpy().ravel().tolist()) for xs in flat]


def are_distinct(*lists):
    joined = list(itertools.chain(*lists))
    return len(set(joined)) == len(joined) > 1


def with_options(dataset, **settings):
    options = tf.data.Options()
    for name, value in settings.items():
        *groups, field = name.split("__")
        setattr(getattr(options, groups[0]) if groups else options, field, value)
    return dataset.with_options(options)


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@contextlib.contextmanager
def op_determinism():
    tf.random.set_seed(0)
    tf.config.experimental.enable_op_determinism()
    try:
        yield
    finally:
        disable_op_determinism()
        tf.random.set_seed(None)
