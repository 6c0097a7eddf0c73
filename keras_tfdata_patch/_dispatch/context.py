"""Where the current thread is: on which side, in which trace, in which layer.

All of it is one immutable `Context`. Entering a trace, a layer or a scope puts
a new one in its place, and leaving puts the old one back.
"""

import contextlib
import dataclasses
import enum
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset, Graph, Tensor
from keras_tfdata_patch._native import native


class Mode(enum.Enum):
    """Which side Keras's ops and layers run on."""

    NATIVE = enum.auto()
    BY_ARGUMENTS = enum.auto()
    TENSORFLOW = enum.auto()


class LayerKind(enum.Enum):
    """What the code of a layer was written for."""

    #: `keras.ops`, or TensorFlow itself.
    ORDINARY = enum.auto()
    #: Keras's own `DataLayer`, which switches to TensorFlow by itself.
    PREPROCESSING = enum.auto()
    #: A vocabulary, which is a TensorFlow table on every backend.
    LOOKUP = enum.auto()
    #: `jax.numpy` or `torch`.
    NATIVE_ONLY = enum.auto()


class NativeCall(enum.Enum):
    """Why a layer has left the graph to run natively."""

    #: To be built.
    BUILD = enum.auto()
    #: To run once, on constants. It must be stopped if it draws.
    RUN_ONCE = enum.auto()


class Topic(enum.Enum):
    """What a note for `explain` is about."""

    DRAWS = "draws"
    READS = "reads"
    SPEED = "speed"
    #: It does not change, though the user may think so.
    FROZEN = "frozen"
    #: A resumed run will not repeat it.
    UNSEEDED = "unseeded"
    LOST = "lost"
    #: An op or a layer that has run as TensorFlow. `assert_matches_eager` reads it.
    CALLS = "calls"
    #: A fault of the eager call that the graph does not have. It reads these too.
    MENDS = "mends"


@dataclasses.dataclass(frozen=True)
class Transformation:
    """What `tf.data` is about to trace functions for."""

    #: Takes each traced function that draws, and arranges for its keys.
    on_draw: Callable[[Any], None] | None = None
    #: The function is the body of `for element in dataset`, not preprocessing.
    is_loop_body: bool = False
    #: Even an op of `tf.random` that has no seed must draw from the key.
    keys_every_draw: bool = False


@dataclasses.dataclass(eq=False)
class Trace:
    """The record of one traced function, with its branches and loop bodies."""

    parent: "Trace | None"
    #: `tf.data` calls it, once per element.
    per_element: bool = False
    #: It is a pipeline function, or is called by one.
    in_pipeline: bool = False
    #: It does a pipeline's work, as an export that takes strings or 64 bits does.
    takes_raw_input: bool = False
    #: The transformation can hand it a key with each element.
    gets_keys: bool = False
    #: As for `Transformation`.
    keys_every_draw: bool = False
    graph: Graph | None = None
    #: The dataset whose elements it takes, for as long as the trace lasts.
    dataset: Dataset | None = None
    #: A scalar that differs at each execution. It is made by the first draw.
    key: Tensor | None = None
    #: The index of each `vectorized_map` whose function is being traced.
    row_indices: list[Tensor] = dataclasses.field(default_factory=list)
    #: The generators that it draws from, and how.
    draws: list[Any] = dataclasses.field(default_factory=list)
    #: The number of shards and the index, for each `shard` in it.
    shards: frozenset[tuple[int, int]] = frozenset()
    #: An op or a layer has run as TensorFlow in it.
    calls_keras: bool = False
    #: A layer that was given only constants is in its graph, to follow its weights.
    follows_constants: bool = False
    #: Such a layer must run natively instead, since Python code needs its result.
    needs_constants: bool = False
    #: What to undo when the trace ends, by `id` of the object concerned.
    cleanups: dict[int, Callable[[], None]] = dataclasses.field(default_factory=dict)
    #: Each layer that it reads and the record of that, by `id`, until it ends.
    layers: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    #: What it has taken from layers and generators, to be checked at each read.
    records: dict[Any, None] = dataclasses.field(default_factory=dict)
    #: What `explain` says of it, in order and once each.
    notes: dict[tuple[Topic, str], None] = dataclasses.field(default_factory=dict)
    #: The optimiser has rewritten it.
    is_optimized: bool = False

    def and_parents(self) -> Iterator["Trace"]:
        trace: Trace | None = self
        while trace is not None:
            yield trace
            trace = trace.parent


