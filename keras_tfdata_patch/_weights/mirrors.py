"""CPU copies of native values, which graphs read and which we keep current."""

import abc
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._dispatch import scopes
from keras_tfdata_patch._native import native
from keras_tfdata_patch._native.base import NativeTensor
from keras_tfdata_patch._weights import captures
from keras_tfdata_patch._weights.following import Dependency, outdated


class Copy(Dependency):
    """The value of one attribute of one native object, or of the object itself."""

    def __init__(self, owner: Any, attribute: str, value: NativeTensor) -> None:
        self._owner, self._attribute = weakref.ref(owner), attribute
        name = getattr(owner, "path", None) or getattr(owner, "name", None)
        self.name = name or f"Parameter of shape {tuple(value.shape)}"
        self._lock = threading.Lock()
        self._copy = self._copy_of(value)
        self.value = self._copy.tensor
        self._spec = tf.TensorSpec.from_tensor(self.value)

    @abc.abstractmethod
    def write(self, value: Tensor) -> None: ...

    def _copy_of(self, value: NativeTensor) -> Any:
        if native.is_on_other_hosts(value):
            raise ValueError(
                f"A `tf.data` function reads '{self.name}', which is sharded over "
                "several hosts, so that this one has only a part of it. Give the "
                "weight a replicated layout, create the layer outside the "
                "distribution's scope, or move it into the model."
            )
        return native.copy_to_host(value)

    def _native_value(self) -> NativeTensor:
        """Returns the value that is copied, or `None` if it cannot be read now."""
        value = self._owner()
        value = getattr(value, self._attribute, None) if self._attribute else value
        return value if native.is_readable(value) else None

    def refresh(self) -> None:
        if not self.update():
            raise outdated(f"'{self.name}' has been given another shape or dtype")

    def update(self, has_changed: bool = False) -> bool:
        """Takes the native value. It is `False` if graphs could not read that."""
        with self._lock, scopes.natively():
            if (value := self._native_value()) is None:
                return True
            # All ranks must gather, whichever of them has seen a change.
            has_changed |= native.needs_all_ranks(value)
            if not has_changed and self._copy.matches(value):
                return True
            with tf.init_scope(), tf.device("CPU:0"):
                copy = self._copy_of(value)
                if not self._spec.is_compatible_with(copy.tensor):
                    return False
                self.write(copy.tensor)
            self._copy, self.value = copy, copy.tensor
            return True

    def refresh_running(self) -> None:
        if (value := self._native_value()) is None or self._copy.matches(value):
            return
        if native.needs_all_ranks(value):
            raise RuntimeError(
                f"A running `tf.data` iterator cannot follow '{self.name}', which is "
                "sharded, so that all processes must read it together. Call "
                "`keras_tfdata_patch.refresh_weights()` in each after the update."
            )
        self.refresh()


class Mirror(Copy):
    """A copy that graphs read each time they run, from a TensorFlow variable."""

    waits_for_epoch = True
    _resource: Any = None

    @property
    def handle(self) -> Tensor:
        with self._lock, scopes.outside_graph():
            if self._resource is None:
                self._resource = captures.new_variable(self.value)
                captures.set_origin(self._resource.handle, weakref.ref(self))
        return self._resource.handle

    def write(self, value: Tensor) -> None:
        if self._resource is not None:
            self._resource.assign(value, read_value=False)

    def add_to_graph(self) -> Tensor:
        # The raw op, so that the graph holds the handle and needs nothing else.
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self._spec.dtype)
        value.set_shape(self._spec.shape)
        return value

    def read(self) -> Tensor:
        """The current value, eagerly or in the graph that is being traced."""
        trace, is_saving = captures.current_trace(), tf_internals.in_save_context()
        if trace is None or not trace.per_element:
            self.refresh()
        if trace is None:
            return self.value
        if not (trace.per_element or is_saving):
            return captures.hidden_argument(
                trace, self, self._spec, self.read, can_freeze=True
            )
        with tf.name_scope(captures.OUR_OPS):
            return self.add_to_graph()


class AttributeMirror(Mirror):
    """A copy of a tensor that `adapt()` replaces. It leaves a pipeline stateless."""

    waits_for_epoch = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.input = captures.WritableInput(self.value, weakref.ref(self))

    def write(self, value: Tensor) -> None:
        super().write(value)
        self.input.write(value)

    def add_to_graph(self) -> Tensor:
        if tf_internals.in_save_context():  # A second save reuses the trace.
            return super().add_to_graph()
        return captures.read_input(self.input.packed, self._spec)


# By `id`, since variables are unhashable, and a layer must gain no attribute.
mirrors: dict[tuple[int, str], Any] = {}
_creation_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # TensorFlow does not survive a fork.
    os.register_at_fork(after_in_child=mirrors.clear)


def of(
    kind: Callable[..., Dependency],
    owner: object,
    attribute: str,
    get: Callable[[], Any],
) -> Any:
    """The mirror of `owner.attribute`, which is made at first use from `get()`."""
    key = id(owner), attribute
    with _creation_lock:
        if key not in mirrors or not mirrors[key].update():
            with scopes.outside_graph():
                mirrors[key] = kind(owner, attribute, get())
            weakref.finalize(owner, mirrors.pop, key, None)
    return mirrors[key]


def refresh_weights() -> None:
    """Gives all pipelines the present values of the weights that they read.

    Elements that wait in a buffer keep the old values. With weights that PyTorch
    shards over several processes, every process must make the call.

    `assign` and each read of a dataset do this by themselves, but `fit` takes
    trained weights only once in an epoch. Call it in a callback to take them sooner.

    Example:

    >>> scale = keras.Variable(1.0)
    >>> dataset = tf.data.Dataset.from_tensors(3.0).map(lambda x: x * scale)
    >>> _ = scale.assign(2.0)
    >>> refresh_weights()
    >>> float(dataset.get_single_element())
    6.0
    """
    for mirror in mirrors.copy().values():
        mirror.update()
