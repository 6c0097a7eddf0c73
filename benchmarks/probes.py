"""The measurements: throughput, native calls, start-up, tracing and memory.

Each probe runs in a process of its own, as `python probes.py PROBE ARGUMENT...`,
because the import cannot be undone and peak memory cannot be reset.
"""

import functools
import gc
import importlib
import json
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


def rates(rounds, seconds):
    importlib.import_module(PACKAGE)
    import throughput
    from workloads import WORKLOADS

    rounds, seconds = int(rounds), float(seconds)
    results = {w.name: throughput.measure(w, rounds, seconds) for w in WORKLOADS}
    return {**results, "fit": throughput.measure_fit(rounds, steps=int(80 * seconds))}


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
        for patched in (True, False) * 200:
            switch(patched)
            call()
            batch = timed(lambda: [call() for _ in range(repeats)])
            seconds.setdefault(patched, []).append(batch)
        return statistics.median(np.divide(seconds[True], seconds[False]))

    return {name: ratio(call) for name, call in calls.items()}


def import_time():
    frameworks = timed(lambda: [*map(importlib.import_module, ("keras", "tensorflow"))])
    return {"frameworks": frameworks, "ours": timed(lambda: __import__(PACKAGE))}


def tracing(variant):
    """Seconds to trace the `Sequential` workload, and then to its first element."""
    import keras  # noqa: F401  PyTorch must be imported before TensorFlow.
    import tensorflow as tf
    from workloads import crops, sequential_keras

    package = None if variant == "unpatched" else importlib.import_module(PACKAGE)
    source = tf.data.Dataset.from_tensors(crops(16, 256))

    def once():
        transform = sequential_keras(1.0)
        if variant == "jit_compile":
            transform = package.jit_compile(transform)
        start = time.perf_counter()
        dataset = source.map(transform)
        return time.perf_counter() - start, timed(lambda: next(iter(dataset)))

    trace, first = np.median([once() for _ in range(6)][1:], axis=0)
    return {"trace": trace, "first element": first}


def streaming(variant, elements):
    package = importlib.import_module(PACKAGE)
    import tensorflow as tf
    from workloads import crops, photometric_keras

    transform = photometric_keras(1.0)
    if variant == "jit_compile":
        transform = package.jit_compile(transform)
    source = tf.data.Dataset.from_tensors(crops(16, 224)).repeat(int(elements))
    for _ in source.map(transform, num_parallel_calls=2):
        pass
    return peak_megabytes()


def many_maps(variant):
    """Growth of peak memory over 500 maps, each with a new 1 MB weight."""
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
    return peak_after(500) - start


def measure(probe, *arguments, backend):
    command = [sys.executable, __file__, probe.__name__, *map(str, arguments)]
    environment = {**os.environ, "KERAS_BACKEND": backend}
    output = subprocess.check_output(command, env=environment, text=True)
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