@dataclasses.dataclass(frozen=True, slots=True)
class Context:
    #: `None` outside all traces and scopes.
    mode: Mode | None = None
    trace: Trace | None = None
    #: TensorFlow runs eagerly: debug mode, or a scope entered outside any graph.
    eager: bool = False
    #: The innermost layer that is running as TensorFlow.
    layer: LayerKind | None = None
    native_call: NativeCall | None = None
    transformation: Transformation = Transformation()
    #: Makes the record of the next function that TensorFlow traces.
    new_trace: Callable[[], Trace] | None = None
    #: The JAX trace that was current when routing began.
    jax_trace: object = None


class _Thread(threading.local):
    # Not Keras's thread-local, which `clear_session()` replaces, and not a
    # `ContextVar`, which follows `asyncio.to_thread` to where there is no graph.
    context = Context()
    #: A `DataLayer` is running natively, and its layers must give a pipeline's pixels.
    in_data_layer = False


#: Native hot paths read `thread.context`, to save the call of `current()`.
thread = _Thread()


def current() -> Context:
    return thread.context


@contextlib.contextmanager
def entered(context: Context) -> Iterator[None]:
    """Makes `context` the current one for the length of a block."""
    before = thread.context
    try:
        thread.context = context
        yield
    finally:
        thread.context = before


def changed(**fields: Any) -> contextlib.AbstractContextManager[None]:
    """Enters a copy of the current context with other `fields`."""
    return entered(dataclasses.replace(thread.context, **fields))


def jax_trace() -> object:
    if "jax" not in sys.modules:
        return None
    import jax.extend.core

    core: Any = jax.extend.core
    if not hasattr(core, "get_opaque_trace_state"):
        core = jax.core
    return core.get_opaque_trace_state(convention="nnx")


def routing() -> bool:
    """Whether Keras calls on this thread may go to TensorFlow."""
    context = thread.context
    if context.mode is None or context.mode is Mode.NATIVE:
        return False
    if tf.executing_eagerly() and not context.eager:
        return False  # `tf.init_scope()` has left the graph.
    # `jax2tf` and `model.export()` trace JAX code inside a TensorFlow trace.
    return context.jax_trace is None or bool(context.jax_trace == jax_trace())


def in_pipeline() -> bool:
    """Whether this is a pipeline function, or a function that one calls."""
    trace = thread.context.trace
    return trace is not None and trace.in_pipeline


def in_non_native_graph() -> bool:
    """Whether Keras is routed into a graph that is not the model's own.

    That is any graph on JAX and PyTorch. On TensorFlow it is a pipeline, or an
    export that stands in for one. The rest is the TensorFlow backend at its usual
    work, which we leave alone.
    """
    return routing() and (native.is_foreign or in_pipeline() or _takes_raw_input())


def _takes_raw_input() -> bool:
    return any(trace.takes_raw_input for trace in open_traces())


def open_traces() -> list[Trace]:
    """Returns the function that is being traced, and then each that calls it."""
    trace = thread.context.trace
    return list(trace.and_parents()) if trace else []


def note(topic: Topic, text: str) -> None:
    """Leaves a note for `explain` on the traced function and on its callers."""
    for trace in open_traces():
        trace.notes[topic, text] = None


def note_keras_call(name: str) -> None:
    for trace in open_traces():
        trace.calls_keras, trace.notes[Topic.CALLS, name] = True, None
