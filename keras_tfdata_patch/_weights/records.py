"""What a trace has taken from a layer, other than through a mirror."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Layer
from keras_tfdata_patch._dispatch import context, tensors
from keras_tfdata_patch._dispatch.context import LayerKind, NativeCall, Topic
from keras_tfdata_patch._native import host_copies, native
from keras_tfdata_patch._patching import Function, replacing
from keras_tfdata_patch._weights import following, mirrors
from keras_tfdata_patch._weights.following import Dependency, outdated
from keras_tfdata_patch._weights.tables import TableMirror

_VARIABLES = ("_trainable_variables", "_non_trainable_variables")
_PARTS = (*_VARIABLES, "_seed_generators", "_layers")
_USES = frozenset({"call", "quantized_call", *_VARIABLES})
_NUMBERS = (int, float, np.generic, np.ndarray, tf.Tensor)
_MOST_BYTES = 2**16


def _is_setting(name: str, value: Any) -> bool:
    """Keras's private flags, names and caches change in ordinary use."""
    if not name.startswith("_"):
        return name != "built"
    if isinstance(value, list | tuple):
        return bool(value) and type(value[0]) in (int, float)
    is_number = isinstance(value, (*_NUMBERS, keras.Variable))
    return (is_number or native.is_tensor(value)) and not isinstance(value, bool)


def _adapts(layer: Layer) -> bool:
    names = ("adapt", "finalize_state", "set_vocabulary")
    return any(hasattr(type(layer), name) for name in names)


def _as_array(value: Any) -> Any:
    is_tensor = tensors.is_foreign(value) and not isinstance(value, keras.Variable)
    return tensors.to_numpy(value) if is_tensor and native.is_readable(value) else value


def _kept(value: Any) -> Any:
    """Returns a copy of `value`, if it may be written in place and is small."""
    if isinstance(value, np.ndarray) or tensors.is_foreign(value):
        is_small = getattr(value, "nbytes", _MOST_BYTES) < _MOST_BYTES
        if is_small and isinstance(array := _as_array(value), np.ndarray):
            return array.copy()
    return list(value) if isinstance(value, list) else value


def _differ(old: Any, new: Any) -> bool:
    if old is new:
        return False
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        is_same = all(map(operator.is_, old, new))
        return len(old) != len(new) or (not is_same and any(map(_differ, old, new)))
    pair = _as_array(old), _as_array(new)
    if all(
        isinstance(x, (*_NUMBERS, str)) and not tensors.is_symbolic(x) for x in pair
    ):
        return not host_copies.are_same(*pair)
    return True


def _all_parts(held: dict[str, Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(held.__getitem__, _PARTS))


def _parts_of(held: dict[str, Any]) -> dict[int, Any]:
    # A `Sequential` gains an `InputLayer` when it is built.
    return {
        id(x): x for x in _all_parts(held) if type(x) is not keras.layers.InputLayer
    }


class Record(Dependency):
    """The attributes of one layer that a trace has read, and so has made constants."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self.name = weakref.ref(layer), vars(layer)["name"]
        self._taken: dict[str, Any] = {}
        #: Those that were read where no `convert_weight` would mirror them.
        self._unmirrored: set[str] = set()
        self._is_used = False
        self._parts: dict[int, Any] = {}
        #: The attributes that are state, and not settings: a change of one raises.
        self._state: list[str] = []

    def take(self, layer: Layer, name: str, value: Any) -> None:
        self._is_used |= name in _USES or isinstance(value, keras.Variable)
        if isinstance(value, tf.lookup.StaticHashTable):
            mirrors.of(TableMirror, layer, name, lambda: value)
        elif name not in _USES:
            if name not in self._taken:
                self._taken[name] = _kept(value)
            if context.current().layer is not LayerKind.PREPROCESSING:
                self._unmirrored.add(name)

    def finish(self, layer: Layer) -> None:
        held = vars(layer)
        self._parts, self._ids = _parts_of(held), list(map(id, _all_parts(held)))
        for name, old in list(self._taken.items()):
            is_mirrored = (id(layer), name) in mirrors.mirrors
            # What the trace itself has written is a counter or a cache.
            is_written = _differ(old, held.get(name))
            if is_written or (is_mirrored and name not in self._unmirrored):
                del self._taken[name]
            elif isinstance(old, keras.Variable) or _adapts(layer):
                self._state.append(name)
                if name in ("bin_boundaries", "idf_weights_const"):
                    context.note(Topic.READS, f"{self.name}.{name}; a change raises")
        following.record(self)

    def refresh(self) -> None:
        if (layer := self._layer()) is None:
            return
        held = vars(layer)
        is_changed = self._is_used and list(map(id, _all_parts(held))) != self._ids
        if is_changed and (parts := _parts_of(held)).keys() != self._parts.keys():
            both = parts | self._parts
            names = {both[key].name for key in parts.keys() ^ self._parts.keys()}
            listed = ", ".join(map(repr, sorted(names)))
            raise outdated(f"Layer '{self.name}' has gained, lost or replaced {listed}")
        for name in self._state:
            if _differ(self._taken[name], held.get(name)):
                raise outdated(f"Layer '{self.name}' has been given another `{name}`")

    def changed_attributes(self) -> list[str]:
        """Returns the names of the attributes that differ from what was traced."""
        held = vars(self._layer() or self)
        pairs = self._taken.items()
        return [name for name, old in pairs if _differ(old, held.get(name, old))]

    def watch_settings(self) -> Callable[[], None]:
        """Returns a function that raises if a setting has changed from now on."""
        held = vars(self._layer() or self)
        before = {name: _kept(held.get(name)) for name in self._taken}

        def check() -> None:
            for name in self.changed_attributes():
                if _differ(before[name], held.get(name)):
                    raise outdated(
                        f"A callback has changed `{name}` of layer '{self.name}'",
                        " Then call `fit` again, with `initial_epoch`. Or keep the "
                        "value in a `keras.Variable`, and `assign` to it. That works "
                        "in your own layers, `Dropout` and `GaussianNoise`.",
                    )

        return check


@replacing("keras:Layer", "__getattribute__", while_tracing=True)
def watch_attributes(original: Function) -> Function:
    """What a trace reads from a layer becomes a constant, and may change."""

    # Not a Python function, which `torch.compile` in another thread would inline.
    @functools.lru_cache(maxsize=0)
    def get(layer: Layer, name: str) -> Any:
        value, now = original(layer, name), context.thread.context
        if now.trace is None or now.eager:  # Debug mode runs the layer each time.
            return value
        held = original(layer, "__dict__")
        is_read = name in _USES or (name in held and _is_setting(name, value))
        if is_read and "_layers" in held and is_implicit():  # Else it is being made.
            if id(layer) not in now.trace.layers:
                now.trace.layers[id(layer)] = layer, Record(layer)
            now.trace.layers[id(layer)][1].take(layer, name, value)
        return value

    return get


def is_implicit() -> bool:
    """Whether a read is frozen by the trace, and not on purpose as in `build`."""
    runs_once = context.current().native_call is NativeCall.RUN_ONCE
    return runs_once or context.in_non_native_graph()
