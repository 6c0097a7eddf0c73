"""Five whole recipes, each in Keras, in Albumentations and in `tf.*`."""

import dataclasses
import math
from collections.abc import Callable

import albumentations as A
import cv2
import keras
import numpy as np
import photos
import tensorflow as tf
from keras import layers, ops
from photos import MEAN, STD


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    #: One batch of samples, as `from_tensor_slices` takes it.
    samples: object
    #: Each gives the function to map over samples, or `None`, and that for batches.
    in_keras: Callable
    in_tf: Callable | None
    #: Gives the function of one sample.
    in_albumentations: Callable | None
    #: Where Keras and Albumentations do different work.
    difference: str = ""
    #: Keras alone takes minutes to trace it, or gigabytes to run it.
    needs_optimizer: bool = False
    #: Batches to skip. Each branch is compiled when it is first taken.
    warm_up: int = 1

    @property
    def count(self):
        return len(self.rows)

    def dataset(self, make, threads):
        for_samples, for_batches = make()
        dataset = tf.data.Dataset.from_tensor_slices(self.samples)
        if for_samples:
            dataset = dataset.repeat().map(for_samples, threads).batch(self.count)
        else:
            dataset = dataset.batch(self.count).cache().repeat()
        return dataset.map(for_batches, threads) if for_batches else dataset

    def check(self, dataset_of, *ways):
        """Each library draws in its own way, so there is nothing to compare."""

    @property
    def rows(self):
        is_pair = isinstance(self.samples, tuple)
        return list(zip(*self.samples, strict=True) if is_pair else self.samples)


def normalise(images):
    return (ops.cast(images, "float32") / 255 - MEAN) / STD


def normalise_tf(images):
    return (tf.cast(images, tf.float32) / 255 - MEAN) / STD


def decode_cv2(data):
    return cv2.imdecode(np.frombuffer(data, "uint8"), cv2.IMREAD_COLOR_RGB)


def resized_crop(image):
    """Keras has no layer for it. 8% to 100% of the area, at 3:4 to 4:3."""
    size = ops.cast(ops.stack(ops.shape(image)[:2]), "float32")
    area, ratio, top, left = ops.unstack(keras.random.uniform((4,)))
    area = (0.08 + 0.92 * area) * size[0] * size[1]
    ratio = ops.exp((2 * ratio - 1) * math.log(4 / 3))
    window = ops.minimum(ops.sqrt(ops.stack([area / ratio, area * ratio])), size)
    y, x = ops.unstack(ops.cast((size - window) * ops.stack([top, left]), "int32"))
    height, width = ops.unstack(ops.cast(window, "int32"))
    image = ops.cast(image, "float32")[y : y + height, x : x + width]
    return ops.image.resize(image, (224, 224))


def resized_crop_tf(data):
    start, size, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(data),
        tf.zeros((1, 0, 4)),
        min_object_covered=0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1),
        use_image_if_no_bounding_boxes=True,
    )
    image = tf.io.decode_and_crop_jpeg(data, tf.concat([start[:2], size[:2]], 0), 3)
    return tf.image.resize(image, (224, 224))


def in_turn(*steps):
    def transform(images):
        for step in steps:
            images = step(images)
        return normalise(images)

    return transform


def decode_and_crop(data):
    return resized_crop(tf.io.decode_jpeg(data, channels=3))


def imagenet_keras():
    return decode_and_crop, in_turn(layers.RandomFlip("horizontal"))


def imagenet_tf():
    return resized_crop_tf, lambda x: normalise_tf(tf.image.random_flip_left_right(x))


def from_jpeg(*steps):
    start = A.RandomResizedCrop((224, 224)), A.HorizontalFlip()
    return A.Compose([*start, *steps, A.Normalize()])


def imagenet_albumentations(*steps):
    transform = from_jpeg(*steps)
    return lambda data: transform(image=decode_cv2(data))["image"]


