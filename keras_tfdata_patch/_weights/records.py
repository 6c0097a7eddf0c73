"""What a trace has taken from a layer, other than through a mirror."""

import functools
import re
import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._core import captures, context, scopes, tensors
from keras_tfdata_patch._core.aliases import Layer, Tensor
from keras_tfdata_patch._core.context import NativeCall, Topic
from keras_tfdata_patch._native import host_copies, native
from keras_tfdata_patch._weights import following, mirrors
from keras_tfdata_patch._weights.following import Source

_ADAPTS = ("adapt", "finalize_state", "set_vocabulary")
#: Attributes that change in the course of things, and that no `call` reads.
_BOOKKEEPING = re.compile(
    r"_.*|built|call_signature_parameters|compiled|loss(_weights)?|steps_per_execution"
    r"|stop_.*|summary|training"
)


def _refusal(change: str, cure: str = "") -> RuntimeError:
    return RuntimeError(
        f"{change} since a `tf.data` function was traced with it, and the dataset "
        f"cannot follow that. {cure}Call `Dataset.map` again after the change, and "
        "make any `tf.function` in it anew."
    )


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value[:1]))
    is_number = isinstance(value, int | float | np.generic | np.ndarray | tf.Tensor)
    is_tensor = native.is_tensor(value) and not isinstance(value, keras.Variable)
    return value is None or isinstance(value, str) or is_number or is_tensor


def _differ(old: Any, new: Any) -> bool:
    if old is new:
        return False
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) != len(new) or any(map(_differ, old, new))
    old, new = (tensors.to_numpy(x) if tensors.is_foreign(x) else x for x in (old, new))
    return _is_plain(new) and not np.array_equal(old, new)


class Record(Source):
    """The parts and the attributes of one layer, which are fixed in the graph."""

    def __init__(self, layer: Layer, is_called: bool) -> None:
        self._layer, self.name = weakref.ref(layer), layer.name
        self._parts = self._parts_of(layer)
        self._attributes = {
            name: value
            for name, value in vars(layer).items()
            if is_called and not _BOOKKEEPING.fullmatch(name)
            if (id(layer), name) not in mirrors.mirrors and _is_plain(value)
        }
        adapts = any(hasattr(layer, name) for name in _ADAPTS)
        self._adapted = {
            name: value
            for name, value in self._attributes.items()
            if adapts and not isinstance(value, int | str)
        }
        for name, value in self._adapted.items():
            if isinstance(value, list | tf.Tensor) and not name.startswith("input_"):
                context.note(Topic.FROZEN, f"{self.name}.{name}. A change raises")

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
        if (layer := self._layer()) is None:
            return
        if (parts := self._parts_of(layer)).keys() != self._parts.keys():
            both = parts | self._parts
            names = {both[key].name for key in parts.keys() ^ self._parts.keys()}
            listed = ", ".join(map(repr, sorted(names)))
            raise _refusal(f"Layer '{self.name}' has gained, lost or replaced {listed}")
        for name, old in self._adapted.items():
            if _differ(old, new := vars(layer).get(name)):
                raise _refusal(f"Layer '{self.name}' has been given another `{name}`")
            self._adapted[name] = new  # So that it is compared only once.

    def changed_attributes(self) -> list[str]:
        """They may be counters, or meant for another dataset, so no read raises."""
        now = vars(self._layer() or self)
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
        old = self._table
        if (table := getattr(self._layer(), self._attribute, old)) is not old:
            with tf.init_scope():
                self._note(table)
                if _entries(old) != _entries(table):
                    olds, new = map(id, self._handles), self._handles[-1]
                    self.value = self.swaps = dict.fromkeys(olds, new)


def _entries(table: Any) -> dict[Any, Any]:
    if not table.size():  # It cannot be exported before `adapt()`.
        return {}
    return dict(zip(*(x.numpy().tolist() for x in table.export()), strict=True))


def record_layer(layer: Layer, is_called: bool) -> None:
    """Called when a trace ends, for the layers in it and for their sublayers."""
    if context.current().eager:
        return  # Debug mode, which runs the layer itself for each element.
    for name, value in vars(layer).items():
        if isinstance(value, tf.lookup.StaticHashTable):
            get_table = functools.partial(getattr, layer, name)
            mirrors.of(TableMirror, layer, name, get_table).refresh()
    is_called |= hasattr(
        layer, "set_vocabulary"
    )  # `TextVectorization` skips `__call__`.
    if is_called or layer.built:
        following.record(Record(layer, is_called))


class Folded(mirrors.Copy):
    """A weight from which native code has computed a constant of the graph."""

    def write(self, value: Tensor) -> None:
        if not host_copies.are_same(self.value, value):
            raise _refusal(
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
        context.note(Topic.FROZEN, f"{folded.name}, in native code. A change raises")

    now.trace.cleanups.setdefault(id(owner), record_read)
