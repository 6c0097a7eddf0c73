"""Sharpens coarse MRI volumes. One resize function serves pipeline and model.

Data: the brain scans `anatomical.nii` and `example4d.nii.gz`, from NiBabel's
sample data.
"""

from pathlib import Path

import keras
import nibabel
import numpy as np
import tensorflow as tf
from keras import layers, ops
from matplotlib.figure import Figure

import keras_tfdata_patch

FINE, COARSE = (24, 32, 24), (12, 16, 12)


def resize(volumes, size):
    """Trilinear resizing of `(..., depth, height, width, channels)`."""
    for axis, new in zip((-4, -3, -2), size, strict=True):
        old = ops.shape(volumes)[axis]
        centres = (ops.arange(new, dtype="float32") + 0.5) * old / new - 0.5
        centres = ops.clip(centres, 0, old - 1)
        below, above = (
            ops.take(volumes, ops.cast(index, "int32"), axis=axis)
            for index in (ops.floor(centres), ops.ceil(centres))
        )
        weights = ops.reshape(centres - ops.floor(centres), (new,) + (1,) * (-axis - 1))
        volumes = below + (above - below) * weights
    return volumes


def load_scans():
    """Two scans of different shapes and intensity ranges."""
    folder = Path(nibabel.__file__).parent / "tests" / "data"
    anatomical = nibabel.load(folder / "anatomical.nii").get_fdata(dtype="float32")
    series = nibabel.load(folder / "example4d.nii.gz").get_fdata(dtype="float32")
    return anatomical[..., None], series[28:100, :, :, :1]


def make_pair(scan):
    fine = resize(scan, FINE)
    fine = (fine - ops.mean(fine)) / ops.std(fine)
    return resize(fine, COARSE), fine


class RandomTrim(keras_tfdata_patch.DataLayer):
    """Cuts up to a quarter off each end of each axis, so the shape varies."""

    def call(self, scan):
        for axis in range(3):
            size = ops.shape(scan)[axis]
            cut = keras.random.randint((2,), 0, size // 4, seed=self.seed_generator)
            scan = ops.take(scan, ops.arange(cut[0], size - cut[1]), axis=axis)
        return scan


def make_model():
    coarse = keras.Input((*COARSE, 1))
    x = layers.Conv3D(8, 3, padding="same", activation="relu")(coarse)
    sharpening = layers.Conv3D(1, 3, padding="same", kernel_initializer="zeros")(x)
    enlarge = layers.Lambda(lambda volumes: resize(volumes, FINE))
    return keras.Model(coarse, enlarge(coarse + sharpening))


def save_picture(volumes, path):
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, len(volumes))
    for axes, (title, volume) in zip(panels, volumes.items(), strict=True):
        axes.imshow(volume[:, :, volume.shape[2] // 2, 0].T, "gray", vmin=-2, vmax=2)
        axes.set(title=title, xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path}")


def main():
    keras.utils.set_random_seed(0)
    test_scan, train_scan = load_scans()
    keras_tfdata_patch.assert_matches_eager(make_pair, test_scan)

    dataset = (
        tf.data.Dataset.from_tensors(train_scan)
        .repeat(128)
        .map(RandomTrim())
        .map(make_pair, num_parallel_calls=tf.data.AUTOTUNE)
        .batch(4, drop_remainder=True)
        .prefetch(tf.data.AUTOTUNE)
    )
    model = make_model()
    model.compile(keras.optimizers.Adam(0.003), "mse")
    model.fit(dataset, epochs=3, shuffle=False, verbose=2)

    coarse, fine = make_pair(test_scan)  # The same function, now run natively.
    volumes = {
        "coarse": coarse,
        "trilinear": resize(coarse, FINE),
        "model": model(coarse[None])[0],
        "original": fine,
    }
    volumes = keras.tree.map_structure(ops.convert_to_numpy, volumes)
    errors = {
        name: np.mean((volumes[name] - volumes["original"]) ** 2)
        for name in ("trilinear", "model")
    }
    for name, error in errors.items():
        print(f"Squared error on the held-out scan, {name}: {error:.3f}")
    save_picture(volumes, Path("out/volumes.png"))
    return errors


if __name__ == "__main__":
    main()