def rand_augment_keras():
    flip, erase = layers.RandomFlip("horizontal"), layers.RandomErasing(0.5)
    return decode_and_crop, in_turn(flip, layers.RandAugment(), erase)


def rand_augment_steps():
    """Albumentations has no `RandAugment`. These are the 11 operations of Keras's."""
    return [
        A.Affine(shear=(-15, 15), p=1),
        A.Affine(translate_percent=(-0.3, 0.3), p=1),
        A.Rotate(30, p=1),
        A.RandomBrightnessContrast(0.5, 0, p=1),
        A.ColorJitter((1, 1), (1, 1), (0.5, 1), (0, 0), p=1),
        A.RandomBrightnessContrast(0, 0.5, p=1),
        A.Sharpen(p=1),
        A.Posterize(4, p=1),
        A.Solarize(p=1),
        A.AutoContrast(p=1),
        A.Equalize(p=1),
    ]


def rand_augment_albumentations():
    pick = A.SomeOf(rand_augment_steps(), 2, replace=True)
    return imagenet_albumentations(pick, A.Erasing(fill="random", p=0.25))


def simclr_keras():
    def two_crops(data):
        image = tf.io.decode_jpeg(data, channels=3)
        return resized_crop(image), resized_crop(image)

    view = in_turn(
        layers.RandomFlip("horizontal"),
        layers.RandomColorJitter((0, 255), 0.4, 0.4, (0.3, 0.7), 0.2),
        layers.RandomGrayscale(0.2),
        layers.RandomGaussianBlur(1.0, 9, (0.1, 1.0)),
    )
    return two_crops, lambda first, second: (view(first), view(second))


def simclr_tf():
    def view(data):
        x = tf.image.random_flip_left_right(resized_crop_tf(data)) / 255
        x = tf.image.random_contrast(tf.image.random_brightness(x, 0.4), 0.6, 1.4)
        x = tf.image.random_hue(tf.image.random_saturation(x, 0.6, 1.4), 0.1)
        x = tf.clip_by_value(x, 0, 1)
        if tf.random.uniform(()) < 0.2:
            x = tf.image.grayscale_to_rgb(tf.image.rgb_to_grayscale(x))
        if tf.random.uniform(()) < 0.5:
            x = blur_tf(x[None], 9, tf.random.uniform((), 0.1, 1))[0]
        return (x - MEAN) / STD

    return lambda data: (view(data), view(data)), None


def blur_tf(images, size, sigma):
    weights = tf.nn.softmax(
        -0.5 * tf.square((tf.range(size * 1.0) - size // 2) / sigma)
    )
    for shape in ((size, 1, 1, 1), (1, size, 1, 1)):
        kernel = tf.tile(tf.reshape(weights, shape), (1, 1, 3, 1))
        images = tf.nn.depthwise_conv2d(images, kernel, (1, 1, 1, 1), "SAME")
    return images


def simclr_albumentations():
    view = from_jpeg(
        A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=1),
        A.ToGray(p=0.2),
        A.GaussianBlur((9, 9), (0.1, 1.0), p=0.5),
    )

    def transform(data):
        image = decode_cv2(data)
        return view(image=image)["image"], view(image=image)["image"]

    return transform


def segmentation_keras():
    steps = (
        layers.RandomFlip("horizontal"),
        layers.RandomRotation(0.1),
        layers.RandomBrightness(0.2),
        layers.RandomContrast(0.2),
    )

    def transform(images, masks):
        batch = {"images": images, "segmentation_masks": masks}
        for step in steps:
            batch = step(batch)
        return normalise(batch["images"]), batch["segmentation_masks"]

    return None, transform


def warp_tf(images, transforms, interpolation="BILINEAR"):
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=transforms,
        output_shape=images.shape[1:3],
        fill_value=0.0,
        interpolation=interpolation,
        fill_mode="REFLECT",
    )


