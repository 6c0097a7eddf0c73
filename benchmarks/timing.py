"""Times each case in each way of running it, side by side."""

import functools
import itertools
import os
import time
from unittest import mock

import cv2
import keras
import numpy as np
import tensorflow as tf
from image_layers import LAYERS
from per_sample import PER_SAMPLE
from recipes import RECIPES
from workloads import WORKLOADS

import keras_tfdata_patch  # noqa: F401

CASES = {case.name: case for case in (*RECIPES, *PER_SAMPLE, *LAYERS, *WORKLOADS)}
CORES = os.cpu_count()
OFF, PLAIN, BY_HAND, PEER = "off", "plain", "tf", "Albumentations"
ROUNDS = 5


def dataset_of(case, way, threads=None, **options):
    """`None` if the case cannot be run that way."""
    make = case.in_tf if way == BY_HAND else case.in_keras
    if make is None or (way == OFF and case.needs_optimizer):
        return None
    keras.utils.set_random_seed(0)
    switch = {"KERAS_TFDATA_PATCH_OPTIMIZE": "0" if way == OFF else "1"}
    with mock.patch.dict(os.environ, switch):
        return without_working_ahead(case.dataset(make, threads, **options))


def without_working_ahead(dataset):
    """It would do so while the others are timed."""
    settings = tf.data.Options()
    settings.autotune.enabled = False
    settings.experimental_optimization.inject_prefetch = False
    settings.experimental_optimization.map_parallelization = False
    return dataset.with_options(settings)


def one_thread():
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    cv2.setNumThreads(0)


def wait_until_idle():
    while True:
        start = time.process_time()
        time.sleep(0.02)
        if time.process_time() - start < 0.002:
            return


def seconds_per_step(step, seconds, clock=time.process_time):
    """A `map` before a `batch` works ahead, which the next way must not pay for."""
    settle = wait_until_idle if clock is time.process_time else lambda: None
    settle()
    start = clock()
    for count in itertools.count(1):
        step()
        if clock() - start > seconds:
            settle()
            return (clock() - start) / count


def stepper(case, way):
    """A function that makes one batch, or `None`."""
    if way != PEER:
        dataset = dataset_of(case, way)
        return None if dataset is None else functools.partial(next, iter(dataset))
    if case.in_albumentations is None:
        return None
    transform, rows = case.in_albumentations(), case.rows

    def stacked(*samples):
        return np.stack(samples)

    # A training loop needs one array for the batch, as `tf.data` makes.
    return lambda: tf.nest.map_structure(stacked, *map(transform, rows))


def cpu_milliseconds(name, ways, seconds):
    """For one sample on one thread, in each of `ways`."""
    case = CASES[name]
    one_thread()
    steps = {way: step for way in ways if (step := stepper(case, way))}
    first = {way: tf.nest.flatten(step()) for way, step in steps.items()}
    for got, want in zip(first[PLAIN], first.get(OFF, first[PLAIN]), strict=True):
        # A comparison or a cast can make a step of a change in rounding.
        differs = ~np.isclose(got, want, 1e-4, 1e-2, equal_nan=True)
        assert differs.mean() < 1e-3, f"the optimiser changed the result of {name}"
    case.check(functools.partial(dataset_of, case), BY_HAND, PLAIN)
    for way in steps.keys() - {OFF}:
        for _ in range(case.warm_up):
            steps[way]()
    seconds *= (5 if case.warm_up > 1 else 1) / ROUNDS
    rounds = [
        [seconds_per_step(step, seconds) for step in steps.values()]
        for _ in range(ROUNDS)
    ]
    # Where each batch does other work, a median would leave out the dear ones.
    typical = (np.mean if case.warm_up > 1 else np.median)(rounds, axis=0)
    return dict(zip(steps, typical / case.count * 1000, strict=True))


def seconds_to_first_batch(name):
    """From the constructors, and then from a second iterator."""
    start = time.process_time()
    dataset = dataset_of(CASES[name], PLAIN)
    times = [start]
    for _ in range(2):
        next(iter(dataset))
        times.append(time.process_time())
    return np.diff(times).tolist()


class _Samples:
    def __init__(self, case):
        self._rows, self._transform = case.rows, case.in_albumentations()

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self._transform(self._rows[index % len(self._rows)])


def _in_data_loader(case):
    import torch.utils.data

    cv2.setNumThreads(0)
    return torch.utils.data.DataLoader(_Samples(case), case.count, num_workers=CORES)


def samples_per_second(name, way, seconds):
    """On all cores."""
    case = CASES[name]
    dataset = _in_data_loader(case) if way == PEER else dataset_of(case, way, CORES)
    if dataset is None:
        return None
    step = functools.partial(next, iter(dataset))
    for _ in range(case.warm_up + 2 * CORES):
        step()
    return case.count / seconds_per_step(step, seconds, time.perf_counter)


def names():
    """Those of the cases in each group, with where the libraries differ."""
    groups = {
        "recipes": RECIPES,
        "per-sample": PER_SAMPLE,
        "layers": LAYERS,
        "workloads": WORKLOADS,
    }
    return {
        group: {case.name: getattr(case, "difference", "") for case in cases}
        for group, cases in groups.items()
    }
