"""Each of Keras's image layers, from uint8 photos to float32."""

import math

import albumentations as A
import cv2
import numpy as np
import photos
import recipes
import tensorflow as tf
from keras import layers, ops
from recipes import Recipe, affine_tf, warp_tf

_IMAGES = photos.crops(16, 224)
_REFLECT = {"border_mode": cv2.BORDER_REFLECT, "p": 1}
_SAME = (1, 1)


def _case(name, arguments, peer, by_hand=None, **notes):
    """`peer` is an Albumentations transform, and `by_hand` takes a float batch."""

    def in_keras():
        layer = getattr(layers, name)(*arguments)
        return None, lambda images: ops.cast(layer(images), "float32")

    def in_tf():
        return None, lambda images: by_hand(tf.cast(images, tf.float32))

    def in_albumentations():
        transform = A.Compose([peer])
        return lambda image: transform(image=image)["image"].astype(np.float32)

    return Recipe(
        name, _IMAGES, in_keras, by_hand and in_tf, peer and in_albumentations, **notes
    )


def _warp(**magnitudes):
    return lambda x: warp_tf(x, affine_tf(x, **magnitudes))


def _clip(x):
    return tf.clip_by_value(x, 0, 255)


def _per_image(x, low=0.0, high=1.0):
    return tf.random.uniform((tf.shape(x)[0], 1, 1, 1), low, high)


def _auto_contrast(x):
    low, high = tf.reduce_min(x, (1, 2), True), tf.reduce_max(x, (1, 2), True)
    return (x - low) * tf.math.divide_no_nan(255.0, high - low)


def _equalize(x):
    def channel(values):
        cdf = tf.cumsum(tf.histogram_fixed_width(values, (0, 255), 256))
        return tf.gather(tf.cast(255 * (cdf / cdf[-1]), tf.float32), values)

    return tf.stack([*map(channel, tf.unstack(tf.cast(x, tf.int32), axis=-1))], -1)


def _sharpen(x):
    kernel = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], "float32") / 13
    kernel = np.tile(kernel[..., None, None], (1, 1, 3, 1))
    smooth = tf.nn.depthwise_conv2d(x, kernel, (1, 1, 1, 1), "SAME")
    return _clip(x + _per_image(x, -1, 1) * (smooth - x))


def _jitter(x):
    x = tf.image.random_contrast(tf.image.random_brightness(x, 51), 0.8, 1.2)
    return _clip(tf.image.random_hue(tf.image.random_saturation(x, 0.6, 1.4), 0.1))


def _mix_up(x):
    return x + _per_image(x) * (tf.roll(x, 1, 0) - x)


