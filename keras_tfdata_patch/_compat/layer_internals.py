"""The private parts of Keras that the fixes of image ops and layers need."""

import keras

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._patching import resolve

IMAGE_LAYERS = "keras.src.layers.preprocessing.image_preprocessing"
IMAGE_OPS = "keras.src.ops.image"

densify_boxes = resolve(
    f"{IMAGE_LAYERS}.bounding_boxes.validation:densify_bounding_boxes"
)
_USED = densify_boxes.__code__.co_names
#: Older releases pad ragged labels to the shape of boxes, so to four for each image.
SWAPS_PADDED_SHAPES = [x for x in _USED if x.endswith("_shape")] == [
    "_classes_shape",
    "_box_shape",
]
#: Older releases have no method that images and masks share, and treat both alike.
BLENDS_MASKS = "_random_crop" not in vars(keras.layers.RandomCrop)
require_attributes(
    {
        "keras.utils:FeatureSpace": "_check_if_built",
        "keras.layers:RandomShear": "_get_shear_matrix",
        "keras.layers:RandomTranslation": "_get_translation_matrix",
        "keras.layers:RandomZoom": "_get_zoom_matrix",
    }
)


def has_image_op(name: str) -> bool:
    return hasattr(resolve(IMAGE_OPS), name)
