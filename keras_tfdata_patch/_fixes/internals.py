"""The private parts of Keras that fixes call.

None is looked up at import, so one that has moved takes no other fix with it.
"""

from typing import Any

from keras_tfdata_patch._patching import resolve

IMAGE_OPS = "keras.src.ops.image"
#: The attributes that are checked before the fixes of a class are installed.
NEEDS = {
    "keras.layers:RandomColorJitter": "_auto_config",
    "keras.layers:Normalization": "_reduce_axis",
    "keras:Sequential": "_functional",
    "keras.layers:RandomShear": "_get_shear_matrix",
    "keras.layers:RandomTranslation": "_get_translation_matrix",
    "keras.layers:RandomZoom": "_get_zoom_matrix",
    "keras.layers:TextVectorization": "_encoding _split _standardize",
    "keras.src.models.functional:Functional": "_inputs _nodes_by_depth",
}


def has_image_op(name: str) -> bool:
    return hasattr(resolve(IMAGE_OPS), name)


def in_symbolic_scope() -> bool:
    return resolve("keras.src.backend.common.symbolic_scope:in_symbolic_scope")()


def draw_seed(seed: Any) -> Any:
    """Returns the seed that a draw of the TensorFlow backend hands to TensorFlow."""
    module = "keras.src.backend.tensorflow.random"
    return resolve(f"{module}:_cast_seed")(resolve(f"{module}:draw_seed")(seed))
