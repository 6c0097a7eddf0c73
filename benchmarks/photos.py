"""Pieces of the photographs that ship with scikit-image."""

import functools
import io
import itertools

import numpy as np
import PIL.Image
import skimage.data

MEAN = np.array([0.485, 0.456, 0.406], "float32")
STD = np.array([0.229, 0.224, 0.225], "float32")


@functools.cache
def _photos():
    return skimage.data.astronaut(), skimage.data.coffee(), skimage.data.rocket()


def crops(count, height, width=None):
    width, rng = width or height, np.random.default_rng(0)

    def crop(photo):
        y, x = rng.integers(0, np.subtract(photo.shape[:2], (height, width)))
        return photo[y : y + height, x : x + width]

    return np.stack([*map(crop, itertools.islice(itertools.cycle(_photos()), count))])


def _encode(image, file_format, mode="RGB"):
    file = io.BytesIO()
    PIL.Image.fromarray(image).convert(mode).save(file, file_format, quality=90)
    return file.getvalue()


def jpegs(count):
    """500x375, the commonest size in ImageNet."""
    return [_encode(image, "JPEG") for image in crops(count, 375, 500)]


def of_other_sizes(count):
    """Each has another size, around that one."""
    sizes = np.random.default_rng(0).integers((340, 440), (400, 512), (count, 2))
    pairs = zip(crops(count, 399, 511), sizes, strict=True)
    return [image[:height, :width].copy() for image, (height, width) in pairs]


def files(count, file_format, mode="RGB"):
    return [_encode(image, file_format, mode) for image in of_other_sizes(count)]
