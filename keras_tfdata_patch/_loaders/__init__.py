"""`Transform` and `DataLayer`, for the threads and processes of any loader."""

from keras_tfdata_patch._loaders import pickling
from keras_tfdata_patch._loaders.data_layer import DataLayer
from keras_tfdata_patch._loaders.transform import Transform
from keras_tfdata_patch._patching import Patch

__all__ = ["DataLayer", "Transform"]

PATCHES = (
    Patch(
        "keras.src.saving.keras_saveable:KerasSaveable",
        "__reduce__",
        pickling.remember_origin,
        reason="A `DataLayer` that is pickled for each task would repeat its draws.",
    ),
)
