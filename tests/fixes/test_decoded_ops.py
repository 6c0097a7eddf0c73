"""Every image op takes what a decoder gives, and answers as the eager call does."""

import colorsys

import numpy as np
import pytest
import tensorflow as tf
from decoding import decoded, each_format, eagerly, laid_out, photo, row
from helpers import Dataset, mapped
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.once

PHOTOS = [photo(17, 23), photo(12, 13)]
CORNERS = np.float32([[0, 0], [0, 11], [11, 0], [11, 11]])
WARP = np.float32([1, 0.1, 0.3, -0.1, 0.9, 0.7, 0, 0])
CALLS = {
    "affine_transform": {"transform": WARP, "fill_mode": "nearest"},
    "crop_images": {
        "top_cropping": 1,
        "bottom_cropping": 2,
        "right_cropping": 1,
        "target_width": 5,
    },
    "elastic_transform": {"alpha": 0.0, "sigma": 1.0},
    "extract_patches": {"size": (3, 2), "strides": (2, 3), "padding": "same"},
    "extract_patches:dilated": {"size": 2, "strides": 1, "dilation_rate": 2},
    "gaussian_blur": {"kernel_size": (3, 3), "sigma": (0.7, 0.7)},
    "hsv_to_rgb": {},
    "pad_images": {
        "top_padding": 1,
        "target_height": 20,
        "right_padding": 1,
        "left_padding": 2,
    },
    "perspective_transform": {"start_points": CORNERS, "end_points": CORNERS * 1.13},
    "resize": {"size": (7, 9)},
    "resize:crop": {"size": (7, 7), "crop_to_aspect_ratio": True},
    "resize:pad": {"size": (7, 5), "pad_to_aspect_ratio": True},
    "rgb_to_grayscale": {},
    "rgb_to_hsv": {},
}
FLOATS_ONLY = ("hsv_to_rgb", "rgb_to_hsv")
#: These stand for the others in a quick run.
QUICK = ("crop_images", "extract_patches", "gaussian_blur", "pad_images", "resize")
each_call = pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pytest.mark.core if x in QUICK else pytest.mark.slow)
        for x in CALLS
    ],
)


def call_of(name, data_format="channels_last", dtype=None):
    op = getattr(ops.image, name.partition(":")[0])

    def call(x):
        if name in FLOATS_ONLY:
            x = ops.cast(ops.cast(x, "float32") / 256, dtype or "float32")
        x = ops.cast(x, dtype) if dtype else x
        return op(x, **CALLS[name], data_format=data_format)

    return call


def assert_right(actual, name, image, data_format="channels_last"):
    """Compares with the eager call on float32, to within the dtype's rounding."""
    expected = eagerly(call_of(name, data_format), np.float32(image))
    assert actual.shape == expected.shape
    if actual.dtype.kind == "u":
        # Keras itself rounds some of these down.
        assert_allclose(actual, expected, rtol=1e-4, atol=1)
    else:
        assert_allclose(actual, expected, 1e-3, 2e-3 if name in FLOATS_ONLY else 0.02)


@each_call
@each_format
def test_uint8_in_which_no_size_is_known(name, data_format):
    images = decoded(*PHOTOS, channels=0, data_format=data_format)
    outputs = images.map(call_of(name, data_format)).as_numpy_iterator()
    for actual, image in zip(outputs, PHOTOS, strict=True):
        assert actual.dtype == ("float32" if name in FLOATS_ONLY else "uint8")
        assert_right(actual, name, laid_out(image, data_format), data_format)


@each_call
@each_format
def test_ragged_batches(name, data_format):
    batches = decoded(*PHOTOS, data_format=data_format).ragged_batch(2)
    actual = batches.map(call_of(name, data_format)).get_single_element()
    assert isinstance(actual, tf.Tensor) == name.startswith("resize")
    for i, image in enumerate(PHOTOS):
        image = laid_out(image, data_format)
        assert_right(row(actual, i)[0], name, image, data_format)


