"""Which side, native or TensorFlow, the current thread is on."""

import contextlib
import dataclasses
import enum
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._patching import installation


class Mode(enum.Enum):
    NATIVE = enum.auto()
    BY_ARGUMENTS = enum.auto()
    TENSORFLOW = enum.auto()


@dataclasses.dataclass(eq=False)
class Trace:
    """One function that TensorFlow traces, with its branches and loop bodies."""

    parent: "Trace | None"
    #: `tf.data` calls it, once per element.
    per_element: bool = False
    #: It is a pipeline function, or is called by one.
    in_pipeline: bool = False
    #: The transformation can hand it a key with each element.
    gets_keys: bool = False
    graph: Any = None
    #: The dataset whose elements it takes, for as long as the trace lasts.
    dataset: Any = None
    #: A scalar that differs at each execution. It is made by the first draw.
    key: Any = None
    #: What to undo when the trace ends, by `id` of the object concerned.
    cleanups: dict[int, Callable[[], None]] = dataclasses.field(default_factory=dict)
    #: Checks that warn if something that the graph has copied is out of date.
    staleness_checks: list[Callable[[], None]] = dataclasses.field(default_factory=list)


class _State(threading.local):
    # Not Keras's thread-local, which `clear_session()` replaces, and not a
    # `ContextVar`, which follows `asyncio.to_thread` to where there is no graph.
    mode: Mode | None = None
    trace: Trace | None = None
    #: TensorFlow runs eagerly: debug mode, or a scope entered outside any graph.
    eager: bool = False
    #: Inside a layer that runs as TensorFlow.
    in_layer: bool = False
    #: Inside a layer that was written for the native backend's operators.
    native_operators: bool = False
    #: Inside one of Keras's own preprocessing layers, which work without us.
    in_keras_data_layer: bool = False
    #: Inside a layer that runs natively, and must be stopped if it draws.
    expects_no_draw: bool = False
    #: Inside the native `build()` of a layer that is called in a trace.
    building: bool = False
    #: The JAX trace that was current when routing began.
    jax_trace: Any = None


state = _State()


def _jax_trace() -> Any:
    if "jax" not in sys.modules:
        return None
    import jax.extend.core

    core: Any = jax.extend.core
    if not hasattr(core, "get_opaque_trace_state"):
        core = jax.core
    return core.get_opaque_trace_state(convention="nnx")


def routing() -> bool:
    """Whether Keras calls on this thread may go to TensorFlow."""
    if state.mode is None or state.mode is Mode.NATIVE:
        return False
    if tf.executing_eagerly() and not state.eager:
        return False  # `tf.init_scope()` has left the graph.
    # `jax2tf` and `model.export()` trace JAX code inside a TensorFlow trace.
    return state.jax_trace is None or bool(state.jax_trace == _jax_trace())


def in_pipeline() -> bool:
    return state.trace is not None and state.trace.in_pipeline


@contextlib.contextmanager
def changed(**fields: Any) -> Iterator[None]:
    """Sets fields of `state` for the length of a block."""
    before = {name: getattr(state, name) for name in fields}
    try:
        vars(state).update(fields)
        yield
    finally:
        vars(state).update(before)


@contextlib.contextmanager
def routed(mode: Mode, **fields: Any) -> Iterator[None]:
    """Starts routing on this thread."""
    with installation.tracing(), changed(mode=mode, jax_trace=_jax_trace(), **fields):
        yield


@contextlib.contextmanager
def outside_graph(expects_no_draw: bool = False) -> Iterator[None]:
    """Runs a block natively, as if no trace were on."""
    graph = outermost = tf.compat.v1.get_default_graph()
    while outermost.building_function:
        outermost = outermost.outer_graph
    creators = graph._variable_creator_stack
    try:
        # `tf.function`'s variable creator would trace the function again.
        graph._variable_creator_stack = outermost._variable_creator_stack
        with (
            tf.init_scope(),
            changed(mode=Mode.NATIVE, expects_no_draw=expects_no_draw),
        ):
            yield
    finally:
        graph._variable_creator_stack = creators


def pipeline_device() -> contextlib.AbstractContextManager[Any]:
    """The CPU in a pipeline function, unless the function chose a device."""
    if state.trace is None or not state.trace.in_pipeline or state.eager:
        return contextlib.nullcontext()
    graph = tf.compat.v1.get_default_graph()
    while not graph._device_function_stack:
        if graph is state.trace.graph or not graph.building_function:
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
    with changed(mode=Mode.NATIVE, expects_no_draw=False):
        yield
