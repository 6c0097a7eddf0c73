"""What it costs to resume `fit` at step 100,000, with batches of 32 photos.

    KERAS_BACKEND=jax python benchmarks/backups.py

The broken run does not decode, so that it gets there in minutes. The resumed run
decodes and flips, and is timed beside one that has no backup to resume from.
"""

import tempfile
import time
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_tfdata_patch  # noqa: F401

STEPS, BATCH, PHOTOS, FILES, SIDE = 100_000, 32, 30_011, 16, 288
Dataset = tf.data.Dataset


def sources(folder):
    """For each source, a dataset and the function that gives its JPEG data."""
    pixels = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), "uint8")
    jpeg = tf.io.encode_jpeg(pixels).numpy()  # About 100 kB.
    (photo := folder / "photo.jpg").write_bytes(jpeg)
    for number in range(FILES):
        with tf.io.TFRecordWriter(str(folder / f"{number}.records")) as writer:
            for _ in range(number, PHOTOS, FILES):
                writer.write(jpeg)

    def names():
        return Dataset.from_tensor_slices([str(photo)] * PHOTOS)

    def records(files):
        return files.interleave(tf.data.TFRecordDataset, 4).shuffle(1000, seed=0)

    def files():
        return Dataset.list_files(str(folder / "*.records"), seed=0)

    return {
        "file names, `shuffle().repeat()`": (
            lambda: names().shuffle(PHOTOS, seed=0).repeat(),
            tf.io.read_file,
        ),
        "file names, `repeat().shuffle()`": (
            lambda: names().repeat().shuffle(PHOTOS, seed=0),
            tf.io.read_file,
        ),
        "TFRecords, `repeat()` last": (lambda: records(files()).repeat(), tf.identity),
        "TFRecords, `repeat()` first": (lambda: records(files().repeat()), tf.identity),
    }


def seconds_of_fit(batches, folder, epochs):
    """Until the end of its first step, or of its epoch if that is the first of two."""
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    callbacks = [keras.callbacks.BackupAndRestore(str(folder), delete_checkpoint=False)]
    if epochs > 1:

        def stop(*_, **__):
            model.stop_training = True

        callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=stop))
    start = time.perf_counter()
    given = {"steps_per_epoch": STEPS, "shuffle": False, "verbose": 0}
    model.fit(batches, epochs=epochs, callbacks=callbacks, **given)
    return time.perf_counter() - start


def row(source, read, folder):
    flip = keras.layers.RandomFlip(seed=0)

    def decoded():
        def load(x):
            return (keras.ops.mean(flip(tf.io.decode_jpeg(read(x), 3)), (0, 1)),) * 2

        return source().map(load).batch(BATCH)

    zeros = source().batch(BATCH).map(lambda _: (tf.zeros((BATCH, 3)),) * 2)
    seconds_of_fit(zeros, folder / "broken", epochs=1)
    size = sum(file.stat().st_size for file in (folder / "broken").iterdir())
    fresh = seconds_of_fit(decoded(), folder / "fresh", epochs=2)
    resumed = seconds_of_fit(decoded(), folder / "broken", epochs=2)
    return f"{fresh:.1f} s | {resumed:.1f} s | {size / 1e3:.0f} kB"


def main():
    # The broken run does not flip, which moves no element.
    warnings.filterwarnings("ignore", "`fit` cannot resume exactly")
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            f"| {name} | {row(*source, Path(folder, str(number)))} |"
            for number, (name, source) in enumerate(sources(Path(folder)).items())
        ]
    print("| Data | First step | The same, resumed | Backup |", *rows, sep="\n")


if __name__ == "__main__":
    main()
