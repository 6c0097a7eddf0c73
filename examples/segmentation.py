"""Segmentation, with each image and its mask augmented together.

Data: Greek coins from Pompeii (Brooklyn Museum), from scikit-image. The mask is
computed, by a watershed.
"""

from pathlib import Path

import keras
import numpy as np
import skimage
import tensorflow as tf
from keras import layers, ops
from matplotlib.figure import Figure
from scipy import ndimage

import keras_tfdata_patch


def load_coins():
    image = skimage.data.coins()
    markers = np.select([image < 30, image > 150], [1, 2])
    regions = skimage.segmentation.watershed(skimage.filters.sobel(image), markers)
    mask = ndimage.binary_fill_holes(regions == 2).astype("uint8")
    return image[:300:2, ::2, None], mask[:300:2, ::2, None]


class RandomTranspose(keras_tfdata_patch.DataLayer):
    """Swaps height and width of a square sample. One draw decides for all entries."""

    def call(self, sample):
        swap = keras.random.uniform((), seed=self.seed_generator) < 0.5
        return {
            name: ops.where(swap, ops.swapaxes(value, -3, -2), value)
            for name, value in sample.items()
        }


def make_dataset(image, mask):
    # Keras's image layers move "segmentation_masks" with "images".
    augment = layers.Pipeline(
        [
            layers.RandomCrop(48, 48),
            layers.RandomFlip(),
            RandomTranspose(),
            layers.RandomBrightness(0.1),
        ]
    )
    return (
        tf.data.Dataset.from_tensors({"images": image, "segmentation_masks": mask})
        .repeat(256)
        .map(augment, num_parallel_calls=tf.data.AUTOTUNE)
        .map(lambda sample: (sample["images"], sample["segmentation_masks"]))
        .batch(8, drop_remainder=True)
        .prefetch(tf.data.AUTOTUNE)
    )


def make_model():
    inputs = keras.Input((None, None, 1))
    x = layers.Rescaling(1 / 64, offset=-1.5)(inputs)
    fine = layers.Conv2D(8, 3, padding="same", activation="relu")(x)
    x = layers.Conv2D(16, 3, strides=2, padding="same", activation="relu")(fine)
    x = layers.Conv2D(8, 3, padding="same", activation="relu")(x)
    x = layers.Concatenate()([fine, layers.UpSampling2D()(x)])
    return keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(x))


def save_picture(images, masks, test_image, predicted, path):
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[4, 1.2])
    left.suptitle("Augmented crops, with the outlines of their masks")
    right.suptitle("Held out: predicted")
    panels = [*left.subplots(2, 4).flat, right.subplots()]
    pairs = zip([*images, test_image], [*masks, predicted], strict=True)
    for axes, (image, mask) in zip(panels, pairs, strict=True):
        axes.imshow(image, cmap="gray", vmin=0, vmax=255)
        axes.contour(mask[..., 0], [0.5], colors="tab:orange")
        axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path}")


def main():
    keras.utils.set_random_seed(0)
    image, mask = load_coins()
    dataset = make_dataset(image[:, :122], mask[:, :122])
    test_image, test_mask = image[:, 122:], mask[:, 122:] == 1

    model = make_model()
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    model.fit(dataset, epochs=3, shuffle=False, verbose=2)

    predicted = model.predict(test_image[None], verbose=0)[0] > 0.5
    iou = (predicted & test_mask).sum() / (predicted | test_mask).sum()
    print(f"Intersection over union on the held-out coins: {iou:.2f}")
    images, masks = next(dataset.as_numpy_iterator())
    save_picture(images, masks, test_image, predicted, Path("out/segmentation.png"))
    return {"iou": iou}


if __name__ == "__main__":
    main()
