"""Makes a call again. It works without and with the import."""

import contextlib
import pickle
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from ..cases import as_native, floats, with_few_bins
from ..pinning import pinned_draws


def _add_fixed_weight(layer, *args, original=keras.Layer.add_weight, **kwargs):
    """Each backend has its own initial weights, and JAX is slow to draw them."""

    def fixed(shape, dtype=None):
        return ops.convert_to_tensor(floats(*shape, low=0.1, high=0.9), dtype)

    return original(layer, *args[:1], **kwargs | {"initializer": fixed})


@contextlib.contextmanager
def function_of(call):
    """Yields a function that makes `call`, given a tensor for each of its arrays.

    With it comes whether the call's images have their channels first.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(keras.config.set_image_data_format, "channels_last")
        keras.config.set_image_data_format(call.data_format)
        if call.is_layer or call.name == "ops.image.elastic_transform":
            stack.enter_context(pinned_draws())
            stack.enter_context(
                mock.patch.object(keras.Layer, "add_weight", _add_fixed_weight)
            )
        if call.case:
            function = call.case.function()
        elif call.layer:
            function = with_few_bins(pickle.loads(call.layer))
        else:
            function = call.public
        formats = call.kwargs.get("data_format"), getattr(function, "data_format", None)
        channels_first = "channels_first" in (*formats, call.data_format)
        yield lambda *tensors: call.apply(function, tensors), channels_first


def _as_numpy(value):
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(tf.sparse.reorder(value))
    if isinstance(value, tf.Tensor):
        return np.asarray(value.numpy())
    if ops.is_tensor(value) and not isinstance(value, tf.RaggedTensor):
        dtype = keras.backend.standardize_dtype(value.dtype)
        return ops.convert_to_numpy(value).astype(dtype)
    return value


def as_numpy(outputs):
    """`outputs` in plain containers, with an array for each dense or sparse tensor."""
    if isinstance(outputs, dict):
        return {key: as_numpy(value) for key, value in outputs.items()}
    if isinstance(outputs, list):
        return list(map(as_numpy, outputs))
    if isinstance(outputs, tuple):
        return tuple(map(as_numpy, outputs))
    return _as_numpy(outputs)


def eager_answer(call):
    """What the native backend or NumPy gives, or an error of a class that pickles."""
    try:
        if call.is_beyond_eager:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                function = getattr(np, call.name.removeprefix("ops."))
                return call.apply(function, call.arrays)
        with function_of(call) as (function, _):
            return as_numpy(function(*map(as_native, call.arrays)))
    except Exception as error:
        return RuntimeError(f"{type(error).__name__}: {error}")
