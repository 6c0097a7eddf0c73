"""Blocks that run on one side, or on one device."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._dispatch.context import Mode, NativeCall
from keras_tfdata_patch._patching import installation


@contextlib.contextmanager
def routed(mode: Mode, eager: bool) -> Iterator[None]:
    """Starts routing on this thread, without a new trace."""
    with (
        installation.tracing(),
        context.changed(mode=mode, eager=eager, jax_trace=context.jax_trace()),
    ):
        yield


def natively() -> contextlib.AbstractContextManager[None]:
    """Stops routing for a block, which stays in the graph."""
    return context.changed(mode=Mode.NATIVE)


@contextlib.contextmanager
def outside_graph(native_call: NativeCall | None = None) -> Iterator[None]:
    """Runs a block natively, as if no trace were on."""
    if native_call is None and context.current().native_call is NativeCall.BUILD:
        native_call = NativeCall.BUILD  # It lasts until the layer is built.
    graph = outermost = tf.compat.v1.get_default_graph()
    while outermost.building_function:
        outermost = outermost.outer_graph
    creators = graph._variable_creator_stack
    try:
        # `tf.function`'s variable creator would trace the function again.
        graph._variable_creator_stack = outermost._variable_creator_stack
        with (
            tf.init_scope(),
            context.changed(mode=Mode.NATIVE, native_call=native_call),
        ):
            yield
    finally:
        graph._variable_creator_stack = creators


def pipeline_device() -> contextlib.AbstractContextManager[Any]:
    """Places the ops of a pipeline function on the CPU, unless it chose a device."""
    now = context.current()
    if now.trace is None or not now.trace.in_pipeline or now.eager:
        return contextlib.nullcontext()
    graph = tf.compat.v1.get_default_graph()
    while not graph._device_function_stack:
        if graph is now.trace.graph or not graph.building_function:
            return tf.device("CPU:0")
        graph = graph.outer_graph
    return contextlib.nullcontext()


@contextlib.contextmanager
def tensorflow_scope() -> Iterator[None]:
    """Runs every Keras op and layer as TensorFlow, even on constants.

    It affects the current thread only. Variables stay native. Use it as a
    context manager or, with the parentheses, as a decorator.

    Example:

    >>> with tensorflow_scope():
    ...     ones = keras.ops.ones(2)
    >>> tf.is_tensor(ones)
    True
    """
    with routed(Mode.TENSORFLOW, eager=tf.executing_eagerly()):
        yield


@contextlib.contextmanager
def native_scope() -> Iterator[None]:
    """Runs every Keras op and layer on the native backend, even in a trace.

    On JAX and PyTorch the block cannot take graph tensors. It runs once, when
    the function is traced, so its draws and the weights that it reads become
    constants. Use it as a context manager or, with the parentheses, as a
    decorator.

    Example:

    >>> native = keras.config.backend()
    >>> with tensorflow_scope(), native_scope():
    ...     keras.config.backend() == native
    True
    """
    with context.changed(mode=Mode.NATIVE, native_call=None):
        yield


def named(name: str) -> contextlib.AbstractContextManager[Any]:
    """Puts `name` before the names of new ops, and so into their errors."""
    return tf.name_scope(re.sub(r"[^A-Za-z0-9.]+", "_", name).strip("_") or "function")
