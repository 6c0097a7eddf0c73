"""The Keras internals that we use, and all that differs between releases.

Releases are told apart by their layout, never by their version string.
"""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras.src import backend as _backend
from keras.src.backend import config as _config
from keras.src.backend.common import dtypes as _dtypes

from keras_tfdata_patch._compat import UnsupportedBackendError
from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._patching import MissingTargetError, resolve

NATIVE: str = _config.backend()
if NATIVE not in ("jax", "tensorflow", "torch"):
    raise UnsupportedBackendError(f"the '{NATIVE}' backend is not supported")

_TENSORFLOW = "keras.src.backend.tensorflow"
_tensorflow = importlib.import_module(_TENSORFLOW)

# 3.16 moved `backend.numpy` and its siblings to `backend.ops.numpy`.
_OPS = "ops." if hasattr(_tensorflow, "ops") else ""
HAS_OPS_PACKAGE = bool(_OPS)
HAS_CALL_FN = hasattr(resolve("keras.src.ops.operation"), "ElementwiseUnaryOperation")
HAS_X64_MODE = hasattr(_config, "x64_mode")
USES_NNX = hasattr(_config, "is_nnx_enabled") and _config.is_nnx_enabled()
HAS_GRAD = hasattr(keras.ops, "grad")

_SUBMODULES = [
    *(_OPS + name for name in ("core", "image", "linalg", "math", "nn", "numpy")),
    "random",
    *(("ops", "rnn") if _OPS else ()),
]

