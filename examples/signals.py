"""One library of signal augmentations, for three data loaders and for a model.

Needs `grain` and `torch`, whatever the backend.

Data: a four-channel EEG recording, from Matplotlib's sample data.
"""

from pathlib import Path

import torch  # Before TensorFlow: some builds crash in the other order.

# isort: split
import grain
import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from matplotlib import cbook
from matplotlib.figure import Figure

from keras_tfdata_patch import DataLayer

LENGTH = 64


class Augmentation(DataLayer):
    """Takes `(time, channels)` or a batch of those, and draws for each signal."""

    def __init__(self, amount, **kwargs):
        super().__init__(**kwargs)
        self.amount = amount

    def call(self, x, training=True):
        return self.augment(x) if training else x

    def uniform(self, x, low, high):
        shape = (*ops.shape(x)[:-2], 1, 1)
        return keras.random.uniform(shape, low, high, seed=self.seed_generator)

    def compute_output_shape(self, input_shape):
        return input_shape


class RandomGain(Augmentation):
    def augment(self, x):
        return x * self.uniform(x, 1 - self.amount, 1 + self.amount)


class RandomNoise(Augmentation):
    def augment(self, x):
        noise = keras.random.normal(ops.shape(x), seed=self.seed_generator)
        return x + self.amount * noise


class RandomDrift(Augmentation):
    """Adds a slow wave, as a loose electrode does."""

    def augment(self, x):
        time = ops.linspace(0.0, 1.0, ops.shape(x)[-2])[:, None]
        cycles = self.uniform(x, 0.2, 1) * time + self.uniform(x, 0, 1)
        return x + self.amount * ops.sin(2 * np.pi * cycles)


def load_windows():
    """Windows of single channels: the first three for training, one for testing."""
    eeg = np.fromfile(cbook.get_sample_data("eeg.dat", asfileobj=False)).reshape(-1, 4)
    windows = np.lib.stride_tricks.sliding_window_view(eeg.T, LENGTH, axis=1)
    windows = windows[:, ::4, :, None].astype("float32")
    return np.concatenate(windows[:3]), windows[3]


def make_loaders(windows, augment):
    """Three ways to get batches of eight, with the same layer in each."""

    def to_array(x):
        return ops.convert_to_numpy(augment(x))

    tf_data = tf.data.Dataset.from_tensor_slices(windows).batch(8)
    in_grain = grain.MapDataset.source(windows).batch(8).map(to_array)
    return {
        "tf.data": tf_data.map(augment, num_parallel_calls=tf.data.AUTOTUNE),
        "Grain": in_grain.to_iter_dataset(grain.ReadOptions(num_threads=2)),
        "DataLoader": torch.utils.data.DataLoader(
            windows,
            batch_size=8,
            collate_fn=lambda batch: to_array(np.stack(batch)),
            # JAX and TensorFlow do not survive the fork that starts a worker.
            num_workers=2 if keras.config.backend() == "torch" else 0,
        ),
    }


def save_picture(original, variants, path):
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, len(variants), sharey=True)
    for axes, (name, signals) in zip(panels, variants.items(), strict=True):
        axes.plot(signals[:4, :, 0].T, linewidth=1)
        axes.plot(original, "black", label="original")
        axes.set(title=name, xlabel="sample")
    panels[0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path}")


def main():
    keras.utils.set_random_seed(0)
    train, test = load_windows()
    augment = layers.Pipeline([RandomGain(0.3), RandomDrift(0.5)])

    # Two epochs over copies of one window: any repeated draw would show.
    variants = {}
    for name, loader in make_loaders(train[[0] * 32], augment).items():
        variants[name] = np.concatenate([*loader, *loader])
        distinct = len(np.unique(variants[name], axis=0))
        print(f"{name}: {distinct} distinct signals of {len(variants[name])}")
    save_picture(train[0], variants, Path("out/signals.png"))

    # A denoiser that makes its own noise: on the model's device, in training only.
    model = keras.Sequential(
        [
            keras.Input((LENGTH, 1)),
            RandomNoise(0.7, device=None),
            layers.Conv1D(16, 9, padding="same", activation="relu"),
            layers.Conv1D(1, 5, padding="same"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "mse")
    dataset = tf.data.Dataset.from_tensor_slices(train).shuffle(len(train))
    dataset = dataset.batch(32, drop_remainder=True).map(augment).map(lambda x: (x, x))
    model.fit(dataset, epochs=5, shuffle=False, verbose=2)

    noisy = ops.convert_to_numpy(RandomNoise(0.7)(test))
    before = np.mean((noisy - test) ** 2)
    after = np.mean((model.predict(noisy, len(noisy), verbose=0) - test) ** 2)
    print(f"Squared error on the held-out channel: {before:.2f}, denoised {after:.2f}")
    return {"variants": variants, "before": before, "after": after}


if __name__ == "__main__":
    main()
