"""Ways to read a pipeline."""

import tensorflow as tf


def first(dataset):
    return next(iter(dataset)).numpy()


def unbuffered(dataset):
    """It makes no element before that is asked for."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def _as_argument(iterator):
    fetch = tf.function(lambda iterator: next(iterator))
    return lambda: fetch(iterator)


#: Each takes an iterator, and gives a function that fetches its next element.
READERS = {
    "next": lambda it: lambda: next(it),
    "optional": lambda it: lambda: it.get_next_as_optional().get_value(),
    "captured": lambda it: tf.function(lambda: next(it)),
    "argument": _as_argument,
}