#: Each module in which Keras looks up ops, and its TensorFlow counterpart.
TENSORFLOW_TWINS: dict[str, types.ModuleType] = {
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
    module = f"{_TENSORFLOW}.{'' if family == 'random' else _OPS}{family}"
    function = vars(TENSORFLOW_TWINS[module]).get(name)
    public = keras.random if family == "random" else getattr(keras.ops, family, None)
    if function is None and any(hasattr(x, name) for x in (public, keras.ops, keras)):
        raise MissingTargetError(f"`{module}.{name}` is missing")
    return function


def family_of(op: Callable[..., Any]) -> str:
    """The `family` under which `tensorflow_op` finds `op`."""
    return op.__module__.rpartition(".")[2]


def draw_seed(seed: Any) -> Any:
    """The seed that a draw of the TensorFlow backend would hand to TensorFlow."""
    module = TENSORFLOW_TWINS[f"{_TENSORFLOW}.random"]
    return module._cast_seed(module.draw_seed(seed))


_histogram = vars(TENSORFLOW_TWINS[f"{_TENSORFLOW}.{_OPS}numpy"]).get("histogram")
#: Before 3.12, `histogram` reads its edges into Python, which a graph cannot.
HISTOGRAM_IS_EAGER = _histogram is not None and "tolist" in _histogram.__code__.co_names


def is_tensorflow_op(value: object) -> bool:
    """Whether `value` is a function of Keras's TensorFlow backend."""
    return isinstance(value, types.FunctionType) and value.__module__.startswith(
        _TENSORFLOW
    )


_native_core = f"keras.src.backend.{NATIVE}.{_OPS}core"
native_is_tensor = resolve(f"{_native_core}:is_tensor")
native_to_numpy = resolve(f"{_native_core}:convert_to_numpy")
native_output_spec = _backend.compute_output_spec
tensorflow_output_spec = _tensorflow.compute_output_spec


def op_path(cls: type) -> str | None:
    """A name such as `numpy:Reshape`, if `cls` is the class of a `keras.ops` op."""
    package, _, module = cls.__module__.rpartition(".")
    is_op = package == "keras.src.ops" and not issubclass(cls, keras.Function)
    return f"{module}:{cls.__name__}" if is_op else None


def op_class(path: str) -> Any:
    """The inverse of `op_path`. The name may come from a file."""
    module, _, name = path.partition(":")
    cls: Any = getattr(sys.modules.get(f"keras.src.ops.{module}"), name, None)
    is_operation = isinstance(cls, type) and issubclass(cls, keras.Operation)
    if not (is_operation and op_path(cls)):
        raise ValueError(f"This release of Keras has no op '{path}'.")
    return cls


_PREPROCESSING = "keras.src.layers.preprocessing"
#: The base class of Keras's preprocessing layers, which 3.12 renamed.
DATA_LAYER = (
    f"{_PREPROCESSING}.tf_data_layer:TFDataLayer"
    if hasattr(resolve(_PREPROCESSING), "tf_data_layer")
    else f"{_PREPROCESSING}.data_layer:DataLayer"
)
KerasDataLayer = resolve(DATA_LAYER)
ImageLayer = resolve(
    "keras.src.layers.preprocessing.image_preprocessing."
    "base_image_preprocessing_layer:BaseImagePreprocessingLayer"
)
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
in_symbolic_scope = resolve("keras.src.backend.common.symbolic_scope:in_symbolic_scope")
get_shapes_dict = resolve("keras.src.layers.layer:get_shapes_dict")
is_default = resolve("keras.src.utils.python_utils:is_default")
global_seed_generator = resolve("keras.src.random.seed_generator:global_seed_generator")
require_attributes(
    {
        "keras:Function": (
            "_assert_input_compatibility _inputs _nodes_by_depth _outputs_struct "
            "_run_through_graph"
        ),
        "keras:Layer": (
            "_allow_non_tensor_positional_args _call_has_training_arg _call_signature "
            "_check_super_called _convert_input_args _flatten_layers _inbound_nodes "
            "_maybe_build"
        ),
        "keras.random:SeedGenerator": "_initial_seed",
        "keras:Sequential": "_functional",
        "keras:Variable": "_dtype _initializer _maybe_autocast _value",
        "keras.layers:Lambda": "_output_shape",
        f"{_TENSORFLOW}.random": "_cast_seed draw_seed",
        "keras.src.layers.layer:Layer.get_config": "_is_default",
        "keras.src.ops.node:Node": "_keras_history",
        "keras.src.trainers.data_adapters.tf_dataset_adapter:TFDatasetAdapter": (
            "_dataset"
        ),
        "keras.src.utils.backend_utils:DynamicBackend": "_backend",
    }
)


def _stand_in_for_values() -> Any:
    nest = types.SimpleNamespace(
        tensor_arguments_dict={"x": [None]}, nested_tensor_argument_names=["x"]
    )
    try:
        get_shapes_dict(nest)
    except AttributeError:
        # 3.12 asks even `None` for its shape.
        return keras.KerasTensor((), name="python_value")
    return None


#: What holds the place of a Python value in a nest whose shapes Keras takes.
SHAPELESS = _stand_in_for_values()


def native_keeps_64_bits(has_dtype: Callable[[np.dtype[Any]], bool]) -> bool:
    """Whether native ops promote to 64 bits when an argument has them."""
    if _dtypes.result_type("float64") != "float64":
        return False
    # 3.10 never narrows a dtype itself, and leaves that to the backend.
    return HAS_X64_MODE or has_dtype(np.dtype("float64"))


def answer_explicit_x64(applies: Callable[[], bool]) -> Callable[[Any], Any]:
    """A `Patch.replace` that keeps 64-bit dtypes wherever `applies()`."""

    # Every op asks for the mode. Unlike a new function, a new class of the module
    # can come and go without `torch.compile` noticing.
    def config_class(module_class: type) -> type:
        look_up: Callable[..., Any] = module_class.__getattribute__

        class Config(module_class):
            def __getattribute__(self, name: str) -> Any:
                if name == "x64_mode" and applies():
                    return lambda: "explicit_x64"
                return look_up(self, name)

        return Config

    class Narrowing(dict[str, str]):
        def get(self, dtype: str, default: Any = None) -> Any:
            if dtype in ("int64", "float64") and applies():
                return dtype
            return super().get(dtype, default)

    return config_class if HAS_X64_MODE else Narrowing


#: Where the patch that `answer_explicit_x64` makes belongs.
X64_TARGET = (
    ("keras.src.backend.config", "__class__")
    if HAS_X64_MODE
    else ("keras.src.backend.common.dtypes", "BIT64_TO_BIT32_DTYPE")
)
