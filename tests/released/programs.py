"""What made the stored files. With a release installed, run `programs.py FOLDER`."""

import contextlib
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_tfdata_patch import DataLayer

Dataset = tf.data.Dataset
register = keras.saving.register_keras_serializable("released")
IMAGES = np.linspace(0, 1, 36, dtype="float32").reshape(2, 2, 3, 3)
#: How many elements an iterator had given when it was saved, and how many follow.
TAKEN, FOLLOWING = 50, 100


@register
class Shift(DataLayer):
    def call(self, x, training=False):
        return x + keras.random.uniform((), seed=self.seed_generator) if training else x


@register
class Flatten(keras.Layer):
    def call(self, images):
        _, height, width, channels = ops.shape(images)
        return ops.reshape(images, (-1, height * width, channels)), height, width


@register
class Fold(keras.Layer):
    def call(self, rows, height, width):
        return ops.reshape(rows, (-1, height, width, rows.shape[-1]))


def model():
    images = keras.Input((2, None, 3))
    rows, height, width = Flatten()(Shift(seed=1, device=None)(images))
    grid = Fold()(keras.layers.Dense(2)(rows), height, width)
    return keras.Model(images, [grid, height, width])


def pipelines():
    """Endless datasets that are in their second epoch after `TAKEN` elements."""

    def shift(seed):
        layer = Shift(seed=seed)
        return lambda x: layer(x, training=True)

    def keep(_, seed=keras.random.SeedGenerator(4)):  # noqa: B008
        return keras.random.uniform((), seed=seed) < 0.95

    zeros = Dataset.from_tensors(0.0).repeat(40)
    inner = shift(5)
    return {
        "map": zeros.map(shift(1)).repeat(),
        "parallel": zeros.map(shift(2), num_parallel_calls=2).repeat().prefetch(1),
        "two_stages": zeros.map(shift(3)).filter(keep).repeat(),
        "nested": zeros.take(5).flat_map(lambda _: zeros.take(8).map(inner)).repeat(),
        # Its buffer holds the end of the pass, of which the key stream says nothing.
        "drained": zeros.map(shift(7)).shuffle(35, 1, False).repeat(),
        "sharded": zeros.repeat(2).shard(2, 1).map(shift(6)).repeat(),
    }


class Killed(Exception):
    pass


def fit(folder, dies_in=None):
    """The losses of a model that never learns, and so reports its labels."""

    def stop(epoch, logs):
        if epoch == dies_in:
            raise Killed

    noise = Shift(seed=8)
    labels = Dataset.range(20, output_type=tf.float32).shuffle(8, seed=1).repeat()
    dataset = labels.map(lambda y: ([0.0], [noise(y, training=True)])).batch(2)
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    network.compile(keras.optimizers.SGD(0.0), "mae")
    callbacks = [
        keras.callbacks.BackupAndRestore(str(folder), save_freq=2),
        keras.callbacks.LambdaCallback(on_epoch_begin=stop),
    ]
    options = {"epochs": 4, "steps_per_epoch": 3, "shuffle": False, "verbose": 0}
    return network.fit(dataset, callbacks=callbacks, **options).history["loss"]


def store(folder):
    network = model()
    network.save(folder / "model.keras")
    expected = {"grid": ops.convert_to_numpy(network(IMAGES)[0])}
    for name, dataset in pipelines().items():
        iterator = iter(dataset)
        for _ in range(TAKEN):
            next(iterator)
        tf.train.Checkpoint(iterator=iterator).write(str(folder / name))
        expected[name] = np.stack([next(iterator) for _ in range(FOLLOWING)])
    expected["losses"] = fit(folder / "backup")
    with contextlib.suppress(Killed):
        fit(folder / "backup", dies_in=2)
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
