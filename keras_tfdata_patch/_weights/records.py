"""What a trace has taken from a layer, other than through a mirror."""

import contextlib
import functools
import inspect
import re
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core import captures, context, scopes, tensors
from keras_tfdata_patch._core.aliases import Layer, Tensor
from keras_tfdata_patch._core.context import NativeCall, Topic
from keras_tfdata_patch._native import host_copies, native
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._weights import following, mirrors
from keras_tfdata_patch._weights.following import Source, outdated

#: Attributes that change in the course of things, and that no `call` reads.
_BOOKKEEPING = re.compile(
    r"_.*|built|call_signature_parameters|compiled|loss(_weights)?|steps_per_execution"
    r"|stop_.*|summary|training"
)


def _adapts(layer: Layer) -> bool:
    return any(hasattr(layer, x) for x in ("adapt", "finalize_state", "set_vocabulary"))


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value[:1]))
    is_number = isinstance(value, int | float | np.generic | np.ndarray | tf.Tensor)
    is_tensor = native.is_tensor(value) and not isinstance(value, keras.Variable)
    return value is None or isinstance(value, str) or is_number or is_tensor


def _differ(old: Any, new: Any) -> bool:
    if old is new:
        return False
    if isinstance(old, keras.Variable):
        return True
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) != len(new) or any(map(_differ, old, new))
    old, new = (tensors.to_numpy(x) if tensors.is_foreign(x) else x for x in (old, new))
    return _is_plain(new) and not np.array_equal(old, new)


