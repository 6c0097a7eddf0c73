"""Ragged batches, and their reference: the eager call on each row by itself."""

import keras
import numpy as np
import tensorflow as tf
from helpers import Dataset, to_numpy

LENGTHS = (9, 0, 12)


def floats(*inner, lengths=LENGTHS):
    generator = np.random.default_rng(0)
    return [generator.uniform(0.1, 0.9, (n, *inner)).astype("f4") for n in lengths]


def ids(*inner, lengths=LENGTHS):
    generator = np.random.default_rng(0)
    return [generator.integers(0, 4, (n, *inner), "int32") for n in lengths]


def batch_of(rows):
    return tf.RaggedTensor.from_row_lengths(np.concatenate(rows), list(map(len, rows)))


def on_batch(fn, rows):
    fn = tf.autograph.experimental.do_not_convert(fn)
    return next(iter(Dataset.from_tensors(batch_of(rows)).map(fn)))


def assert_like_each_row(fn, rows, empty=None):
    """`empty` is the value for an empty row, if the eager call has none."""
    outputs = on_batch(lambda x: tuple(tf.nest.flatten(fn(x))), rows)
    for index, row in enumerate(rows):
        actual = [y[index] for y in outputs]
        actual = [y.to_tensor() if hasattr(y, "to_tensor") else y for y in actual]
        if empty is not None and not len(row):
            for y, whole in zip(actual, outputs, strict=True):
                if isinstance(whole, tf.RaggedTensor):
                    assert y.numpy().size == 0
                else:
                    np.testing.assert_array_equal(y, empty)
            continue
        expected = to_numpy(tf.nest.flatten(fn(keras.ops.convert_to_tensor(row[None]))))
        for y, (wanted,) in zip(actual, expected, strict=True):
            assert y.shape == wanted.shape or y.numpy().size == wanted.size == 0
            if wanted.size:
                np.testing.assert_allclose(y, wanted, rtol=1e-3, atol=1e-4)
