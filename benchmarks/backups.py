"""What a backup costs if it falls within a pass over 10,000 shuffled images.

KERAS_BACKEND=jax python benchmarks/backups.py
"""

import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_tfdata_patch  # noqa: F401

IMAGES, SIDE = 10_000, 224
PHOTO = np.random.default_rng(0).integers(0, 256, (SIDE // 8, SIDE // 8, 3), "uint8")


class TimedBackup(keras.callbacks.BackupAndRestore):
    def on_epoch_end(self, epoch, logs=None):
        start = time.process_time()
        super().on_epoch_end(epoch, logs)
        self.seconds = time.process_time() - start


def datasets(folder):
    file = str(folder / "photo.jpg")
    tf.io.write_file(file, tf.io.encode_jpeg(PHOTO.repeat(8, 0).repeat(8, 1)))
    names = tf.data.Dataset.from_tensors(file).repeat(2 * IMAGES)

    def shuffled(dataset):
        return dataset.shuffle(IMAGES, seed=0).repeat()

    def decode(data):
        return tf.ensure_shape(tf.io.decode_jpeg(data, 3), (SIDE, SIDE, 3))

    return {
        "file names": shuffled(names).map(tf.io.read_file).map(decode),
        "JPEG files": shuffled(names.map(tf.io.read_file)).map(decode),
        "decoded images": shuffled(names.map(tf.io.read_file).map(decode)),
    }


def cost(images, folder):
    """The megabytes and the CPU seconds of one backup."""
    flip = keras.layers.RandomFlip(seed=0)
    dataset = images.batch(8).map(lambda x: (flip(x), tf.zeros((8, 3)))).prefetch(2)
    pool = keras.layers.GlobalAveragePooling2D()
    model = keras.Sequential(
        [keras.Input((SIDE, SIDE, 3)), pool, keras.layers.Dense(3)]
    )
    model.compile(keras.optimizers.SGD(0.0), "mae")
    backup = TimedBackup(str(folder), delete_checkpoint=False)
    model.fit(dataset, steps_per_epoch=4, callbacks=[backup], shuffle=False, verbose=0)
    return sum(x.stat().st_size for x in folder.iterdir()) / 1e6, backup.seconds


def main():
    print("| The buffer holds 10,000 | Backup | CPU time |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for name, images in datasets(Path(folder)).items():
            megabytes, seconds = cost(images, Path(folder, name))
            print(f"| {name} | {megabytes:,.0f} MB | {seconds:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