class Record(Source):
    """The parts and the attributes of one layer, which are fixed in the graph."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.name = weakref.ref(layer), layer.name
        self._parts = self._parts_of(layer)
        held = vars(layer).items()
        self._fixed = {name: x for name, x in held if isinstance(x, keras.Variable)}
        self._attributes: dict[str, Any] = {}

    def add(self, layer: Layer, names: Collection[str]) -> None:
        """Takes the attributes that the trace may have read."""
        self._attributes |= {
            name: value
            for name, value in vars(layer).items()
            if name in names and not _BOOKKEEPING.fullmatch(name) and _is_plain(value)
        }
        for name, value in self._attributes.items() if _adapts(layer) else ():
            if not (name in self._fixed or isinstance(value, int | str)):
                if tensors.is_foreign(value):  # It may be a view of a variable.
                    with scopes.outside_graph():
                        following.record(Folded(layer, name, value))
                self._fixed[name] = value
                if isinstance(value, list | tf.Tensor) and "input_" not in name:
                    context.note(Topic.READS, f"{self.name}.{name}; a change raises")

    @staticmethod
    def _parts_of(layer: Layer) -> dict[int, Any]:
        parts = (
            *layer._trainable_variables,
            *layer._non_trainable_variables,
            *layer._seed_generators,
            *layer._layers,
        )
        return {id(x): x for x in parts if not isinstance(x, keras.layers.InputLayer)}

    def refresh(self) -> None:
        if (layer := self.layer()) is None:
            return
        if (parts := self._parts_of(layer)).keys() != self._parts.keys():
            both = parts | self._parts
            names = {both[key].name for key in parts.keys() ^ self._parts.keys()}
            listed = ", ".join(map(repr, sorted(names)))
            raise outdated(f"Layer '{self.name}' has gained, lost or replaced {listed}")
        for name, old in self._fixed.items():
            if _differ(old, new := vars(layer).get(name)):
                raise outdated(f"Layer '{self.name}' has been given another `{name}`")
            self._fixed[name] = new  # So that it is compared only once.

    def changed_attributes(self) -> list[str]:
        """They may be counters, or meant for another dataset, so no read raises."""
        now = vars(self.layer() or self)
        pairs = self._attributes.items()
        return [name for name, old in pairs if _differ(old, now.get(name, old))]


class TableMirror(Source):
    """A vocabulary. A table cannot change, so new iterators take the new table."""

    def __init__(self, layer: Layer, attribute: str, table: Any) -> None:
        self._layer, self._attribute = weakref.ref(layer), attribute
        self.name = f"the vocabulary of layer '{layer.name}'"
        self._handles: list[Tensor] = []
        self._note(table)
        self.value = self.swaps = {}

    def _note(self, table: Any) -> None:
        self._table = table
        self._handles.append(
            captures.set_source(table.resource_handle, weakref.ref(self))
        )

    def refresh(self) -> None:
        self.update()

    def update(self) -> bool:
        old = self._table
        if (table := getattr(self._layer(), self._attribute, old)) is not old:
            with tf.init_scope():
                self._note(table)
                if _entries(old) != _entries(table):
                    olds, new = map(id, self._handles), self._handles[-1]
                    self.value = self.swaps = dict.fromkeys(olds, new)
        return True


def _entries(table: Any) -> dict[Any, Any]:
    if not table.size():  # It cannot be exported before `adapt()`.
        return {}
    return dict(zip(*(x.numpy().tolist() for x in table.export()), strict=True))


def _is_read(variable: keras.Variable, graph: Any) -> bool:
    if native.is_foreign:
        return (id(variable), "_value") in mirrors.mirrors
    return any(x() is variable._value for x in getattr(graph, "_weak_variables", ()))


def record_layer(
    layer: Layer, is_called: bool, names: Collection[str] = (), known: Any = None
) -> None:
    """Runs when a trace ends, for each layer that it may have used."""
    now = context.current()
    if now.eager or now.trace is None:
        return  # Debug mode runs the layer itself for each element.
    for name, value in vars(layer).items():
        if isinstance(value, tf.lookup.StaticHashTable):
            mirrors.of(
                TableMirror, layer, name, functools.partial(getattr, layer, name)
            )
            is_called = True  # `TextVectorization` calls its lookup past `__call__`.
    if is_called:
        unmirrored = (x for x in vars(layer) if (id(layer), x) not in mirrors.mirrors)
        names = {*names, *unmirrored}
    own = (*layer._trainable_variables, *layer._non_trainable_variables)
    is_used = is_called or (_adapts(layer) and vars(layer).keys() & names)
    if is_used or any(_is_read(variable, now.trace.graph) for variable in own):
        record = known or Record(layer)
        record.add(layer, names)
        following.record(record)


def _named_by(function: Any) -> Iterator[Any]:
    yield getattr(function, "__self__", None)
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield cell.cell_contents
    for name in function.__code__.co_names:
        yield function.__globals__.get(name)


@around
def record_named_layers(
    original: Function, wrapper: Any, func: Function, *args: Any, **kwargs: Any
) -> None:
    """For `map(layer.call)`, and a function that reads `layer.kernel`."""
    original(wrapper, func, *args, **kwargs)
    trace = getattr(wrapper.function.graph, "_tfdata_trace", None)
    if trace is None or not inspect.isfunction(getattr(func, "__func__", func)):
        return
    names = {*func.__code__.co_names}
    known = {id(x.layer()): x for x in trace.records if isinstance(x, Record)}
    with context.changed(trace=trace):
        for layer in (x for x in _named_by(func) if isinstance(x, keras.Layer)):
            is_run = layer is getattr(func, "__self__", None) or "call" in names
            for part in layer._flatten_layers():
                record_layer(part, is_run and part is layer, names, known.get(id(part)))


class Folded(mirrors.Copy):
    """A weight from which native code has computed a constant of the graph."""

    def write(self, value: Tensor) -> None:
        if not host_copies.are_same(self.value, value):
            raise outdated(
                f"'{self.name}', which '{native.name}' code has read, has changed",
                "To follow it, compute with `keras.ops`. Otherwise: ",
            )


def note_native_read(owner: Any, attribute: str = "") -> None:
    """A read in `native_scope()` or in `build` is a constant on purpose."""
    now = context.current()
    is_implicit = now.native_call is NativeCall.RUN_ONCE or context.routing()
    if now.trace is None or now.eager or not is_implicit:
        return

    def record_read() -> None:
        with scopes.outside_graph():
            value = native.value_of(owner) if attribute else owner
            following.record(folded := Folded(owner, attribute, value))
        context.note(Topic.READS, f"{folded.name}, in native code; a change raises")

    now.trace.cleanups.setdefault(id(owner), record_read)
