"""The private parts of Keras that the fixes of image ops and layers need."""

import keras

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._patching import resolve

IMAGE_LAYERS = "keras.src.layers.preprocessing.image_preprocessing"
IMAGE_OPS = "keras.src.ops.image"
unchecked_resize = resolve(f"{IMAGE_OPS}:_resize")

#: Older releases have no method that images and masks share, and treat both alike.
BLENDS_MASKS = "_random_crop" not in vars(keras.layers.RandomCrop)
require_attributes(
    {
        "keras.utils:FeatureSpace": "_check_if_built",
        "keras:Operation": "_auto_config",
        "keras.layers:RandomShear": "_get_shear_matrix",
        "keras.layers:RandomTranslation": "_get_translation_matrix",
        "keras.layers:RandomZoom": "_get_zoom_matrix",
    }
)


def has_image_op(name: str) -> bool:
    return hasattr(resolve(IMAGE_OPS), name)
