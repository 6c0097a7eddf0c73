"""The private parts of Keras's `ExportArchive` and of `tf.saved_model.save`."""

from typing import Any

from keras.src.utils import module_utils
from tensorflow.python.trackable.resource import CapturableResource

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._compat.keras_internals import NATIVE
from keras_tfdata_patch._older_keras import archive_names
from keras_tfdata_patch._patching import resolve

GRAPH_VIEW = "tensorflow.python.saved_model.save:_AugmentedGraphView"

_MODULE = f"keras.src.backend.{NATIVE}.export"
(_NAME,) = (
    name
    for name, value in vars(resolve(_MODULE)).items()
    if name.endswith("ExportArchive") and value.__module__ == _MODULE
)
#: The class that holds the backend's part of an archive.
BACKEND_ARCHIVE = f"{_MODULE}:{_NAME}"
_backend_archive: Any = resolve(BACKEND_ARCHIVE)

_IS_BASE, TRACK_LAYER, ADD_ENDPOINT = archive_names(_backend_archive)
#: The class of the archive that users get.
ARCHIVE = "keras.export:ExportArchive" if _IS_BASE else BACKEND_ARCHIVE
#: The backend exports only whole layers, and those with `torch_xla`.
NEEDS_TORCH_XLA = "track_and_add_endpoint" in vars(_backend_archive)

input_signature_of = resolve("keras.src.export.export_utils:get_input_signature")

require_attributes(
    {
        ARCHIVE: "_convert_to_tf_variable",
        "keras.utils:FeatureSpace": "_feature_to_input",
        GRAPH_VIEW: "_children_cache",
        "tensorflow.python.ops.resource_variable_ops:ResourceVariable": (
            "_parent_trackable"
        ),
    }
)
