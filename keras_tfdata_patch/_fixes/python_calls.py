"""Runs Python code for each element, where Keras asks its users for such code."""

import contextlib
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Tensor, TensorLike
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._dispatch import context, tensors
from keras_tfdata_patch._dispatch.context import Topic
from keras_tfdata_patch._fixes.layers.methods import StandIn
from keras_tfdata_patch._fixes.registry import patches
from keras_tfdata_patch._patching import Function


def run(name: str, function: Function, argument: Tensor, dtypes: Any) -> Any:
    """Calls `function` on NumPy values for each element. It must keep no state."""
    if tf_internals.in_save_context():
        raise ValueError(
            f"{name} is Python code, which a SavedModel cannot hold. Write it with "
            "`tf.strings` or `tf.io`."
        )
    context.note(
        Topic.SPEED, f"{name} runs in Python, so on one core, and only in this process"
    )
    return tf.numpy_function(function, [argument], dtypes, stateful=False)


@patches("keras.layers:TextVectorization", "_preprocess")
def _preprocess(original: Function, layer: Layer, inputs: TensorLike) -> Any:
    """Keras would hand graph tensors to a `standardize` or `split` written in NumPy."""
    callables = {
        f"_{name}": functools.partial(_call, layer, function, in_python)
        for name, function, in_python in (
            ("standardize", layer._standardize, _standardize),
            ("split", layer._split, _split),
        )
        if callable(function)
    }
    return original(StandIn(layer, **callables), inputs)


def _call(layer: Layer, function: Function, in_python: Function, texts: Any) -> Any:
    # Only a call tells what it was written for. NumPy's functions fail in any way.
    with contextlib.suppress(Exception):
        outputs = function(texts)
        if tf.is_tensor(outputs) and (
            tensors.is_symbolic(outputs) or tf.executing_eagerly()
        ):
            return outputs
    return in_python(layer, function, texts)


def _on_strings(layer: Layer, function: Function, texts: Any) -> Any:
    """Calls `function` on an array of `str`, or else on an eager tensor."""
    strings = np.char.decode(np.asarray(texts).astype(np.bytes_), layer._encoding)
    try:
        return function(strings)
    except (AttributeError, TypeError):
        # On TensorFlow, and for `split`, that is what an eager call hands over.
        with contextlib.suppress(Exception):
            return function(tf.constant(texts))
        raise


def _encoded(layer: Layer, strings: Any) -> Any:
    return np.array(
        [x.encode(layer._encoding) if isinstance(x, str) else x for x in strings],
        object,
    )


def _standardize(layer: Layer, function: Function, texts: TensorLike) -> Any:
    if isinstance(texts, tf.RaggedTensor):
        return texts.with_values(_standardize(layer, function, texts.values))

    def standardize(array: Any) -> Any:
        strings = np.asarray(_on_strings(layer, function, array), object)
        return _encoded(layer, strings.flat).reshape(np.shape(array))

    name = f"`standardize` of '{layer.name}'"
    return tf.ensure_shape(run(name, standardize, texts, tf.string), texts.shape)


def _split(layer: Layer, function: Function, texts: Tensor) -> Any:
    def split(array: Any) -> Any:
        words = _on_strings(layer, function, array)
        if isinstance(words, tf.RaggedTensor):
            words = words.to_list()
        rows = words.numpy() if tf.is_tensor(words) else words
        if len(rows) != len(array) or any(isinstance(x, str | bytes) for x in rows):
            raise ValueError("`split` must return a list of tokens for each text.")
        tokens = _encoded(layer, (word for row in rows for word in row))
        return tokens, np.array(list(map(len, rows)), "int64")

    name = f"`split` of '{layer.name}'"
    tokens, lengths = run(name, split, tf.reshape(texts, [-1]), [tf.string, tf.int64])
    tokens = tf.ensure_shape(tokens, [None])
    if not texts.shape.rank:
        return tokens
    return tf.RaggedTensor.from_row_lengths(
        tokens, tf.ensure_shape(lengths, texts.shape)
    )
