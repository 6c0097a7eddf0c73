"""The private parts of Keras that loaders need."""

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._patching import resolve

in_symbolic_scope = resolve("keras.src.backend.common.symbolic_scope:in_symbolic_scope")
require_attributes(
    {"keras:Layer": "_check_super_called", "keras:Layer.get_config": "_is_default"}
)