_grey = tf.image.rgb_to_grayscale
_CASES = (
    _case("AugMix", (), None, needs_optimizer=True, warm_up=6),
    _case("AutoContrast", (), A.AutoContrast(p=1), _auto_contrast),
    _case(
        "CenterCrop", (192, 192), A.CenterCrop(192, 192), lambda x: x[:, 16:208, 16:208]
    ),
    _case(
        "ContrastLimitedAdaptiveHistogramEqualization",
        (),
        A.CLAHE(p=1),
        difference="Keras equalises three channels, and Albumentations the lightness",
        needs_optimizer=True,
    ),
    _case("CutMix", (), None),
    _case(
        "Equalization",
        (),
        A.Equalize(p=1),
        _equalize,
    ),
    _case("MixUp", (), None, _mix_up),
    _case("Mosaic", (), None),
    _case(
        "RandAugment",
        (),
        A.SomeOf(recipes.rand_augment_steps(), 2, replace=True),
        difference="Keras picks its operations once for the whole batch",
        warm_up=30,
    ),
    _case(
        "RandomBrightness",
        (0.2,),
        A.RandomBrightnessContrast(0.2, 0, p=1),
        lambda x: _clip(tf.image.random_brightness(x, 51)),
    ),
    _case(
        "RandomColorDegeneration",
        (0.5,),
        A.ColorJitter(_SAME, _SAME, (0.5, 1), (0, 0), p=1),
        lambda x: x + _per_image(x, 0, 0.5) * (_grey(x) - x),
    ),
    _case(
        "RandomColorJitter",
        ((0, 255), 0.2, 0.2, (0.3, 0.7), 0.2),
        A.ColorJitter(0.2, 0.2, 0.4, 0.1, p=1),
        _jitter,
        difference="Keras goes through HSV twice",
    ),
    _case(
        "RandomContrast",
        (0.2,),
        A.RandomBrightnessContrast(0, 0.2, p=1),
        lambda x: _clip(tf.image.random_contrast(x, 0.8, 1.2)),
        difference="Keras takes each channel's mean first",
    ),
    _case(
        "RandomCrop",
        (192, 192),
        A.RandomCrop(192, 192),
        lambda x: tf.image.random_crop(x, (tf.shape(x)[0], 192, 192, 3)),
    ),
    _case(
        "RandomElasticTransform",
        ((1, 1), 0.5),
        A.ElasticTransform(11, 5.6, **_REFLECT),
    ),
    _case(
        "RandomErasing",
        ((1, 1),),
        A.Erasing(fill="random", p=1),
        recipes.erase_tf,
        difference="Keras fills the box with normal noise, through a mask of the image",
    ),
    _case(
        "RandomFlip",
        ("horizontal",),
        A.HorizontalFlip(),
        tf.image.random_flip_left_right,
    ),
    _case(
        "RandomGaussianBlur",
        ((1, 1), 5),
        A.GaussianBlur((5, 5), (0.1, 1), p=1),
        lambda x: recipes.blur_tf(x, 5, tf.random.uniform((), 0.1, 1)),
    ),
    _case(
        "RandomGrayscale",
        (0.5,),
        A.ToGray(p=0.5),
        lambda x: tf.where(_per_image(x) < 0.5, _grey(x), x),
    ),
    _case(
        "RandomHue",
        (0.2,),
        A.HueSaturationValue(18, 0, 0, p=1),
        lambda x: tf.image.random_hue(x, 0.1),
    ),
    _case(
        "RandomInvert",
        ((0.5, 0.5),),
        A.InvertImg(),
        lambda x: tf.where(_per_image(x) < 0.5, 255 - x, x),
    ),
    _case("RandomPerspective", ((1, 1), 0.3), A.Perspective(p=1)),
    _case("RandomPosterization", (4,), A.Posterize(4, p=1), lambda x: x // 16 * 16),
    _case("RandomRotation", (0.1,), A.Rotate(36, **_REFLECT), _warp(angle=math.pi / 5)),
    _case(
        "RandomSaturation",
        ((0.3, 0.7),),
        A.HueSaturationValue(0, 50, 0, p=1),
        lambda x: tf.image.random_saturation(x, 0.4, 2.3),
    ),
    _case("RandomSharpness", (1.0,), A.Sharpen(p=1), _sharpen),
    _case(
        "RandomShear",
        (0.2, 0.2),
        A.Affine(shear=(-11, 11), **_REFLECT),
        _warp(shear=0.2),
    ),
    _case(
        "RandomTranslation",
        (0.2, 0.2),
        A.Affine(translate_percent=(-0.2, 0.2), **_REFLECT),
        _warp(shift=0.2),
    ),
    _case("RandomZoom", (0.2,), A.Affine((0.8, 1.2), **_REFLECT), _warp(zoom=0.2)),
    _case("Rescaling", (1 / 255,), A.ToFloat(), lambda x: x / 255),
    _case(
        "Resizing",
        (160, 160),
        A.Resize(160, 160),
        lambda x: tf.image.resize(x, (160, 160)),
    ),
    _case(
        "Solarization",
        (0.0, 0.5),
        A.Solarize(p=1),
        lambda x: tf.where(x < _per_image(x, 0, 128), x, 255 - x),
    ),
)
LAYERS = [case for case in _CASES if hasattr(layers, case.name)]
