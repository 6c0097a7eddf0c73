"""Training scripts as people write them, each made from a seed, and ways to kill one.

`scripts.py SEED FOLDER MOMENT` runs one, and sends itself SIGKILL at that moment.
"""

import contextlib
import dataclasses
import os
import random
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from helpers import Dataset, start_seeded
from keras import callbacks, layers

import keras_tfdata_patch  # noqa: F401

ROWS = np.random.default_rng(0).random((22, 3), "float32")


class Killed(BaseException):
    pass


def rows():
    return Dataset.from_tensor_slices(ROWS)


def from_files(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(np.array_split(ROWS, 4)):
        np.savetxt(folder / f"{number}.txt", part)
    lines = Dataset.list_files(str(folder / "*.txt")).interleave(
        tf.data.TextLineDataset, cycle_length=2, num_parallel_calls=2
    )
    return lines.map(
        lambda x: tf.reshape(tf.strings.to_number(tf.strings.split(x)), [3])
    )


def from_images(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, row in enumerate(ROWS):
        pixel = (row * 255).astype("uint8").reshape(1, 1, 3)
        (folder / f"{number}.png").write_bytes(tf.io.encode_png(pixel).numpy())
    images = keras.utils.image_dataset_from_directory(
        folder, labels=None, image_size=(1, 1), batch_size=None, verbose=False
    )
    return images.map(lambda x: x[0, 0] / 255)


SOURCES = {
    "rows": lambda _: rows(),
    "files": from_files,
    "images": from_images,
    "series": lambda _: keras.utils.timeseries_dataset_from_array(
        ROWS, None, 1, batch_size=None, shuffle=True
    ).map(lambda x: x[0]),
    "sampled": lambda _: Dataset.sample_from_datasets(
        [rows().take(9).shuffle(9), rows().skip(9)], rerandomize_each_iteration=True
    ),
    "python": lambda _: Dataset.from_generator(
        lambda: iter(ROWS), output_signature=tf.TensorSpec([3])
    ),
}


def noisy(dataset, calls=None):
    noise = layers.GaussianNoise(0.1)
    return dataset.map(lambda x: noise(x, training=True), calls)


STAGES = {
    "shuffle": lambda d: d.shuffle(8),
    "whole_shuffle": lambda d: d.shuffle(100, seed=4),
    "noise": noisy,
    "parallel_noise": lambda d: noisy(d, tf.data.AUTOTUNE),
    "tf.random": lambda d: d.map(lambda x: x + tf.random.uniform(())),
    "filter": lambda d: d.filter(lambda _: keras.random.uniform(()) < 0.9),
    "nested": lambda d: d.flat_map(noisy_copy),
    "cache": lambda d: d.cache(),
    "prefetch": lambda d: d.prefetch(5),
    "twice": lambda d: d.take(11).repeat(2),
    "concatenate": lambda d: d.skip(6).concatenate(noisy(rows().shuffle(22).take(6))),
    "zip": lambda d: Dataset.zip(d, rows().shuffle(5).repeat()).map(tf.add),
}


def noisy_copy(x):
    return Dataset.from_tensors(x).map(lambda x: x + keras.random.uniform(()))


@dataclasses.dataclass
class Script:
    source: str = "rows"
    #: Names in `STAGES`, and "repeat" if the dataset is endless.
    stages: tuple[str, ...] = ("shuffle", "noise")
    steps_per_epoch: int | None = None
    save_freq: int | str = "epoch"
    steps_per_execution: int = 1
    validates: bool = False
    fits: int = 1
    drops_remainder: bool = False
    scope: object = contextlib.nullcontext

    @classmethod
    def from_seed(cls, seed):
        pick = random.Random(seed)
        stages = pick.sample(list(STAGES), pick.randint(0, 4))
        if "cache" in stages:  # TensorFlow drops a cache that is not read to its end.
            stages = [x for x in stages if x not in ("twice", "tf.random")]
        steps = pick.choice([None, None, 4, 8])
        if steps:
            first = stages.index("cache") + 1 if "cache" in stages else 0
            stages.insert(pick.randint(first, len(stages)), "repeat")
        if "twice" in stages and "repeat" in stages:  # It would end the dataset.
            stages.remove("twice")
        return cls(
            pick.choice(["rows", "rows", *SOURCES]),
            tuple(stages),
            steps,
            pick.choice(["epoch", 1, 3, 4]),
            pick.choice([1, 1, 2]),
            validates=pick.random() < 0.3,
            fits=pick.choice([1, 1, 1, 2]),
            drops_remainder=pick.random() < 0.5,
        )

    def dataset(self, folder):
        dataset = SOURCES[self.source](folder)
        for name in self.stages:
            dataset = dataset.repeat() if name == "repeat" else STAGES[name](dataset)
        dataset = dataset.batch(4, drop_remainder=self.drops_remainder)
        return dataset.map(lambda x: (x, x[:, :1] * x[:, 1:2])).prefetch(2)

    def run(self, folder, at_each_step=lambda: None, data=None):
        """The bytes of its weights, and the logs of its last epoch if it had one."""
        start_seeded(1)
        data = data() if data else {"x": self.dataset(folder / "data")}
        if self.validates:
            checks = noisy(rows().shuffle(22)).batch(4).take(2)
            data["validation_data"] = checks.map(lambda x: (x, x[:, :1]))
        with self.scope():
            dropouts = [layers.Dropout(0.2), layers.Dropout(0.2, seed=3)]
            model = keras.Sequential([keras.Input((3,)), *dropouts, layers.Dense(1)])
            together = self.steps_per_execution
            model.compile("adam", "mse", metrics=["mae"], steps_per_execution=together)
        monitor = "val_loss" if self.validates else "mae"
        for _ in range(self.fits):
            history = model.fit(
                **{"shuffle": False} | data,
                epochs=4,
                steps_per_epoch=self.steps_per_epoch,
                verbose=0,
                callbacks=[
                    callbacks.BackupAndRestore(str(folder / "backup"), self.save_freq),
                    callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
                    callbacks.ReduceLROnPlateau(monitor, patience=2, min_delta=1.0),
                    callbacks.LambdaCallback(
                        on_train_batch_end=lambda *_, **__: at_each_step()
                    ),
                ],
            ).history
        weights = b"".join(weight.tobytes() for weight in model.get_weights())
        return weights, {name: values[-1] for name, values in history.items()}


@contextlib.contextmanager
def moments(kill_at=None, kill=None):
    """Counts the steps, and the writes of backups. It kills at one of them."""
    seen = []

    def reach(name="step"):
        seen.append(name)
        if len(seen) == kill_at:
            if kill is None:
                raise Killed
            kill()

    def before(name, function):
        def call(*args, **kwargs):
            reach(name)
            return function(*args, **kwargs)

        return call

    with (
        mock.patch.object(tf.io.gfile, "rename", before("move", tf.io.gfile.rename)),
        mock.patch.object(
            keras.Model, "save_weights", before("write", keras.Model.save_weights)
        ),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Your input ran out of data")
        yield reach, seen


def send_sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    seed, folder, moment = sys.argv[1:]
    with moments(int(moment), send_sigkill) as (reach, _):
        Script.from_seed(int(seed)).run(Path(folder), reach)
