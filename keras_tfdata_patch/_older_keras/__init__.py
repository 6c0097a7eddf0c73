"""All code for the releases of Keras before the newest, from 3.10 on.

This module says how the installed release is laid out, and `fixes` closes the
faults that later releases have closed themselves. Releases are told apart by their
layout, never by their version string. Nothing here fails if a name is missing:
that is for the part which uses the name to find out.
"""

import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._patching import MissingTargetError, resolve


def _find(target: str) -> Any:
    try:
        return resolve(target)
    except MissingTargetError:
        return None


def _uses_name(function: Any, name: str) -> bool:
    return function is not None and name in function.__code__.co_names


_tensorflow = importlib.import_module("keras.src.backend.tensorflow")
#: 3.16 moved `backend.numpy` and its siblings to `backend.ops.numpy`.
OPS = "ops." if hasattr(_tensorflow, "ops") else ""
IS_BEFORE_3_16 = not OPS
HAS_CALL_FN = bool(_find("keras.src.ops.operation:ElementwiseUnaryOperation"))
HAS_X64_MODE = bool(_find("keras.src.backend.config:x64_mode"))
HAS_GRAD = hasattr(keras.ops, "grad")
USES_NNX = hasattr(keras.config, "is_nnx_enabled") and keras.config.is_nnx_enabled()

_PREPROCESSING = "keras.src.layers.preprocessing"
#: The base class of Keras's preprocessing layers, which 3.12 renamed.
DATA_LAYER = f"{_PREPROCESSING}.tf_data_layer:TFDataLayer"
if not _find(DATA_LAYER):
    DATA_LAYER = f"{_PREPROCESSING}.data_layer:DataLayer"
#: The method by which JAX's `fit` assigns what it has trained. 3.16 renamed it.
STATE_SYNC = "state_sync"
if not hasattr(keras.Model, STATE_SYNC) and hasattr(keras.Model, "jax_state_sync"):
    STATE_SYNC = "jax_state_sync"

_jax_iterator = _find(
    "keras.src.trainers.data_adapters.tf_dataset_adapter:"
    "TFDatasetAdapter.get_jax_iterator"
)
#: On JAX, one item of an iterator holds all the batches of one execution.
STACKS_STEPS = bool(_jax_iterator) and (
    "super_batch" in inspect.signature(_jax_iterator).parameters
)
#: Older releases have no method that images and masks share, and treat both alike.
BLENDS_MASKS = "_random_crop" not in vars(keras.layers.RandomCrop)
FLATTENS_STATICALLY = _uses_name(keras.layers.Flatten.call, "compute_output_shape")
LEAVES_OUT_SPARSE = not _uses_name(keras.layers.CategoryEncoding.get_config, "sparse")
#: Before 3.12, `histogram` reads its edges into Python, which a graph cannot.
HISTOGRAM_IS_EAGER = _uses_name(
    _find(f"{_tensorflow.__name__}.{OPS}numpy:histogram"), "tolist"
)


def archive_names(backend_archive: type) -> tuple[bool, str, str]:
    """Says if `ExportArchive` derives from the backend's, and names two methods."""
    if issubclass(keras.export.ExportArchive, backend_archive):
        return True, "_track_layer", "add_endpoint"
    return False, "_backend_track_layer", "_backend_add_endpoint"


def chosen_by_rand_augment(transformation: Any) -> tuple[dict[str, Any], Any]:
    """Returns the draws of `RandAugment`'s layers, and the layer of each step."""
    if "layer_idxes" in transformation:
        return transformation["transforms"], transformation["layer_idxes"]
    return transformation, list(range(len(transformation)))  # Only the chosen ones.


def shapeless(get_shapes_dict: Callable[[Any], Any]) -> Any:
    """Returns what can stand for a Python value in a nest whose shapes Keras takes."""
    nest = types.SimpleNamespace(
        tensor_arguments_dict={"x": [None]}, nested_tensor_argument_names=["x"]
    )
    try:
        get_shapes_dict(nest)
    except AttributeError:  # 3.12 asks even `None` for its shape.
        return keras.KerasTensor((), name="python_value")
    return None


def narrowing_table(applies: Callable[[], bool]) -> type:
    """Returns a class for the table by which releases without `x64_mode` narrow."""

    class Narrowing(dict[str, str]):
        def get(self, dtype: str, default: Any = None) -> Any:
            if dtype in ("int64", "float64") and applies():
                return dtype
            return super().get(dtype, default)

    return Narrowing


def without_size_check(resize: Callable[..., Any], size: Any) -> Callable[..., Any]:
    """Returns `ops.image.resize` without the Python `if` of 3.14 and 3.15."""
    if IS_BEFORE_3_16 and any(map(tf.is_symbolic_tensor, tf.nest.flatten(size))):
        return resolve("keras.src.ops.image:_resize")
    return resize
