"""Refuses a change of a weight from which native code has computed a constant."""

from typing import Any

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._dispatch import context, scopes
from keras_tfdata_patch._dispatch.context import Topic
from keras_tfdata_patch._native import host_copies, native
from keras_tfdata_patch._weights import following, mirrors
from keras_tfdata_patch._weights.following import outdated
from keras_tfdata_patch._weights.records import is_implicit


class Folded(mirrors.Copy):
    """A weight from which native code has computed a constant of the graph."""

    def write(self, value: Tensor) -> None:
        if not host_copies.are_same(self.value, value):
            raise outdated(
                f"'{self.name}', which '{native.name}' code has read, has changed",
                " What is computed with `keras.ops` is followed.",
            )


def note_native_read(owner: Any, attribute: str = "") -> None:
    now = context.current()
    if now.trace is None or now.eager or not is_implicit():
        return

    def record_read() -> None:
        with scopes.outside_graph():
            value = native.value_of(owner) if attribute else owner
            following.record(folded := Folded(owner, attribute, value))
        context.note(Topic.READS, f"{folded.name}, in native code; a change raises")

    now.trace.cleanups.setdefault(id(owner), record_read)
