"""Elements per second of each workload, for each way of running it."""

import dataclasses
import itertools
import os
import time
from collections.abc import Callable

import grain
import keras
import numpy as np
import tensorflow as tf
from workloads import crops, photometric_keras, photometric_tf

from keras_tfdata_patch import jit_compile

THREADS = os.cpu_count()
BASELINE = "hand-written"
LIMIT = "cast only"


def through_numpy(transform, sample):
    def native(element):
        if not isinstance(element, bytes):
            element = keras.ops.convert_to_tensor(element)
        return keras.ops.convert_to_numpy(transform(element))

    native(sample)  # Keras's layers must be built before threads share them.
    return native


def in_numpy_function(transform, sample):
    native = through_numpy(transform, sample)
    return lambda element: tf.numpy_function(native, [element], tf.float32)


def cast_only(element):
    if element.dtype == tf.string:
        element = tf.io.decode_jpeg(element, channels=3)
    return tf.cast(element, tf.float32)


def in_tf_data(transform, element, fetch):
    dataset = tf.data.Dataset.from_tensors(element).repeat().map(transform, THREADS)
    options = tf.data.Options()
    options.autotune.enabled = False  # It would prefetch while others are timed.
    return iter((dataset.batch(fetch) if fetch > 1 else dataset).with_options(options))


def in_grain(transform, element, fetch):
    native = through_numpy(transform, element)
    dataset = grain.MapDataset.source([element]).repeat().map(native)
    dataset = dataset.to_iter_dataset(grain.ReadOptions(THREADS, THREADS))
    return iter(dataset.batch(fetch) if fetch > 1 else dataset)


@dataclasses.dataclass(frozen=True)
class Contender:
    #: Makes the transform from a workload and a spread.
    make: Callable
    loader: Callable = in_tf_data

    def start(self, workload, spread, element):
        return self.loader(self.make(workload, spread), element, workload.fetch)


CONTENDERS = {
    "plain": Contender(lambda w, spread: w.in_keras(spread)),
    "jit_compile": Contender(lambda w, spread: jit_compile(w.in_keras(spread))),
    BASELINE: Contender(lambda w, spread: w.in_tf(spread)),
    "hand-written, XLA": Contender(
        lambda w, spread: tf.function(w.in_tf(spread), jit_compile=True)
    ),
    "numpy_function": Contender(
        lambda w, s: in_numpy_function(w.in_keras(s), w.element)
    ),
    "Grain": Contender(lambda w, spread: w.in_keras(spread), in_grain),
    LIMIT: Contender(lambda w, spread: cast_only),
}


def agreeing_contenders(workload):
    """The names of those that can run `workload`. Raises if one is wrong."""
    element = workload.invariant_element
    element = workload.element if element is None else element
    expected = np.asarray(next(CONTENDERS[BASELINE].start(workload, 0.0, element)))
    for name, contender in CONTENDERS.items():
        try:
            actual = np.asarray(next(contender.start(workload, 0.0, element)))
        except tf.errors.InvalidArgumentError:
            if name != "hand-written, XLA":
                raise
            continue  # XLA has no kernel for one of the ops.
        if name != LIMIT:
            message = f"{name} disagrees on {workload.name}"
            np.testing.assert_allclose(actual, expected, atol=2e-3, err_msg=message)
        yield name


def rate(iterator, seconds):
    for _ in range(THREADS + 1):
        next(iterator)  # These were made while another contender was timed.
    start = time.perf_counter()
    for count in itertools.count(1):
        next(iterator)
        if (elapsed := time.perf_counter() - start) > seconds:
            return count / elapsed


def interleaved(measures, rounds):
    """Runs each of `measures` once a round, after one round to warm up."""
    results = {name: [] for name in measures}
    for _ in range(rounds + 1):
        for name, measure in measures.items():
            results[name].append(measure())
            time.sleep(0.05)  # Its threads are still filling their buffer.
    return {name: values[1:] for name, values in results.items()}


def measure(workload, rounds, seconds):
    def timer(name):
        iterator = CONTENDERS[name].start(workload, 1.0, workload.element)
        return lambda: rate(iterator, seconds) * workload.fetch

    return interleaved({n: timer(n) for n in agreeing_contenders(workload)}, rounds)


def measure_fit(rounds, steps):
    """Batches per second of a `fit` whose model costs less than its input."""
    images = crops(16, 224)
    samples = tf.data.Dataset.from_tensor_slices((images, np.arange(16) % 10))
    batches = samples.repeat(steps).batch(16)
    model = keras.Sequential(
        [
            keras.Input(images.shape[1:]),
            keras.layers.Conv2D(8, 1, strides=16, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")

    def timer(transform):
        def augment(x, y):
            return tf.ensure_shape(transform(x), x.shape), y

        dataset = batches.map(augment, THREADS).prefetch(2)

        def fit():
            start = time.perf_counter()
            model.fit(dataset, shuffle=False, verbose=0)
            return steps / (time.perf_counter() - start)

        return fit

    transforms = {
        "plain": photometric_keras(1.0),
        "jit_compile": jit_compile(photometric_keras(1.0)),
        BASELINE: photometric_tf(1.0),
        "hand-written, XLA": tf.function(photometric_tf(1.0), jit_compile=True),
        "numpy_function": in_numpy_function(photometric_keras(1.0), images),
        LIMIT: cast_only,
    }
    return interleaved({name: timer(fn) for name, fn in transforms.items()}, rounds)
