"""`Transform`, which calls a pipeline function on one element from any loader."""

import contextlib
import os
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._loaders import elements
from keras_tfdata_patch._loaders.compiled import Compiled

_IMPORTED_IN = os.getpid()
#: How often a function that needs static sizes is traced, before it is refused.
_MOST_TRACES = 16
#: One for all, since two functions may share a layer that is not yet built.
_trace_lock = threading.RLock()

Shapes = tuple[tuple[int | None, ...], ...]


class Transform:
    """Runs a function as `Dataset.map` does, on one element of NumPy arrays.

    Use it in Grain, in PyTorch's `DataLoader`, or to try a pipeline function. The
    function is traced with unknown sizes and optimised, once for each structure,
    dtype, rank and number of channels. Calls are safe in threads, and release the
    GIL. Worker processes must be started with `spawn`.

    An element is an array, a tensor of any backend, a string, a path or a number,
    or tuples and dictionaries of those. A tuple is unpacked into arguments. As in
    NumPy, a list is one array, and a Python number has 64 bits.

    With `rng`, a NumPy generator such as Grain's `random_map` passes, each draw is a
    function of `rng` and of the `seed` arguments of the layers. Without it, each
    call takes a key from PyTorch's generator, or from Python's if PyTorch has not
    been imported.

    Args:
        fn: Whatever `Dataset.map` takes: a function, a layer or a model.

    Example:

    >>> resize = Transform(keras.layers.Resizing(2, 2))
    >>> resize(np.zeros((5, 7, 3), "uint8")).shape
    (2, 2, 3)
    >>> jitter = Transform(lambda x: x + keras.random.uniform(()))
    >>> bool(jitter(1, np.random.default_rng(0)) == jitter(1, np.random.default_rng(0)))
    True
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(
                f"`fn` must be a function, a layer or a model. Received: fn={fn!r}"
            )
        self.fn = fn
        #: For each kind of element, the traces by the shapes that they take.
        self._traces: dict[str, dict[Shapes, Compiled]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fn,)

    def __call__(self, element: Any, rng: np.random.Generator | None = None) -> Any:
        _check_call(rng)
        leaves = elements.to_tensors(element)
        kinds = [(x.dtype.name, _general(x.shape)) for x in leaves]
        kind = repr(elements.pack(element, kinds))
        if (compiled := self._find(kind, leaves)) is None:
            with _trace_lock:
                compiled = self._find(kind, leaves) or self._add(kind, element, leaves)
        return compiled(leaves, _new_key(rng) if compiled.draws else None)

    def _find(self, kind: str, leaves: list[Tensor]) -> Compiled | None:
        if not (traces := self._traces.get(kind)):
            return None
        compiled = traces.get(_like(next(iter(traces)), leaves))
        return compiled if compiled and compiled.catch_up() else None

    def _add(self, kind: str, element: Any, leaves: list[Tensor]) -> Compiled:
        def trace(shapes: Shapes) -> Compiled:
            return Compiled(self.fn, elements.spec_of(element, leaves, shapes))

        traces = self._traces.get(kind, {})
        if traces:
            shapes = _like(next(iter(traces)), leaves)
            if len(traces) == _MOST_TRACES and shapes not in traces:
                raise ValueError(
                    f"This function needs static sizes, and has been traced for "
                    f"{_MOST_TRACES} of them. Now it has been given {shapes}. Read "
                    "sizes with `keras.ops.shape(x)` in place of `x.shape`, or resize "
                    "or pad the elements in another `Transform` before it."
                )
            compiled = trace(shapes)
        else:
            shapes, compiled = _most_general(trace, leaves)
        self._traces[kind] = traces | {shapes: compiled}  # Other threads are reading.
        return compiled


def _check_call(rng: object) -> None:
    if os.getpid() != _IMPORTED_IN:
        raise RuntimeError(
            "A `Transform` cannot run in a forked process: TensorFlow has lost its "
            "threads there, and would hang. Start the workers with `spawn`, as in "
            '`DataLoader(..., multiprocessing_context="spawn")`.'
        )
    if not tf.executing_eagerly():
        raise TypeError(
            "A `Transform` takes NumPy arrays, and cannot be traced. Give "
            "`Dataset.map` the function itself, which is `transform.fn`."
        )
    if not (rng is None or isinstance(rng, np.random.Generator)):
        raise TypeError(
            "A `Transform` takes one element, and then a `numpy.random.Generator`. "
            "To pass several arguments, make a tuple of them: `transform((x, y))`. "
            f"Received a second argument of type `{type(rng).__name__}`."
        )


def _new_key(rng: np.random.Generator | None) -> int:
    if rng is not None:
        return int(rng.integers(2**63))
    # A `DataLoader` seeds it anew for each worker and epoch, from `torch.manual_seed`.
    if torch := sys.modules.get("torch"):
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    return random.getrandbits(63)


def _general(shape: tf.TensorShape) -> tuple[int | None, ...]:
    """Keeps only a number of channels or of coordinates, as a decoder does."""
    sizes: list[int | None] = [None] * len(shape)
    if len(shape) > 1 and 0 < shape[-1] <= 4:
        sizes[-1] = shape[-1]
    return tuple(sizes)


def _like(pattern: Shapes, leaves: list[Tensor]) -> Shapes:
    """The shapes of `leaves`, with unknown sizes where `pattern` has them."""
    return tuple(
        tuple(
            None if old is None else new
            for old, new in zip(shape, x.shape, strict=True)
        )
        for shape, x in zip(pattern, leaves, strict=True)
    )


def _most_general(
    trace: Callable[[Shapes], Compiled], leaves: list[Tensor]
) -> tuple[Shapes, Compiled]:
    """Traces with no more static sizes than the function needs."""
    general = tuple(_general(x.shape) for x in leaves)
    with contextlib.suppress(Exception):
        return general, trace(general)
    shapes = tuple(tuple(x.shape) for x in leaves)
    compiled = trace(shapes)  # If it fails too, the error is the user's to see.
    for index, shape in enumerate(general):
        for axis in (axis for axis, size in enumerate(shape) if size is None):
            looser = (*shapes[index][:axis], None, *shapes[index][axis + 1 :])
            tried = (*shapes[:index], looser, *shapes[index + 1 :])
            with contextlib.suppress(Exception):
                shapes, compiled = tried, trace(tried)
    return shapes, compiled
