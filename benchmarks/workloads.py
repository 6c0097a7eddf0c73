"""Each transform twice: in Keras, and as one would write it in `tf.*`.

A factory takes `spread`, which scales the random ranges. At 0 every draw has
one possible value, so that the contenders' outputs can be compared exactly.
"""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import photos
import tensorflow as tf
from keras import layers, ops
from photos import MEAN, STD


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    element: np.ndarray
    in_keras: Callable[[float], Callable]
    in_tf: Callable[[float], Callable]
    #: An element on which flips and crops change nothing, for the exact check.
    invariant_element: np.ndarray | None = None
    #: Elements to fetch at a time, where Python's `next` would be the limit.
    count: int = 1

    in_albumentations = None
    needs_optimizer = False
    warm_up = 1

    def dataset(self, make, threads, is_fixed=False):
        element = self.element
        if is_fixed and self.invariant_element is not None:
            element = self.invariant_element
        dataset = tf.data.Dataset.from_tensors(element).repeat()
        dataset = dataset.map(make(0.0 if is_fixed else 1.0), threads)
        return dataset.batch(self.count) if self.count > 1 else dataset

    def check(self, dataset_of, *ways):
        """Raises unless the ways agree, with the random ranges closed."""
        first, second = (next(iter(dataset_of(way, is_fixed=True))) for way in ways)
        np.testing.assert_allclose(first, second, atol=2e-3, err_msg=self.name)


def photometric_keras(spread):
    def transform(images):
        shape = (ops.shape(images)[0], 1, 1, 1)
        x = ops.cast(images, "float32")
        x = x + keras.random.uniform(shape, 8 - 32 * spread, 8 + 32 * spread)
        mean = ops.mean(x, axis=(1, 2), keepdims=True)
        gain = keras.random.uniform(shape, 1.1 - 0.3 * spread, 1.1 + 0.3 * spread)
        x = ops.clip((x - mean) * gain + mean, 0, 255)
        x = ops.where(x > 127.5, 255 - x, x)
        return ops.divide(ops.subtract(x / 255, MEAN), STD)

    return transform


def photometric_tf(spread):
    def transform(images):
        shape = (tf.shape(images)[0], 1, 1, 1)
        x = tf.cast(images, tf.float32)
        x = x + tf.random.uniform(shape, 8 - 32 * spread, 8 + 32 * spread)
        mean = tf.reduce_mean(x, axis=(1, 2), keepdims=True)
        gain = tf.random.uniform(shape, 1.1 - 0.3 * spread, 1.1 + 0.3 * spread)
        x = tf.clip_by_value((x - mean) * gain + mean, 0, 255)
        x = tf.where(x > 127.5, 255 - x, x)
        return (x / 255 - MEAN) / STD

    return transform


def trilinear_keras(spread):
    def transform(volume):
        for axis in range(3):
            size = volume.shape[axis]
            points = ops.linspace(0.0, size - 1.0, 64, dtype="float32")
            low = ops.cast(ops.floor(points), "int32")
            high = ops.minimum(low + 1, size - 1)
            weight = points - ops.floor(points)
            weight = ops.reshape(weight, [-1] + [1] * (3 - axis))
            below, above = ops.take(volume, low, axis), ops.take(volume, high, axis)
            volume = below * (1 - weight) + above * weight
        return volume

    return transform


def trilinear_tf(spread):
    def transform(volume):
        for axis in range(3):
            size = volume.shape[axis]
            points = tf.linspace(0.0, size - 1.0, 64)
            low = tf.cast(tf.floor(points), tf.int32)
            high = tf.minimum(low + 1, size - 1)
            weight = tf.reshape(points - tf.floor(points), [-1] + [1] * (3 - axis))
            below, above = (tf.gather(volume, i, axis=axis) for i in (low, high))
            volume = below * (1 - weight) + above * weight
        return volume

    return transform


def signal_keras(spread):
    def transform(signals):
        batch, length, channels = ops.shape(signals)
        knots = keras.random.normal((batch, 1, 50, channels), 0.5, spread)
        drift = ops.image.resize(knots, (1, length), interpolation="bicubic")
        x = signals + ops.squeeze(drift, 1)
        x = x - ops.mean(x, axis=1, keepdims=True)
        return x / ops.sqrt(ops.mean(x * x, axis=1, keepdims=True) + 1e-6)

    return transform


def signal_tf(spread):
    def transform(signals):
        batch, length, channels = signals.shape
        knots = tf.random.normal((batch, 1, 50, channels), 0.5, spread)
        drift = tf.image.resize(knots, (1, length), method="bicubic")
        x = signals + tf.squeeze(drift, 1)
        x = x - tf.reduce_mean(x, axis=1, keepdims=True)
        return x / tf.sqrt(tf.reduce_mean(x * x, axis=1, keepdims=True) + 1e-6)

    return transform


def rows_keras(spread):
    def transform(row):
        noise = keras.random.normal(ops.shape(row), stddev=0.1 * spread)
        return ops.clip(ops.log(row) + noise, -1.0, 1.0)

    return transform


def rows_tf(spread):
    def transform(row):
        noise = tf.random.normal(row.shape, stddev=0.1 * spread)
        return tf.clip_by_value(tf.math.log(row) + noise, -1.0, 1.0)

    return transform


def sequential_keras(spread):
    model = keras.Sequential(
        [
            layers.RandomFlip("horizontal"),
            layers.RandomCrop(224, 224),
            layers.RandomBrightness((0.05 - 0.2 * spread, 0.05 + 0.2 * spread)),
            layers.RandomContrast(0.2 * spread),
            layers.Rescaling(1 / 255),
        ]
    )
    return lambda images: model(images, training=True)


