"""What it costs a PyTorch loop that its pipeline follows a frozen table of 100 MB.

    KERAS_BACKEND=torch python benchmarks/frozen_table.py

Each loop trains a small model on rows of the table. They take turns, and each is
compared with the one whose table is a constant, which nothing has to follow.
"""

import statistics
import time

import keras
import numpy as np
import tensorflow as tf
import torch
from keras import ops

import keras_tfdata_patch  # noqa: F401

ROWS, WIDTH, BATCH = 100_000, 256, 64
ROUNDS, STEPS = 21, 20


def lookups(values):
    constant = tf.constant(values)
    variable = keras.Variable(values, trainable=False)
    embedding = keras.layers.Embedding(ROWS, WIDTH, weights=[values], trainable=False)
    return {
        "a constant": lambda ids: ops.take(constant, ids, axis=0),
        "a variable from NumPy": lambda ids: ops.take(variable, ids, axis=0),
        "an Embedding": embedding,
    }


def make_step(look_up):
    ids = tf.data.Dataset.random(seed=0).map(lambda n: n % ROWS).batch(BATCH)
    options = tf.data.Options()  # It would work ahead while the others are timed.
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    batches = ids.map(look_up).with_options(options).as_numpy_iterator()
    model = keras.Sequential(
        [keras.Input((WIDTH,)), keras.layers.Dense(256, "relu"), keras.layers.Dense(1)]
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        model(next(batches)).square().mean().backward()
        optimizer.step()

    return step


def seconds_per_step(step):
    step()  # The loop before it has emptied the caches.
    start = time.process_time()
    for _ in range(STEPS):
        step()
    return (time.process_time() - start) / STEPS


def main():
    torch.set_num_threads(1)
    values = np.random.default_rng(0).random((ROWS, WIDTH), "float32")
    steps = {name: make_step(look_up) for name, look_up in lookups(values).items()}
    rounds = [list(map(seconds_per_step, steps.values())) for _ in range(ROUNDS)]
    for column, name in enumerate(steps):
        milliseconds = 1000 * statistics.median(row[column] for row in rounds)
        ratio = statistics.median(row[column] / row[0] for row in rounds)
        print(f"{name:26}{milliseconds:7.2f} CPU ms per step{ratio:7.2f}x")


if __name__ == "__main__":
    main()