@each_call
@pytest.mark.parametrize("dtype", ["float16", "uint16"])
def test_other_dtypes_are_kept(name, dtype):
    dtype = "float16" if name in FLOATS_ONLY else dtype
    outputs = decoded(PHOTOS[0]).map(call_of(name, dtype=dtype))
    assert outputs.element_spec.shape[-1] is not None
    actual = outputs.get_single_element().numpy()
    assert actual.dtype == dtype
    assert_right(actual, name, PHOTOS[0])


@pytest.mark.core
@pytest.mark.parametrize("name", ["crop_images", "pad_images"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_margins_and_sizes_that_are_tensors(name, dtype):
    given = {key: np.array(value, dtype) for key, value in CALLS[name].items()}
    actual = mapped(lambda x, kw: getattr(ops.image, name)(x, **kw), (PHOTOS[0], given))
    assert_array_equal(actual, eagerly(call_of(name), PHOTOS[0]), strict=True)


@pytest.mark.core
@pytest.mark.parametrize("padding", ["valid", "same"])
def test_patches_of_a_size_that_is_a_tensor(padding):
    def quarters(x):
        height, width, _ = ops.shape(x)
        return ops.image.extract_patches(x, (height // 2, width // 2), padding=padding)

    actual = decoded(PHOTOS[0]).map(quarters).get_single_element()
    assert_array_equal(actual, eagerly(quarters, np.float32(PHOTOS[0])))


@pytest.mark.core
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("dtype", ["int32", "float16", "float32"])
def test_pixels_are_not_cast_to_the_dtype_of_their_coordinates(dtype, order):
    def sample(x):
        return ops.image.map_coordinates(x, np.array([[1, 0], [0, 1]], dtype), order)

    pixels = np.float32([[0, 0.2501], [2501, 0]])
    assert_array_equal(mapped(sample, pixels), pixels[[1, 0], [0, 1]], strict=True)
    if order == 0:
        ids = np.int32([[0, 2**24 + 1], [3, 0]])
        assert_array_equal(mapped(sample, ids), ids[[1, 0], [0, 1]], strict=True)


@pytest.mark.core
def test_a_crop_at_a_varying_offset_has_a_static_size():
    def crop(image, at):
        return ops.image.crop_images(image, at, at, target_height=4, target_width=5)

    crops = Dataset.zip(decoded(*PHOTOS), Dataset.range(2, 4)).map(crop)
    assert crops.element_spec.shape == (4, 5, 3)
    assert_array_equal(list(crops)[1], PHOTOS[1][3:7, 3:8])


@pytest.mark.core
@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda x: ops.image.crop_images(x, 9, 0, 9, 0), "target_height"),
        (lambda x: ops.image.crop_images(x, 9, 0, None, 0, 9), "bottom_cropping"),
        (lambda x: ops.image.pad_images(x, 0, 0, None, 0, 5), "bottom_padding"),
        (lambda x: ops.image.extract_patches(x, 18), "size of a patch"),
    ],
)
def test_a_window_that_does_not_fit_is_an_error(fn, name):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{name} must be >= 0"):
        decoded(PHOTOS[0]).map(fn).get_single_element()


@pytest.mark.core
@pytest.mark.parametrize("name", ["resize", "resize:crop", "resize:pad"])
@pytest.mark.parametrize("form", [lambda size: size, lambda size: (size[0], size[1])])
def test_resize_to_a_size_that_is_a_tensor(name, form):
    def resize(image, size):
        return ops.image.resize(image, **CALLS[name] | {"size": form(size)})

    actual = mapped(resize, (PHOTOS[0], np.int64(CALLS[name]["size"])))
    assert_right(actual, name, PHOTOS[0])


@pytest.mark.core
def test_each_image_of_a_ragged_batch_takes_its_own_transform():
    shifts = np.float32([[1, 0, i, 0, 1, 0, 0, 0] for i in (1, 2)])
    batch = decoded(*PHOTOS).ragged_batch(2)
    actual = batch.map(lambda x: ops.image.affine_transform(x, shifts))
    for i, image in enumerate(PHOTOS):
        moved = row(actual.get_single_element(), i)[0]
        assert_array_equal(moved[:, : -1 - i], image[:, 1 + i :])


@pytest.mark.slow
def test_boolean_masks_are_resized_and_warped():
    mask = PHOTOS[0] > 127

    def move(x):
        x = ops.image.affine_transform(x, WARP * 1.01, "nearest")
        return ops.image.resize(x, (34, 46), "nearest")

    expected = eagerly(move, np.float32(mask)) > 0
    assert_array_equal(mapped(move, mask), expected, strict=True)


@pytest.mark.core
def test_grey_files_among_colour_ones_stay_grey():
    grey = photo(4, 5, 1)
    outputs = decoded(grey, PHOTOS[0], channels=0).map(ops.image.rgb_to_grayscale)
    assert outputs.element_spec.shape[-1] == 1
    assert_array_equal(next(iter(outputs)), grey)


@pytest.mark.core
def test_hues_wrap_around():
    hues = np.linspace(-1.5, 2.5, 41)
    hsv = np.float32([[[hue, 0.8, 0.9] for hue in hues]])
    expected = [[colorsys.hsv_to_rgb(hue % 1, 0.8, 0.9) for hue in hues]]
    assert_allclose(mapped(ops.image.hsv_to_rgb, hsv), expected, atol=1e-5)


@pytest.mark.core
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_patches_of_volumes(data_format):
    volumes = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 7, 4), "uint8")

    def patches(x):
        return ops.image.extract_patches_3d(x, (2, 3, 2), 2, 1, "same", data_format)

    if not hasattr(ops.image, "extract_patches_3d"):
        pytest.skip("This Keras has no patches of volumes")
    expected = eagerly(patches, np.float32(volumes)).astype("uint8")
    assert_array_equal(mapped(patches, volumes), expected, strict=True)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(ops.image, "ssim"), reason="This Keras has none")
