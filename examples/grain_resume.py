"""Trains from Grain, is killed halfway through an epoch, and resumes exactly.

`Transform` runs Keras's layers on photos that all differ in size. Its draws come
from Grain's generator for each element, so Grain's position is all that a backup
needs to know.

Data: made up. Each photo is noise with a bright band across it or down it.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import grain
import keras
import numpy as np
from keras import layers

import keras_tfdata_patch

EPOCHS, STEPS, BATCH_SIZE = 3, 8, 16


def make_photo(index):
    random = np.random.default_rng(index)
    photo = random.integers(0, 100, (*random.integers(24, 64, 2), 3), "uint8")
    photo[np.s_[8:16, :] if index % 2 else np.s_[:, 8:16]] += 150
    return photo, index % 2


def make_dataset():
    augment = keras.Sequential(
        [
            layers.Resizing(16, 16),
            layers.RandomFlip(),
            layers.RandomRotation(0.03),
            layers.Rescaling(1 / 255),
        ]
    )
    transform = keras_tfdata_patch.Transform(
        lambda photo, label: (augment(photo, training=True), label)
    )
    photos = grain.MapDataset.range(STEPS * BATCH_SIZE).map(make_photo)
    photos = photos.shuffle(seed=0).repeat().random_map(transform, seed=1)
    return photos.batch(BATCH_SIZE).to_iter_dataset(grain.ReadOptions(2, 4))


def train(folder, dies_at_step=None):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            layers.Conv2D(8, 5, activation="relu"),
            layers.GlobalMaxPooling2D(),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy")
    steps = []

    def count(batch, logs):
        steps.append(batch)
        if len(steps) == dies_at_step:
            os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [
        keras.callbacks.BackupAndRestore(str(folder / "backup"), save_freq=4),
        keras.callbacks.LambdaCallback(on_train_batch_end=count),
    ]
    given = {"epochs": EPOCHS, "steps_per_epoch": STEPS, "shuffle": False, "verbose": 2}
    model.fit(make_dataset(), callbacks=callbacks, **given)
    return model.get_weights(), len(steps)


def main():
    with tempfile.TemporaryDirectory() as folder:
        unbroken, _ = train(Path(folder))
        killed = subprocess.run([sys.executable, __file__, folder], check=False)
        resumed, steps = train(Path(folder))
    is_exact = all(map(np.array_equal, resumed, unbroken))
    print(f"Resumed for the last {steps} steps. The same weights: {is_exact}")
    return {"exit_code": killed.returncode, "steps": steps, "is_exact": is_exact}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(Path(sys.argv[1]), dies_at_step=14)
    else:
        main()
