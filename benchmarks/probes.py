"""The costs of the import, and the process in which all measurements are made.

`python probes.py` imports Keras and TensorFlow, and then forks once for each call
that it reads. The import cannot be undone, peak memory cannot be reset, and a
kernel that one case has compiled would be there for the next.
"""

import concurrent.futures
import functools
import gc
import importlib
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

PACKAGE = "keras_tfdata_patch"


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (20 if sys.platform == "darwin" else 10)


def native_calls():
    """The time of small native calls with the patches, over that without them.

    Two processes differ by more than the patches cost. So one process switches
    between the Keras attributes from before the import and those from after it.
    """
    import keras
    import tensorflow as tf

    owners = [
        owner
        for name, module in list(sys.modules.items())
        if name.startswith("keras.src")
        for owner in (module, *vars(module).values())
        if owner is module or (isinstance(owner, type) and owner.__module__ == name)
    ]
    before = [dict(vars(owner)) for owner in owners]
    importlib.import_module(PACKAGE)
    changes = [
        (owner, name, old.get(name), value)
        for owner, old in zip(owners, before, strict=True)
        for name, value in vars(owner).items()
        if callable(value) and old.get(name) is not value
    ]
    assert (keras.Layer, "__call__") in [change[:2] for change in changes]

    def switch(patched):
        for owner, name, old, new in changes:
            if patched or old is not None:
                setattr(owner, name, new if patched else old)
            else:
                delattr(owner, name)

    x, weight = keras.ops.ones((2, 4)), keras.Variable(np.ones((2, 4), "float32"))
    dense = keras.layers.Dense(4)
    stack = [keras.layers.Dense(4, activation="relu") for _ in range(4)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    tf.data.Dataset.from_tensors(np.ones((2, 4), "float32")).map(model)
    calls = {
        "op": lambda: keras.ops.add(x, x),
        "layer": lambda: dense(x),
        "model": lambda: model(x),
        "assign": lambda: weight.assign(x),
    }

    def ratio(call):
        repeats = max(1, int(0.005 / min(timed(call) for _ in range(20))))
        seconds = {}
        for patched in (True, False) * 100:
            switch(patched)
            call()
            batch = timed(lambda: [call() for _ in range(repeats)])
            seconds.setdefault(patched, []).append(batch)
        return statistics.median(np.divide(seconds[True], seconds[False]))

    return {name: ratio(call) for name, call in calls.items()}


def import_time():
    return timed(lambda: importlib.import_module(PACKAGE))


def streaming(elements):
    """Peak memory after a tenth of the elements, and after all."""
    importlib.import_module(PACKAGE)
    import tensorflow as tf
    from photos import crops
    from workloads import photometric_keras

    transform = photometric_keras(1.0)
    source = tf.data.Dataset.from_tensors(crops(16, 224)).repeat(elements)
    peaks = [peak_megabytes() for _ in source.map(transform, num_parallel_calls=2)]
    return peaks[elements // 10], peaks[-1]


def many_maps(variant):
    """Growth of peak memory over 200 maps, each with a new 1 MB weight."""
    import keras
    import tensorflow as tf

    if variant == "keras":
        importlib.import_module(PACKAGE)
    source = tf.data.Dataset.from_tensors(np.ones((1, 512), "float32"))

    def transform():
        if variant == "keras":
            return keras.layers.Dense(512, use_bias=False, kernel_initializer="ones")
        return functools.partial(tf.matmul, b=tf.Variable(tf.ones((512, 512))))

    def peak_after(count):
        for index in range(count):
            list(source.map(transform()))
            if index % 10 == 0:
                gc.collect()
        return peak_megabytes()

    start = peak_after(20)
    return peak_after(200) - start


def many_sizes(count, rotates):
    """Growth of peak memory over so many static sizes, each with a map of its own."""
    importlib.import_module(PACKAGE)
    import keras
    import tensorflow as tf
    from workloads import photometric_keras

    def peak_after(sizes):
        for size in sizes:
            images = np.zeros((2, 100 + size // 20, 100 + size % 20, 3), "uint8")
            fn = keras.layers.RandomRotation(0.1) if rotates else photometric_keras(1.0)
            list(tf.data.Dataset.from_tensors(images).map(fn))
        return peak_megabytes()

    start = peak_after(range(5))
    return peak_after(range(5, 5 + count)) - start


def _call(name, arguments):
    # glibc maps large blocks anew each time, until it has seen a larger one freed.
    # Any training process soon has, and no case should depend on those before it.
    np.empty(2**25 - 2**16, "uint8")
    module, _, function = name.rpartition(".")
    return getattr(importlib.import_module(module), function)(*arguments)


def serve():
    import keras  # PyTorch must be imported before TensorFlow.
    import tensorflow  # noqa: F401

    gc.freeze()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        # Datasets must last from call to call, and a `Transform` refuses a fork.
        if name.startswith(("kinds.", "loaders.")):
            if keras.config.backend() != "tensorflow":
                importlib.import_module(PACKAGE)
            print(json.dumps(_call(name, arguments)), flush=True)
            continue
        if name.startswith("timing."):  # From here on, the package is imported.
            importlib.import_module("timing")
        fork = multiprocessing.get_context("fork")
        with concurrent.futures.ProcessPoolExecutor(1, fork) as pool:
            print(json.dumps(pool.submit(_call, name, arguments).result()), flush=True)


@functools.cache
def _server(backend, module):
    settings = {
        "KERAS_BACKEND": backend,
        "NO_ALBUMENTATIONS_UPDATE": "1",
        # NumPy's idle threads spin, which would count against Albumentations.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    return subprocess.Popen(
        [sys.executable, __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **settings},
        text=True,
    )


def measure(backend, calls):
    """Each call is the name of a function, and its arguments. Gives the results."""
    results = []
    for call in calls:
        server = _server(backend, call[0].partition(".")[0])
        print(json.dumps(call), file=server.stdin, flush=True)
        if not (answer := server.stdout.readline()):
            raise SystemExit(f"{call} failed on {backend}")
        results.append(json.loads(answer))
    return results


if __name__ == "__main__":
    serve()
