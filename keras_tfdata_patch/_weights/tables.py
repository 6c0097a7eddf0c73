"""Lets pipelines follow the vocabulary of a lookup layer."""

import weakref
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Tensor
from keras_tfdata_patch._weights import captures
from keras_tfdata_patch._weights.following import Dependency


class TableMirror(Dependency):
    """A vocabulary. A table cannot change, so new iterators take the new table."""

    def __init__(self, layer: Layer, attribute: str, table: Any) -> None:
        self._layer, self._attribute = weakref.ref(layer), attribute
        self.name = f"the vocabulary of layer '{layer.name}'"
        self._handles: list[Tensor] = []
        self._note(table)
        self.value = self.replacements = {}

    def _note(self, table: Any) -> None:
        self._table = table
        self._handles.append(
            captures.set_origin(table.resource_handle, weakref.ref(self))
        )

    def refresh(self) -> None:
        old, layer = self._table, self._layer()
        if layer is not None and (table := vars(layer)[self._attribute]) is not old:
            with tf.init_scope():
                self._note(table)
                if _entries(old) != _entries(table):
                    olds, new = map(id, self._handles), self._handles[-1]
                    self.value = self.replacements = dict.fromkeys(olds, new)

    def update(self) -> bool:
        self.refresh()
        return True


def _entries(table: Any) -> dict[Any, Any]:
    if not table.size():  # It cannot be exported before `adapt()`.
        return {}
    return dict(zip(*(x.numpy().tolist() for x in table.export()), strict=True))
