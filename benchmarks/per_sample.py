"""Recipes that augment one sample at a time, with one `map` for each step."""

import dataclasses

import albumentations as A
import cv2
import keras
import numpy as np
import photos
import tensorflow as tf
from keras import layers, ops
from recipes import Recipe, decode_cv2, normalise


@dataclasses.dataclass(frozen=True)
class PerSample(Recipe):
    """`in_keras` gives the steps."""

    def dataset(self, make, threads):
        dataset = tf.data.Dataset.from_tensor_slices(self.samples).repeat()
        for step in make():
            dataset = dataset.map(step, threads)
        return dataset.batch(self.count)


def decode(data):
    return tf.io.decode_jpeg(data, channels=3)


def classification_keras():
    return (
        decode,
        layers.RandomFlip("horizontal"),
        layers.RandomColorJitter((0, 255), 0.2, 0.2, (0.3, 0.7), 0.2),
        layers.Resizing(224, 224),
        normalise,
    )


def classification_albumentations():
    jitter = A.ColorJitter(0.2, 0.2, 0.4, 0.1, p=1)
    transform = A.Compose(
        [A.HorizontalFlip(), jitter, A.Resize(224, 224), A.Normalize()]
    )
    return lambda data: transform(image=decode_cv2(data))["image"]


_BOXES = np.float32([[20, 30, 200, 180], [150, 100, 290, 280], [60, 200, 120, 290]])
_CLASSES = np.arange(len(_BOXES))


def detection_keras():
    def load(data):
        boxes = {"boxes": _BOXES, "labels": _CLASSES}
        return {"images": decode(data), "bounding_boxes": boxes}

    corners = {"bounding_box_format": "xyxy"}
    return (
        load,
        layers.RandomFlip("horizontal", **corners),
        layers.RandomZoom(0.2, **corners),
        layers.RandomBrightness(0.2, **corners),
        layers.RandomContrast(0.2, **corners),
        layers.Resizing(512, 512, **corners),
        lambda sample: {**sample, "images": normalise(sample["images"])},
    )


def detection_albumentations():
    zoom = A.Affine((0.8, 1.2), border_mode=cv2.BORDER_REFLECT, p=1)
    light = A.RandomBrightnessContrast(p=1)
    transform = A.Compose(
        [A.HorizontalFlip(), zoom, light, A.Resize(512, 512), A.Normalize()],
        A.BboxParams("pascal_voc", ["labels"]),
    )

    def augment(data):
        # Its boxes would have to be padded for a batch, which is not charged.
        return transform(image=decode_cv2(data), bboxes=_BOXES, labels=_CLASSES)[
            "image"
        ]

    return augment


def grayscale_keras():
    return (
        lambda data: tf.io.decode_png(data, channels=1),
        layers.Resizing(256, 256),
        layers.RandomRotation(0.05),
        layers.RandomContrast(0.2),
        layers.RandomGaussianBlur((1, 1), 5),
        layers.Rescaling(1 / 255),
    )


def grayscale_albumentations():
    transform = A.Compose(
        [
            A.Resize(256, 256),
            A.Rotate(18, border_mode=cv2.BORDER_REFLECT, p=1),
            A.RandomBrightnessContrast(0, 0.2, p=1),
            A.GaussianBlur((5, 5), (0.1, 1), p=1),
            A.ToFloat(),
        ]
    )

    def augment(data):
        image = cv2.imdecode(np.frombuffer(data, "uint8"), cv2.IMREAD_GRAYSCALE)
        return transform(image=image)["image"]

    return augment


def two_warps_keras():
    return (
        lambda data: tf.io.decode_png(data, channels=1),
        layers.Resizing(512, 512),
        layers.RandomRotation(0.05),
        layers.RandomZoom(0.2),
        layers.Rescaling(1 / 255),
    )


def two_warps_albumentations():
    reflect = {"border_mode": cv2.BORDER_REFLECT, "p": 1}
    warps = A.Rotate(18, **reflect), A.Affine((0.8, 1.2), **reflect)
    transform = A.Compose([A.Resize(512, 512), *warps, A.ToFloat()])

    def augment(data):
        image = cv2.imdecode(np.frombuffer(data, "uint8"), cv2.IMREAD_GRAYSCALE)
        return transform(image=image)["image"]

    return augment


def clips_keras():
    """One draw serves all the frames of a clip."""

    def crop(clip):
        y, x = ops.unstack(keras.random.randint((2,), 0, 33))
        return ops.slice(clip, (0, y, x, 0), (8, 128, 128, 3))

    def flip(clip):
        return ops.where(keras.random.uniform(()) < 0.5, ops.flip(clip, 2), clip)

    def light(clip):
        gain, shift = ops.unstack(keras.random.uniform((2,), -0.2, 0.2))
        return ops.clip(ops.cast(clip, "float32") * (1 + gain) + shift * 255, 0, 255)

    return crop, flip, light, normalise


def clips_albumentations():
    light = A.RandomBrightnessContrast(p=1)
    transform = A.Compose(
        [A.RandomCrop(128, 128), A.HorizontalFlip(), light, A.Normalize()]
    )
    return lambda clip: transform(images=clip)["images"]


_JPEGS = photos.files(16, "JPEG")
PER_SAMPLE = (
    PerSample(
        "classification",
        _JPEGS,
        classification_keras,
        None,
        classification_albumentations,
        difference="Keras goes through HSV twice",
    ),
    PerSample("detection", _JPEGS, detection_keras, None, detection_albumentations),
    PerSample(
        "grayscale",
        photos.files(16, "PNG", "L"),
        grayscale_keras,
        None,
        grayscale_albumentations,
    ),
    PerSample(
        "two warps",
        photos.files(16, "PNG", "L"),
        two_warps_keras,
        None,
        two_warps_albumentations,
    ),
    PerSample(
        "clips",
        photos.crops(32, 160).reshape(4, 8, 160, 160, 3),
        clips_keras,
        None,
        clips_albumentations,
    ),
)