def test_similarity_and_edges_of_a_ragged_batch():
    def measure(x):
        floats = ops.cast(x, "float32")
        return ops.image.ssim(floats, 255 - floats, 255.0), ops.image.sobel_edges(x)

    batch = decoded(*PHOTOS).ragged_batch(2)
    outputs = batch.map(measure).get_single_element()
    for i, image in enumerate(PHOTOS):
        similarity, edges = row(outputs, i)
        expected = eagerly(measure, np.float32(image)[None])
        assert_allclose(similarity, expected[0], atol=1e-4)
        # The backends disagree at the border.
        assert_allclose(edges[:, 1:-1, 1:-1], expected[1][:, 1:-1, 1:-1], strict=True)


@pytest.mark.slow
def test_scale_and_translate_to_a_size_that_is_a_tensor():
    def double(x):
        height, width, channels = ops.shape(x)
        return ops.image.scale_and_translate(
            x,
            (height * 2, width * 2, channels),
            np.float32([2, 2]),
            np.float32([0, 0]),
            (0, 1),
            "linear",
        )

    actual = decoded(PHOTOS[0], channels=0).map(double).get_single_element()
    assert actual.dtype == tf.uint8
    assert_allclose(actual, eagerly(double, np.float32(PHOTOS[0])), atol=0.51)


@pytest.mark.skipif(
    not hasattr(ops.image, "reconstruct_patches"), reason="This Keras has none"
)
@pytest.mark.parametrize(
    ("padding", "strides", "sized"),
    [("same", 3, True), ("same", 2, True), ("valid", 3, False), ("valid", 1, False)],
)
def test_patches_are_put_together_again(padding, strides, sized):
    def round_trip(x):
        patches = ops.image.extract_patches(x, 3, strides, padding=padding)
        size = ops.shape(x)[:2] if sized else None
        return ops.image.reconstruct_patches(patches, 3, size, strides, padding)

    image = photo(9, 12)
    actual = decoded(image).map(round_trip).get_single_element()
    assert_array_equal(actual, image, strict=True)
