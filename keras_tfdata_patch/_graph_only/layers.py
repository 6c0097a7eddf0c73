"""Layers for what only a graph has: strings, and ragged and sparse tensors."""

import functools
import inspect
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer
from keras_tfdata_patch._dispatch import context, scopes
from keras_tfdata_patch._dispatch.context import Mode
from keras_tfdata_patch._graph_only import internals
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around, replacing

_ENCODERS = tuple(
    f"keras.layers:{name}"
    for name in """CategoryEncoding Discretization HashedCrossing Hashing IntegerLookup
        StringLookup TextVectorization""".split()
)
# These compute with the native backend, and so give its sparse tensors, if any.
_NATIVE_ENCODERS = (keras.layers.CategoryEncoding, keras.layers.Discretization)


@around((*_ENCODERS, "keras.layers:InputLayer"), "__init__", needed=native.is_foreign)
def accept_ragged_and_sparse(original: Function, *args: Any, **kwargs: Any) -> None:
    """The constructors ask the backend, and so refuse ragged and sparse outputs."""
    names = inspect.signature(original).parameters
    given = dict(zip(names, args, strict=False), **kwargs)
    if context.routing() or not (given.get("ragged") or given.get("sparse")):
        return original(*args, **kwargs)
    with scopes.routed(Mode.BY_ARGUMENTS, eager=tf.executing_eagerly()):
        original(*args, **kwargs)


def _lacking_kind(layer: Layer) -> str | None:
    """The kind of tensor that `layer` returns, if the native backend cannot."""
    if isinstance(layer, keras.layers.TextVectorization):
        return "ragged" if layer._ragged else _lacking_kind(layer._lookup_layer)
    if isinstance(layer, _NATIVE_ENCODERS) and internals.HAS_SPARSE_TENSORS:
        return None
    return "sparse" if layer.sparse else None


@replacing(_ENCODERS, "call", needed=native.is_foreign)
def refuse_native_call(original: Function) -> Function:
    """The native backend has no ragged or sparse tensor to return."""

    @functools.wraps(original)
    def call(self: Layer, *args: Any, **kwargs: Any) -> Any:
        if (kind := _lacking_kind(self)) and not context.routing():
            raise ValueError(
                f"Layer '{self.name}' has `{kind}=True`, and cannot give a {kind} "
                f"tensor on the '{native.name}' backend. Call it in a `tf.data` "
                "function, a `tf.function` or `keras_tfdata_patch.tensorflow_scope()`, "
                f"or make it with `{kind}=False`."
            )
        return original(self, *args, **kwargs)

    return call
