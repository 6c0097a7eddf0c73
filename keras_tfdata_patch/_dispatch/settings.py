"""Makes Keras's answers about the backend and its devices hold in a trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch import _older_keras
from keras_tfdata_patch._dispatch import context, scopes, tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around, replacing


@around(
    "keras.config",
    "backend",
    while_tracing=True,
    in_place=True,
    needed=native.is_foreign,
)
def answer_tensorflow(original: Function) -> Any:
    """Code that asks for the backend's name must take TensorFlow's path."""
    return "tensorflow" if context.routing() else original()


@replacing(
    "keras.src.utils.backend_utils:DynamicBackend",
    "_backend",
    while_tracing=True,
    adds=True,
    needed=native.is_foreign,
)
def dynamic_backend_name(_: None) -> property:
    """Built-in layers switch their backend for every thread, and may leave it so."""

    def get(backend: Any) -> str:
        name: str = vars(backend)["_backend"]
        return "tensorflow" if name == native.name and context.routing() else name

    def set_(backend: Any, name: str) -> None:
        if name == "tensorflow" and context.routing():
            if vars(backend).get("_backend") == name:
                return
            name = native.name
        vars(backend)["_backend"] = name

    return property(get, set_)


@around(
    "keras.src.backend", "device_scope", while_tracing=True, needed=native.is_foreign
)
def also_place_graph_ops(original: Function, device_name: Any) -> Any:
    """`keras.device` would place only native ops."""

    @contextlib.contextmanager
    def both() -> Iterator[None]:
        with original(device_name), tf.device(device_name.replace("cuda", "gpu")):
            yield

    if isinstance(device_name, str) and context.routing():
        return both()
    return original(device_name)


@around(
    "keras.src.distribution.distribution_lib",
    "distribute_tensor",
    when=context.routing,
    needed=native.is_foreign,
)
def skip_graph_tensors(original: Function, tensor: Any, layout: Any) -> Any:
    """A native device layout cannot apply to a graph tensor."""
    if any(map(tensors.is_graph_value, tensors.leaves(tensor))):
        return tensor
    return original(tensor, layout)


@replacing(
    "keras:Operation", "__new__", while_tracing=True, needed=_older_keras.USES_NNX
)
def new_natively(original: Any) -> Any:
    """Only on JAX does Keras give a layer its NNX state, so it is made natively."""

    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        with scopes.natively():
            return original(cls, *args, **kwargs)

    return staticmethod(new)
