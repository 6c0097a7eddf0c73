"""Images as a decoder gives them to a pipeline function."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, to_numpy

each_format = pytest.mark.parametrize(
    "data_format",
    [
        "channels_last",
        pytest.param("channels_first", marks=pytest.mark.slow),
    ],
)


def photo(height, width, channels=3, dtype="uint8"):
    """Smooth but nowhere flat, so that a shift shows and a rounding does not."""
    rng = np.random.default_rng([height, width])
    y, x, c = np.indices((height, width, channels))
    wave = np.sin(y / 3 + c) * np.cos(x / 4 - c) * 0.4 + 0.5
    wave += rng.uniform(0, 0.04, wave.shape)
    return (wave * np.iinfo(dtype).max).astype(dtype)


def decode(png, channels=3, data_format="channels_last", dtype="uint8"):
    """With `channels=0`, not even their number is known."""
    image = tf.io.decode_png(png, channels, dtype)
    return tf.transpose(image, [2, 0, 1]) if data_format == "channels_first" else image


def files(*images):
    return Dataset.from_tensor_slices([tf.io.encode_png(x).numpy() for x in images])


def decoded(*images, **options):
    return files(*images).map(lambda png: decode(png, **options))


def laid_out(image, data_format):
    return np.moveaxis(image, -1, -3) if data_format == "channels_first" else image


def eagerly(fn, *arrays):
    return to_numpy(fn(*keras.tree.map_structure(keras.ops.convert_to_tensor, arrays)))


def row(batch, index):
    """One row of a dense or ragged batch, as a batch of one."""

    def take(x):
        x = x[index]
        return (x.to_tensor() if isinstance(x, tf.RaggedTensor) else x).numpy()[None]

    return tf.nest.map_structure(take, batch)