def sequential_tf(spread):
    def transform(images):
        batch = tf.shape(images)[0]
        x = tf.image.random_flip_left_right(tf.cast(images, tf.float32))
        x = tf.image.random_crop(x, (batch, 224, 224, 3))
        shift = tf.random.uniform((batch, 1, 1, 1), -0.2 * spread, 0.2 * spread)
        x = tf.clip_by_value(x + (shift + 0.05) * 255, 0, 255)
        gain = tf.random.uniform((batch, 1, 1, 1), 1 - 0.2 * spread, 1 + 0.2 * spread)
        mean = tf.reduce_mean(x, axis=(1, 2), keepdims=True)
        return tf.clip_by_value((x - mean) * gain + mean, 0, 255) / 255

    return transform


def _mel_matrix():
    return tf.signal.linear_to_mel_weight_matrix(80, 257, 16000, 20, 7600).numpy()


def log_mel_keras(spread):
    matrix = _mel_matrix()

    def band(batch, length, widest):
        width = keras.random.uniform((batch, 1)) * (widest * spread)
        start = keras.random.uniform((batch, 1)) * (length - width)
        places = ops.arange(length, dtype="float32")
        return (places >= start) & (places < start + width)

    def transform(waves):
        real, imaginary = ops.stft(waves, 512, 160, 512, center=False)
        x = ops.log(ops.matmul(real * real + imaginary * imaginary, matrix) + 1e-6)
        batch, frames, bins = x.shape
        hidden = band(batch, frames, 40)[:, :, None] | band(batch, bins, 27)[:, None]
        return ops.where(hidden, 0.0, x)

    return transform


def log_mel_tf(spread):
    matrix = _mel_matrix()

    def band(batch, length, widest):
        width = tf.random.uniform((batch, 1)) * (widest * spread)
        start = tf.random.uniform((batch, 1)) * (length - width)
        places = tf.range(length, dtype=tf.float32)
        return (places >= start) & (places < start + width)

    def transform(waves):
        power = tf.square(tf.abs(tf.signal.stft(waves, 512, 160, 512)))
        x = tf.math.log(tf.matmul(power, matrix) + 1e-6)
        batch, frames, bins = x.shape
        hidden = band(batch, frames, 40)[:, :, None] | band(batch, bins, 27)[:, None]
        return tf.where(hidden, 0.0, x)

    return transform


def volume_keras(spread):
    def transform(volume):
        start = keras.random.randint((3,), 0, 1 + int(32 * spread))
        x = ops.slice(volume, [*ops.unstack(start), 0], (96, 96, 96, 1))
        for axis in range(3):
            x = ops.where(keras.random.uniform(()) < spread / 2, ops.flip(x, axis), x)
        x = (ops.clip(x, 0.5, 2.5) - 0.5) / 2
        x = ops.power(x, keras.random.uniform((), 1.1 - spread / 2, 1.1 + spread / 2))
        return x + keras.random.normal(x.shape, stddev=0.05 * spread)

    return transform


def volume_tf(spread):
    def transform(volume):
        start = tf.random.uniform((3,), 0, 1 + int(32 * spread), tf.int32)
        x = tf.slice(volume, [*tf.unstack(start), 0], (96, 96, 96, 1))
        x = tf.reverse(x, tf.where(tf.random.uniform((3,)) < spread / 2)[:, 0])
        x = (tf.clip_by_value(x, 0.5, 2.5) - 0.5) / 2
        x = tf.pow(x, tf.random.uniform((), 1.1 - spread / 2, 1.1 + spread / 2))
        return x + tf.random.normal((96, 96, 96, 1), stddev=0.05 * spread)

    return transform


def _small_cnn():
    def convolution(filters):
        start = keras.initializers.HeNormal(seed=filters)
        return layers.Conv2D(filters, 3, 2, activation="relu", kernel_initializer=start)

    stack = [layers.Rescaling(1 / 255), *map(convolution, (16, 32, 64))]
    pool = layers.GlobalAveragePooling2D()
    return keras.Sequential([keras.Input((64, 64, 3)), *stack, pool], trainable=False)


def cnn_keras(spread):
    return _small_cnn()


def cnn_tf(spread):
    weights = [tf.Variable(weight) for weight in _small_cnn().get_weights()]

    def transform(images):
        x = tf.cast(images, tf.float32) / 255
        for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
            x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 2, "VALID"), bias))
        return tf.reduce_mean(x, axis=(1, 2))

    return transform


def _floats(*shape):
    return np.random.default_rng(0).uniform(0.2, 3, shape).astype("float32")


def _mirrored(images):
    half = images[:, :, : images.shape[2] // 2]
    return np.concatenate([half, half[:, :, ::-1]], axis=2)


WORKLOADS = (
    Workload("photometric", photos.crops(16, 224), photometric_keras, photometric_tf),
    Workload("trilinear", _floats(96, 96, 96, 1), trilinear_keras, trilinear_tf),
    Workload("signal", _floats(32, 2500, 2), signal_keras, signal_tf),
    Workload("rows", _floats(32), rows_keras, rows_tf, count=256),
    Workload(
        "sequential",
        photos.crops(16, 256),
        sequential_keras,
        sequential_tf,
        invariant_element=_mirrored(photos.crops(16, 224)),
    ),
    Workload("log-mel", _floats(16, 64000) - 1.6, log_mel_keras, log_mel_tf),
    Workload("volume", _floats(128, 128, 128, 1), volume_keras, volume_tf),
    Workload("cnn", photos.crops(32, 64), cnn_keras, cnn_tf),
)
