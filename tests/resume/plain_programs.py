"""Training programs with no Keras in their pipeline, each made from a seed.

`plain_programs.py FOLDER SEED...` kills and resumes each, and prints what it saw.
It does not import the package, so that a test can run it with and without.
"""

import contextlib
import json
import random
import shutil
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

Dataset = tf.data.Dataset
ROWS = 24


def records(folder, label):
    for number in range(4):
        with tf.io.TFRecordWriter(str(folder / f"{number}.records")) as writer:
            for _ in range(ROWS // 4):
                writer.write(str(label))
    return Dataset.list_files(str(folder / "*.records"), seed=1)


def interleaved(files):
    rows = files.interleave(tf.data.TFRecordDataset, 4, 1, tf.data.AUTOTUNE)
    return rows.map(tf.strings.to_number)


def csv(folder, label):
    (file := folder / "rows.csv").write_text("y\n" + f"{label}\n" * ROWS)
    return tf.data.experimental.CsvDataset(str(file), [0.0], header=True).map(
        lambda y: y
    )


SOURCES = {
    "records": lambda *given: interleaved(records(*given)),
    "repeated_files": lambda *given: interleaved(records(*given).repeat()).take(ROWS),
    "csv": csv,
    "map": lambda _, label: Dataset.range(ROWS).map(lambda _: float(label)),
    "from_generator": lambda _, label: Dataset.from_generator(
        lambda: [label] * ROWS, output_signature=tf.TensorSpec(())
    ),
}
STAGES = {
    "cache": lambda d, _: d.cache(),
    "file_cache": lambda d, folder: d.cache(str(folder / "cache")),
    "shuffle": lambda d, _: d.shuffle(ROWS, seed=1),
    "prefetch": lambda d, _: d.prefetch(4),
}


class Batches(keras.utils.PyDataset):
    def __init__(self, label):
        super().__init__()
        self.batch = np.ones((4, 1), "float32"), np.full((4, 1), label, "float32")

    def __len__(self):
        return ROWS // 4

    def __getitem__(self, index):
        return self.batch


def data_of(pick, folder, label, repeats):
    source = pick.choice([*SOURCES, *SOURCES, "generator", "py_dataset"])
    if source == "py_dataset":
        return Batches(label), None
    if source == "generator":
        return (Batches(label).batch for _ in range(1000)), 5
    # A row is large, so that a backup which held some would show it.
    rows = SOURCES[source](folder, label).map(lambda y: tf.fill([20_000], y))
    for name in pick.sample(list(STAGES), pick.randint(0, 3)):
        rows = STAGES[name](rows, folder)
    rows = (rows.repeat() if repeats else rows).map(lambda y: (y[:1], y[:1]))
    return rows.batch(4), 5 if repeats else None


def fit(seed, folder, label, dies_at=None):
    """Its losses, which are its labels. The machine's scratch folder starts empty."""
    pick, steps = random.Random(seed), []
    shutil.rmtree(scratch := folder / f"scratch-{label}", ignore_errors=True)
    scratch.mkdir(parents=True)
    data, steps_per_epoch = data_of(pick, scratch, label, pick.random() < 0.6)
    scope = contextlib.nullcontext()
    if pick.random() < 0.4 and keras.config.backend() == "tensorflow":
        scope = tf.distribute.MirroredStrategy(["CPU:0"]).scope()
    with scope:
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), dense])
        model.compile(keras.optimizers.SGD(0.0), "mae")

    def count(*_, **__):
        steps.append(None)
        if len(steps) == dies_at:
            raise InterruptedError

    callbacks = [
        keras.callbacks.BackupAndRestore(
            str(folder / "backup"), pick.choice(["epoch", 2, 3])
        ),
        keras.callbacks.LambdaCallback(on_train_batch_begin=count),
    ]
    given = {"steps_per_epoch": steps_per_epoch, "shuffle": False, "verbose": 0}
    return model.fit(data, epochs=5, callbacks=callbacks, **given).history["loss"]


def kill_and_resume(seed, folder):
    """The data is mended before the restart: its labels were 9, and are now 1."""
    with contextlib.suppress(InterruptedError):
        fit(seed, folder, label=9, dies_at=random.Random(-seed).randint(8, 15))
    size = sum(file.stat().st_size for file in (folder / "backup").iterdir())
    shutil.rmtree(folder / "scratch-9")
    return {"bytes": size, "losses": fit(seed, folder, label=1)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, *seeds = sys.argv[1:]
    print(json.dumps([kill_and_resume(int(x), Path(folder, x)) for x in seeds]))
