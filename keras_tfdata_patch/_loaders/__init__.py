"""`Transform` and `DataLayer`, for the threads and processes of any loader."""

from keras_tfdata_patch._loaders import pickling
from keras_tfdata_patch._loaders.data_layer import DataLayer
from keras_tfdata_patch._loaders.transform import Transform

__all__ = ["DataLayer", "Transform"]
