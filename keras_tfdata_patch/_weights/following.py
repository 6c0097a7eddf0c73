"""Checks what a pipeline has taken from outside, each time that it is read."""

import abc
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._dispatch import context, scopes
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._weights import captures


def outdated(change: str, cure: str = "") -> RuntimeError:
    return RuntimeError(
        f"{change} since a `tf.data` function was traced with it, and the dataset "
        f"cannot follow that. Call `Dataset.map` again after the change, and make "
        f"any `tf.function` in it anew.{cure}"
    )


class Dependency(abc.ABC):
    """Something that a graph has taken, and that may change afterwards."""

    name: str
    #: Is replaced at each change that is followed.
    value: Any = None
    #: If only a new iterator can follow: what it takes for each input, by `id`.
    replacements: Mapping[int, Tensor] | None = None
    #: The dependencies that it is made from.
    parts: Sequence["Dependency"] = ()
    #: `fit` refreshes it between epochs only, which keeps a run repeatable.
    waits_for_epoch = False

    @abc.abstractmethod
    def refresh(self) -> None:
        """Follows a change, or raises. It is called for each new reader."""

    def refresh_running(self) -> None:
        """Follows a change, or raises, before each element of an iterator."""
        self.refresh()


def dependencies_in(leaves: Iterable[object]) -> list[Dependency]:
    """Lists each dependency among `leaves` once, after those it is made from."""
    dependencies = (x for x in leaves if isinstance(x, Dependency))
    return list(dict.fromkeys(x for each in dependencies for x in (*each.parts, each)))


def record(*dependencies: Dependency) -> None:
    """Has each pipeline that runs the traced function check `dependencies`."""
    for trace in context.open_traces():
        trace.records |= dict.fromkeys(dependencies)
        if not trace.per_element and trace.graph is not None:
            # A pipeline may call a `tf.function` that it has not seen being traced.
            again = functools.partial(lambda known: record(*known), trace.records)
            captures.at_each_call(trace, record, again)


def refresh_when_run(dependency: Dependency) -> None:
    """Refreshes `dependency` now, or whenever the function being traced is run."""
    trace = captures.current_trace()
    if tf.executing_eagerly():
        dependency.refresh()
    elif trace is None or tf_internals.in_save_context():
        with scopes.outside_graph():
            dependency.refresh()
    elif any(each.per_element for each in trace.and_parents()):
        record(dependency)
    else:
        captures.at_each_call(trace, dependency, lambda: refresh_when_run(dependency))


class Follower(Dependency):
    """Keeps one iterator up to date. It is made just before the iterator starts."""

    def __init__(self, dependencies: list[Dependency], in_fit: bool) -> None:
        self._running = [x for x in dependencies if not (in_fit and x.waits_for_epoch)]
        for dependency in dependencies:
            dependency.refresh()
        self._taken = {
            x: x.replacements for x in dependencies if x.replacements is not None
        }

    def refresh(self) -> None:
        for dependency in self._running:
            dependency.refresh_running()
        for dependency, replacements in self._taken.items():
            if dependency.replacements is not replacements:
                raise RuntimeError(
                    f"This `tf.data` iterator has {dependency.name}, and cannot follow "
                    "the change that was made since it began. A new iterator does: "
                    "call `iter(dataset)` or `fit` again. To have `fit` make one for "
                    "each epoch, leave out `repeat()` and `steps_per_epoch`."
                )


def _catch_up(iterator: Any) -> None:
    handle = getattr(iterator, "_iterator_resource", None)
    if handle is None:
        handle = getattr(iterator, "_multi_device_iterator_resource", None)
    reading = getattr(handle, "_tfdata_reading", None)
    if reading is not None and reading.stage.contents.dependencies:
        refresh_when_run(reading.follower)


# Every way to fetch an element goes through one of these.
@around(tf_internals.ITERATORS, "get_next_as_optional")
@around(tf_internals.ITERATORS[0], "_next_internal")
@around(tf_internals.ITERATORS[1], "get_next")
def fetch(original: Function, iterator: Any, *args: Any, **kwargs: Any) -> Any:
    """Weights and layers change while one iterator runs."""
    _catch_up(iterator)
    return original(iterator, *args, **kwargs)


@around(tf_internals.ITERATOR_SPECS, "to_tensors")
def pass_to_graph(original: Function, spec: tf.TypeSpec, iterator: Any, /) -> Any:
    """A `tf.function` fetches from the iterator that it is given."""
    _catch_up(iterator)
    return original(spec, iterator)
