"""Makes Keras's answers about the backend and its devices hold in a trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._dispatch import context, scopes, tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around


@around
def answer_tensorflow(original: Function) -> Any:
    return "tensorflow" if context.routing() else original()


def dynamic_backend_name(_: None) -> property:
    """Answers a `DynamicBackend`'s name for each thread, and never switches it."""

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


@around
def also_place_graph_ops(original: Function, device_name: Any) -> Any:
    @contextlib.contextmanager
    def both() -> Iterator[None]:
        with original(device_name), tf.device(device_name.replace("cuda", "gpu")):
            yield

    if isinstance(device_name, str) and context.routing():
        return both()
    return original(device_name)


@around
def skip_graph_tensors(original: Function, tensor: Any, layout: Any) -> Any:
    if context.routing() and any(map(tensors.is_graph_value, tensors.leaves(tensor))):
        return tensor
    return original(tensor, layout)


def new_natively(original: Any) -> Any:
    """Makes a layer natively, since only on JAX does Keras give it its NNX state."""

    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        with scopes.natively():
            return original(cls, *args, **kwargs)

    return staticmethod(new)
