"""Trains a digit classifier, fed by a `tf.data` pipeline that is written in Keras.

    KERAS_BACKEND=jax python examples/demo.py

Data: the UCI handwritten digits (E. Alpaydin and C. Kaynak), from scikit-learn.
"""

from pathlib import Path

import keras
import tensorflow as tf
from keras import layers, ops
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_tfdata_patch  # noqa: F401  Without it, JAX and PyTorch fail in `map`.


def prepare(images, labels):
    """A plain function: 8x8 counts from 0 to 16 become 16x16 floats."""
    images = images[..., None] / 16.0
    return ops.image.resize(images, (16, 16)), labels


class RandomInk(layers.Layer):
    """A custom layer: makes the strokes of each image bolder or fainter."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, images):
        shape = (ops.shape(images)[0], 1, 1, 1)
        log_gamma = keras.random.uniform(shape, -0.6, 0.6, seed=self.seed_generator)
        return ops.power(images, ops.exp(log_gamma))


def make_datasets():
    digits = load_digits()
    x_train, x_test, y_train, y_test = train_test_split(
        digits.images.astype("uint8"), digits.target, random_state=0
    )
    ink = RandomInk()
    move = keras.Sequential(
        [
            layers.RandomRotation(0.04, fill_mode="constant"),
            layers.RandomZoom(0.1, fill_mode="constant"),
            layers.RandomTranslation(0.06, 0.06, fill_mode="constant"),
        ]
    )

    def augment(images, labels):
        return move(ink(images), training=True), labels

    train = (
        tf.data.Dataset.from_tensor_slices((x_train, y_train))
        .shuffle(len(x_train))
        .batch(64, drop_remainder=True)
        .map(prepare)
        .map(augment, num_parallel_calls=tf.data.AUTOTUNE)
        .prefetch(tf.data.AUTOTUNE)
    )
    test = tf.data.Dataset.from_tensor_slices((x_test, y_test)).batch(150).map(prepare)
    return train, test, augment


def save_picture(originals, variants, path):
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    figure.suptitle("Test digits (top row), and four passes through the pipeline")
    grid = figure.subplots(1 + len(variants), len(originals))
    for row, images in zip(grid, [originals, *variants], strict=True):
        for axes, image in zip(row, images, strict=True):
            axes.imshow(image, cmap="gray_r", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path}")


def main():
    keras.utils.set_random_seed(0)
    backend = keras.config.backend()
    train, test, augment = make_datasets()

    model = keras.Sequential(
        [
            keras.Input((16, 16, 1)),
            layers.Conv2D(16, 3, strides=2, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 210)),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    model.fit(train, epochs=10, shuffle=False)
    _, accuracy = model.evaluate(test, verbose=0)
    print(f"Test accuracy on {backend}: {accuracy:.1%}")

    ten = test.take(1).rebatch(10).take(1)
    originals, _ = next(ten.as_numpy_iterator())
    variants = [images for images, _ in ten.repeat(4).map(augment).as_numpy_iterator()]
    save_picture(originals, variants, Path(f"out/demo-{backend}.png"))
    return {"accuracy": accuracy, "originals": originals, "variants": variants}


if __name__ == "__main__":
    main()
