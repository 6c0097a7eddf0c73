"""Every kind of data, with the import beside plain Keras on the TensorFlow backend.

The two cannot share a process, so each has one, and they take turns. This module
does not import the package. TensorFlow has its default settings in both.
"""

import dataclasses
import functools
import time
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

BATCH_SIZE = 32
_WORDS = [f"w{number}" for number in range(5000)]
_random = np.random.default_rng(0)


@dataclasses.dataclass(frozen=True)
class Kind:
    #: Gives one sample for a size.
    sample: Callable
    #: Gives the function to map, which takes a sample or a batch.
    make: Callable
    small: int
    large: int
    #: The length of its first axis differs from sample to sample.
    varies: bool = False


def _floats(*shape):
    return _random.normal(size=shape).astype("float32")


def _ids(*shape):
    return _random.integers(1, len(_WORDS), shape)


def _pixels(*shape):
    return _random.integers(0, 256, shape, "uint8")


def _on_batches(function, rank):
    """Lets a function of batches take one sample, which has `rank` axes."""
    return lambda x: function(x) if x.shape.rank > rank else function(x[None])[0]


def text(size):
    return layers.TextVectorization(vocabulary=_WORDS, output_sequence_length=size)


def _row(size):
    return {"city": np.take(_WORDS, _ids(1)), "user": _ids(1), "numbers": _floats(size)}


def tables(size):
    city = layers.StringLookup(vocabulary=_WORDS[:50], output_mode="one_hot")
    user = layers.Hashing(64, output_mode="one_hot")
    bins = layers.Discretization([-1.0, 0.0, 1.0])
    normalize = layers.Normalization(mean=_floats(size), variance=_floats(size) ** 2)

    normalize.build((None, size))  # Plain Keras would keep a graph tensor.

    def encode(row):
        numbers = normalize(ops.log1p(ops.abs(row["numbers"])))
        return city(row["city"]), user(row["user"]), bins(row["numbers"]), numbers

    return encode


def audio(size):
    return layers.MelSpectrogram(512, 160, 400, sampling_rate=16000, num_mel_bins=80)


def time_series(size):
    def standardise(x):
        x = x * keras.random.uniform((), 0.8, 1.2, seed=seed)
        x = x + keras.random.normal(ops.shape(x), stddev=0.05, seed=seed)
        x = (x - ops.mean(x, -2, keepdims=True)) / (ops.std(x, -2, keepdims=True) + 1)
        return ops.clip(x[..., 1:, :] - x[..., :-1, :], -3, 3)

    seed = keras.random.SeedGenerator(0)
    return standardise


def ragged(size):
    lookup = layers.IntegerLookup(vocabulary=list(range(1, 2000)))
    return lambda ids: ops.minimum(lookup(ids), 1000)


def embeddings(size):
    embed = layers.Embedding(len(_WORDS), 64)
    embed.build()
    return lambda ids: ops.mean(embed(ids), axis=-2)


def frozen_model(size):
    stack = [layers.Conv2D(n, 3, 2, activation="relu") for n in (16, 32, 64)]
    stack = [layers.Rescaling(1 / 255), *stack, layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((size, size, 3)), *stack], trainable=False)
    return _on_batches(model, 3)


def tiny_images(size):
    steps = layers.RandomFlip("horizontal"), layers.RandomTranslation(0.1, 0.1)
    steps += layers.RandomBrightness(0.2), layers.Rescaling(1 / 255)
    return lambda x: functools.reduce(lambda x, step: step(x), steps, x)


def padded_photos(size):
    return layers.Resizing(224, 224, pad_to_aspect_ratio=True)


KINDS = {
    "text": Kind(lambda n: " ".join(np.take(_WORDS, _ids(n))), text, 12, 400),
    "tables": Kind(_row, tables, 8, 512),
    "audio": Kind(_floats, audio, 8000, 80_000, varies=True),
    "time series": Kind(lambda n: _floats(n, 8), time_series, 48, 4096),
    "ragged": Kind(_ids, ragged, 12, 1000, varies=True),
    "embeddings": Kind(_ids, embeddings, 16, 512),
    "frozen model": Kind(lambda n: _pixels(n, n, 3), frozen_model, 32, 96),
    "tiny images": Kind(lambda n: _pixels(n, n, 3), tiny_images, 16, 48),
    "padded photos": Kind(lambda n: _pixels(n, 400, 3), padded_photos, 120, 600, True),
}


def names():
    return list(KINDS)


@functools.cache
def _dataset(name, is_large, is_batched):
    kind = KINDS[name]
    size = kind.large if is_large else kind.small
    samples = [kind.sample(size) for _ in range(2 * BATCH_SIZE)]
    columns = tf.nest.map_structure(lambda *x: np.stack(x), *samples)
    dataset = tf.data.Dataset.from_tensor_slices(columns)
    if kind.varies:
        dataset = dataset.enumerate().map(lambda n, x: x[: size - n * size // 128])
    if name == "padded photos":  # As from a decoder.
        dataset = dataset.map(lambda x: x[:, : tf.shape(x)[0] // 4 + 250])
    if is_batched:
        join = "ragged_batch" if name == "ragged" else "padded_batch"
        dataset = getattr(dataset, join if kind.varies else "batch")(BATCH_SIZE)
    return dataset.cache(), kind.make(size)


@functools.cache
def _epoch(name, is_large, is_batched, repeats):
    dataset, function = _dataset(name, is_large, is_batched)
    dataset = dataset.repeat(repeats).map(function, tf.data.AUTOTUNE)
    # Python's `next` must not be what is timed.
    return dataset if is_batched else dataset.shard(BATCH_SIZE, 0)


def seconds_per_epoch(*case):
    """CPU time, from making the iterator to its end."""
    dataset = _epoch(*case)
    start = time.process_time()
    for _ in dataset:
        pass
    return time.process_time() - start
