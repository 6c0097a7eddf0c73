"""The private parts of Keras that the core needs."""

import importlib
import types
from collections.abc import Callable
from typing import Any

import keras

from keras_tfdata_patch._compat import UnsupportedBackendError
from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._older_keras import DATA_LAYER, OPS, shapeless
from keras_tfdata_patch._patching import MissingTargetError, resolve

NATIVE: str = keras.config.backend()
if NATIVE not in ("jax", "tensorflow", "torch"):
    raise UnsupportedBackendError(f"the '{NATIVE}' backend is not supported")

_TENSORFLOW = "keras.src.backend.tensorflow"
_tensorflow = importlib.import_module(_TENSORFLOW)

_SUBMODULES = [
    *(OPS + name for name in ("core", "image", "linalg", "math", "nn", "numpy")),
    "random",
    *(("ops", "rnn") if OPS else ()),
]

#: Each module in which Keras looks up ops, and that of the TensorFlow backend.
TENSORFLOW_MODULES: dict[str, types.ModuleType] = {
    "keras.src.backend": _tensorflow,
    _TENSORFLOW: _tensorflow,
    **{
        f"keras.src.backend.{backend}.{name}": resolve(f"{_TENSORFLOW}.{name}")
        for backend in (NATIVE, "tensorflow")
        for name in _SUBMODULES
    },
}


def tensorflow_op(family: str, name: str) -> Any:
    """The TensorFlow backend's function, or `None` if Keras has no such op yet.

    `family` is `core`, `image`, `linalg`, `math`, `nn`, `numpy` or `random`.
    """
    module = f"{_TENSORFLOW}.{'' if family == 'random' else OPS}{family}"
    function = vars(TENSORFLOW_MODULES[module]).get(name)
    public = keras.random if family == "random" else getattr(keras.ops, family, None)
    if function is None and any(hasattr(x, name) for x in (public, keras.ops, keras)):
        raise MissingTargetError(f"`{module}.{name}` is missing")
    return function


def family_of(op: Callable[..., Any]) -> str:
    """The `family` under which `tensorflow_op` finds `op`."""
    return op.__module__.rpartition(".")[2]


def is_tensorflow_op(value: object) -> bool:
    """Whether `value` is a function of Keras's TensorFlow backend."""
    return isinstance(value, types.FunctionType) and value.__module__.startswith(
        _TENSORFLOW
    )


_native_core = f"keras.src.backend.{NATIVE}.{OPS}core"
native_is_tensor = resolve(f"{_native_core}:is_tensor")
native_to_numpy = resolve(f"{_native_core}:convert_to_numpy")

_PREPROCESSING = "keras.src.layers.preprocessing"
KerasDataLayer = resolve(DATA_LAYER)
IMAGE_LAYER = (
    f"{_PREPROCESSING}.image_preprocessing.base_image_preprocessing_layer"
    ":BaseImagePreprocessingLayer"
)
ImageLayer = resolve(IMAGE_LAYER)
FeatureConcatenation = resolve(f"{_PREPROCESSING}.feature_space:TFDConcat")
get_global_attribute = resolve(
    "keras.src.backend.common.global_state:get_global_attribute"
)
current_path = resolve("keras.src.backend.common.name_scope:current_path")
get_keras_mask = resolve("keras.src.backend.common.masking:get_keras_mask")
set_keras_mask = resolve("keras.src.backend.common.masking:set_keras_mask")
get_stateless_scope = resolve(
    "keras.src.backend.common.stateless_scope:get_stateless_scope"
)
get_shapes_dict = resolve("keras.src.layers.layer:get_shapes_dict")
is_default = resolve("keras.src.utils.python_utils:is_default")
global_seed_generator = resolve("keras.src.random.seed_generator:global_seed_generator")
require_attributes(
    {
        "keras:Layer": (
            "_convert_input_args _flatten_layers _layers _maybe_build "
            "_non_trainable_variables _seed_generators _trainable_variables"
        ),
        "keras.random:SeedGenerator": "_initial_seed",
        "keras:Variable": "_dtype _initializer _maybe_autocast _value",
        "keras.src.trainers.data_adapters.tf_dataset_adapter:TFDatasetAdapter": (
            "_dataset"
        ),
        "keras.src.utils.backend_utils:DynamicBackend": "_backend",
    }
)
#: What holds the place of a Python value in a nest whose shapes Keras takes.
SHAPELESS = shapeless(get_shapes_dict)
