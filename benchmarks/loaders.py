"""What Grain and `DataLoader` do to each photo: resize, flip, rotate and contrast."""

import functools
import itertools

import albumentations as A
import cv2
import grain
import keras
import numpy as np
import photos
import tensorflow as tf
import torch.utils.data
from keras import layers
from timing import ROUNDS, one_thread, seconds_per_step, without_working_ahead

from keras_tfdata_patch import Transform


def in_keras():
    steps = [layers.Resizing(224, 224), layers.RandomFlip("horizontal")]
    return keras.Sequential(
        [*steps, layers.RandomRotation(0.1), layers.RandomContrast(0.2)]
    )


def in_albumentations():
    rotate = A.Rotate(36, border_mode=cv2.BORDER_REFLECT, p=1)
    contrast = A.RandomBrightnessContrast(0, 0.2, p=1)
    transform = A.Compose([A.Resize(224, 224), A.HorizontalFlip(), rotate, contrast])
    return lambda image, rng=None: transform(image=image)["image"].astype(np.float32)


def milliseconds(seconds):
    """CPU milliseconds for a photo on one thread, in Keras and in Albumentations."""
    one_thread()
    images, augment = photos.of_other_sizes(64), in_keras()
    ours, peer = Transform(augment), in_albumentations()
    spec = tf.TensorSpec((None, None, 3), tf.uint8)
    in_memory = tf.data.Dataset.from_generator(lambda: images, output_signature=spec)
    pipeline = without_working_ahead(in_memory.cache().repeat().map(augment).batch(16))

    def in_grain(transform):
        dataset = grain.MapDataset.source(images).repeat().random_map(transform, seed=0)
        return dataset.batch(16).to_iter_dataset(grain.ReadOptions(0, 0))

    def in_data_loader(transform):
        dataset = grain.MapDataset.source(images).repeat(10**6).map(transform)
        return torch.utils.data.DataLoader(dataset, 16)

    loaders = [
        pipeline,
        *(f(x) for f in (in_grain, in_data_loader) for x in (ours, peer)),
    ]
    steps = [functools.partial(next, iter(loader)) for loader in loaders]
    rows = itertools.cycle(images)
    for each in ours, peer:
        steps.append(lambda each=each: [each(next(rows)).size for _ in range(16)])
    tiny = Transform(lambda x: keras.ops.abs(x) + keras.random.uniform(()))
    element, rng = np.ones(4, "float32"), np.random.default_rng(0)
    steps.append(lambda: [tiny(element, rng) for _ in range(16)])
    np.empty(2**25 - 2**16, "uint8")  # As in `probes`, now that all is imported.
    for step in steps * 4:
        step()
    rounds = [
        [seconds_per_step(x, seconds / ROUNDS) for x in steps] for _ in range(ROUNDS)
    ]
    times = (np.median(rounds, axis=0) / 16 * 1000).tolist()
    return {
        "`tf.data`": [times[0], None],
        "the call alone": times[5:7],
        "Grain": times[1:3],
        "`DataLoader`": times[3:5],
        "a `Transform` of four numbers": [times[7], None],
    }
