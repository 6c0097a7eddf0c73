"""Gives the inputs of a `FeatureSpace` the dtypes of the data that it was trained on.

Keras makes them int32 and float32, whatever the data. Where `adapt` has not seen
the data, they get 64 bits, which lose nothing.
"""

from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Layer
from keras_tfdata_patch._dispatch.layers import runs_user_code
from keras_tfdata_patch._patching import Function, around

_SPACE = "keras.utils:FeatureSpace"
_WIDE = {"int32": "int64", "float32": "float64"}
#: An attribute of a feature, and a key beside its config, which plain Keras ignores.
_DTYPE = "_tfdata_dtype"


@around(_SPACE, "_feature_to_input")
def _make_input(original: Function, space: Layer, name: str, feature: Any) -> Any:
    """An export would cut large ids to 32 bits."""
    dtype = getattr(feature, _DTYPE, None)
    if dtype is None and not runs_user_code(feature.preprocessor):
        dtype = _WIDE.get(feature.dtype)
    return original(space, name, SimpleNamespace(dtype=dtype or feature.dtype))


@around(_SPACE, "adapt")
def _adapt(
    original: Function, space: Layer, dataset: Any, *args: Any, **kw: Any
) -> Any:
    """Only the data says which dtypes the inputs should have."""
    if isinstance(dataset, dict):
        dataset = tf.data.Dataset.from_tensor_slices(dataset)
    columns = getattr(dataset, "element_spec", None)
    if isinstance(columns, dict) and space.encoded_features is None:
        for name in space.features.keys() & columns.keys():
            feature, dtype = space.features[name], columns[name].dtype
            # Keras refuses to concatenate integers that no layer has made floats of.
            if dtype.is_floating or "Identity" not in repr(type(feature.preprocessor)):
                setattr(feature, _DTYPE, dtype.name)
            space.inputs[name] = space._feature_to_input(name, feature)
    return original(space, dataset, *args, **kw)


@around(_SPACE, "get_config")
def _get_config(original: Function, space: Layer) -> dict[str, Any]:
    """A saved `FeatureSpace` must keep the dtypes of its inputs."""
    config = original(space)
    for name, feature in space.features.items():
        config["features"][name][_DTYPE] = getattr(feature, _DTYPE, None)
    return config


@around(_SPACE, "_standardize_feature")
def _load_feature(original: Function, space: Layer, name: str, feature: Any) -> Any:
    """A loaded `FeatureSpace` must get the dtypes of its inputs back."""
    loaded = original(space, name, feature)
    if isinstance(feature, dict):
        setattr(loaded, _DTYPE, feature.get(_DTYPE))
    return loaded