def affine_tf(images, angle=0.0, zoom=0.0, shift=0.0, shear=0.0):
    """Random transforms about the centre, with up to these magnitudes."""
    draws = tf.unstack(tf.random.uniform((5, tf.shape(images)[0]), -1, 1))
    size, scale, angle = images.shape[1], 1 + zoom * draws[0], angle * draws[1]
    cos, sin, centre = scale * tf.cos(angle), scale * tf.sin(angle), (size - 1) / 2
    skew = shear * draws[2] - sin
    x = centre * (1 - cos - skew) + shift * size * draws[3]
    y = centre * (1 - sin - cos) + shift * size * draws[4]
    return tf.stack([cos, skew, x, sin, cos, y, 0 * x, 0 * x], 1)


def segmentation_tf():
    def transform(images, masks):
        both = tf.image.random_flip_left_right(tf.concat([images, masks], -1))
        turn = affine_tf(images, angle=0.2 * math.pi)
        x = warp_tf(tf.cast(both[..., :3], tf.float32), turn)
        x = tf.image.random_contrast(tf.image.random_brightness(x, 51), 0.8, 1.2)
        x = tf.clip_by_value(x, 0, 255)
        return normalise_tf(x), warp_tf(both[..., 3:], turn, "NEAREST")

    return None, transform


def segmentation_albumentations():
    rotate = A.Rotate(36, border_mode=cv2.BORDER_REFLECT, p=1)
    transform = A.Compose(
        [A.HorizontalFlip(), rotate, A.RandomBrightnessContrast(p=1), A.Normalize()]
    )
    return lambda pair: tuple(transform(image=pair[0], mask=pair[1]).values())


def cifar_keras():
    shift = layers.RandomTranslation(0.125, 0.125)
    return None, in_turn(shift, layers.RandomFlip("horizontal"), layers.RandomErasing())


def erase_tf(images):
    batch, size = tf.shape(images)[0], images.shape[1]
    side = tf.sqrt(tf.random.uniform((2, batch, 1), 0.02, 0.33)) * size
    offsets = tf.range(size * 1.0) - tf.random.uniform((2, batch, 1)) * (size - side)
    rows, columns = tf.unstack((offsets >= 0) & (offsets < side))
    inside = rows[:, :, None, None] & columns[:, None, :, None]
    return tf.where(inside, tf.random.uniform(tf.shape(images), 0, 255), images)


def cifar_tf():
    def transform(images):
        x = warp_tf(tf.cast(images, tf.float32), affine_tf(images, shift=0.125))
        return normalise_tf(erase_tf(tf.image.random_flip_left_right(x)))

    return None, transform


def cifar_albumentations():
    shift = A.Affine(
        translate_percent=(-0.125, 0.125), border_mode=cv2.BORDER_REFLECT, p=1
    )
    erase = A.Erasing(fill="random", p=0.5)
    transform = A.Compose([shift, A.HorizontalFlip(), erase, A.Normalize()])
    return lambda image: transform(image=image)["image"]


_JPEGS = photos.jpegs(16)
_SCENES = photos.crops(16, 256)
RECIPES = (
    Recipe("ImageNet", _JPEGS, imagenet_keras, imagenet_tf, imagenet_albumentations),
    Recipe(
        "ImageNet+RandAugment",
        _JPEGS,
        rand_augment_keras,
        None,
        rand_augment_albumentations,
        difference="Keras picks its operations once for the whole batch",
        needs_optimizer=True,
        warm_up=30,
    ),
    Recipe(
        "SimCLR",
        _JPEGS,
        simclr_keras,
        simclr_tf,
        simclr_albumentations,
        difference="Keras goes through HSV twice, and blurs all to keep half",
    ),
    Recipe(
        "segmentation",
        (_SCENES, _SCENES[..., :1] // 32),
        segmentation_keras,
        segmentation_tf,
        segmentation_albumentations,
    ),
    Recipe("CIFAR", photos.crops(128, 32), cifar_keras, cifar_tf, cifar_albumentations),
)
