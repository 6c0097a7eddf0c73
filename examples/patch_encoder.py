"""A patch encoder whose layers pass on `x, h, w`, for images of any size.

It learns three textures from 32x32 crops, is saved and loaded, and then
classifies 48x64 crops.

Data: the brick and gravel (CC0Textures) and grass (linolafett) photographs, all
CC0, from scikit-image.
"""

from pathlib import Path

import keras
import numpy as np
import skimage
import tensorflow as tf
from keras import layers, ops

import keras_tfdata_patch  # noqa: F401

WIDTH = 16


@keras.saving.register_keras_serializable("examples")
class PatchEmbedding(layers.Layer):
    """Returns a sequence of tokens, and the height and width of their grid."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.project = layers.Conv2D(WIDTH, 7, strides=4, padding="same")
        self.normalize = layers.LayerNormalization()

    def build(self, images_shape):
        self.project.build(images_shape)
        self.normalize.build((None, None, WIDTH))

    def call(self, images):
        x = self.project(images)
        batch, h, w, _ = ops.shape(x)
        return self.normalize(ops.reshape(x, (batch, h * w, WIDTH))), h, w


@keras.saving.register_keras_serializable("examples")
class Block(layers.Layer):
    """Attention to a coarser grid of tokens, which takes `h` and `w` to make."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.coarsen = layers.Conv2D(WIDTH, 2, strides=2, padding="same")
        self.attend = layers.MultiHeadAttention(1, WIDTH)
        self.mix = layers.Dense(WIDTH, activation="relu")

    def build(self, x_shape):
        self.coarsen.build((None, None, None, WIDTH))
        self.attend.build(x_shape, x_shape)
        self.mix.build(x_shape)

    def call(self, x, h, w):
        batch = ops.shape(x)[0]
        coarse = self.coarsen(ops.reshape(x, (batch, h, w, WIDTH)))
        x = x + self.attend(x, ops.reshape(coarse, (batch, -1, WIDTH)))
        return x + self.mix(x)


def make_model(height=None, width=None):
    images = keras.Input((height, width, 1))
    # `h` and `w` are ints if the size is known, and scalar tensors if it is not.
    x, h, w = PatchEmbedding()(images)
    x = layers.GlobalAveragePooling1D()(Block()(x, h, w))
    return keras.Model(images, layers.Dense(3, activation="softmax")(x))


def make_dataset(photographs, height, width, batches):
    crop = layers.RandomCrop(height, width)

    def sample(photograph, label):
        x = crop(photograph)
        return (x - ops.mean(x)) / 32, label  # Brightness must not give it away.

    return (
        tf.data.Dataset.from_tensor_slices((photographs, [0, 1, 2]))
        .repeat(8 * batches)
        .map(sample, num_parallel_calls=tf.data.AUTOTUNE)
        .batch(24, drop_remainder=True)
    )


def main():
    keras.utils.set_random_seed(0)
    textures = skimage.data.brick(), skimage.data.grass(), skimage.data.gravel()
    photographs = np.stack(textures)[..., None]
    train = make_dataset(photographs[:, :384], 32, 32, batches=50)
    test = make_dataset(photographs[:, 384:], 48, 64, batches=10)

    model = make_model()
    model.compile(
        keras.optimizers.Adam(0.01),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    model.fit(train, epochs=8, shuffle=False, verbose=2)

    path = Path("out/patch_encoder.keras")
    path.parent.mkdir(parents=True, exist_ok=True)
    model.save(path)
    _, accuracy = keras.saving.load_model(path).evaluate(test, verbose=0)
    print(f"Accuracy of {path} on larger, held-out crops: {accuracy:.1%}")
    return {"accuracy": accuracy}


if __name__ == "__main__":
    main()
