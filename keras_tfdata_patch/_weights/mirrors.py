"""CPU copies of native values, which graphs read and which we keep current."""

import abc
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._core import captures, scopes, tensors
from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._native import native
from keras_tfdata_patch._native.base import NativeTensor


class Version:
    """Tells whether a native tensor is known to have changed. It holds no tensor."""

    def __init__(self, tensor: NativeTensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._writes = native.count_writes(tensor)

    def matches(self, tensor: NativeTensor) -> bool:
        return self._tensor() is tensor and self._writes == native.count_writes(tensor)


class Mirror(abc.ABC):
    """Follows one attribute of one native object."""

    def __init__(self, owner: object, attribute: str, value: NativeTensor) -> None:
        self._owner, self._attribute = weakref.ref(owner), attribute
        self.name = getattr(owner, "path", None) or getattr(owner, "name", attribute)
        self._lock = threading.Lock()
        self._version = Version(value)
        self._eager_value: Tensor | None = None
        array = self._to_numpy(value)
        self.size = int(array.nbytes)
        self._spec = tf.TensorSpec(array.shape, array.dtype)
        with tf.device("CPU:0"):
            self._create(array)

    @abc.abstractmethod
    def _create(self, array: Any) -> None: ...

    @abc.abstractmethod
    def _write(self, array: Any) -> None: ...

    @abc.abstractmethod
    def _read(self) -> Tensor: ...

    def _to_numpy(self, value: NativeTensor) -> Any:
        if native.is_on_other_hosts(value):
            raise ValueError(
                f"A `tf.data` function reads '{self.name}', which is sharded over "
                "several hosts, so that this one has only a part of it. Give the "
                "weight a replicated layout, create the layer outside the "
                "distribution's scope, or move it into the model."
            )
        return tensors.to_numpy(value)

    @property
    def value(self) -> NativeTensor:
        """The native value, or `None` if it cannot be read now."""
        value = getattr(self._owner(), self._attribute, None)
        return value if native.is_readable(value) else None

    @property
    def is_stale(self) -> bool:
        return (value := self.value) is not None and not self._version.matches(value)

    def refresh(self, thoroughly: bool = False) -> None:
        """Copies the value if it has changed, or `thoroughly`, if it may have."""
        with self._lock:
            may_have_changed = thoroughly and native.hides_writes
            if (value := self.value) is None or not (may_have_changed or self.is_stale):
                return
            version = Version(value)
            with tf.init_scope(), tf.device("CPU:0"):
                self._write(self._to_numpy(value))
            self._version, self._eager_value = version, None

    def read(self) -> Tensor:
        """The current value, eagerly or in the graph that is being traced."""
        trace = captures.current_trace()
        self.refresh(thoroughly=trace is None)
        if trace is None or tf_internals.in_save_context():
            if self._eager_value is None:
                with tf.init_scope(), tf.device("CPU:0"):
                    self._eager_value = self._read()
            return self._eager_value
        if not trace.per_element:
            return captures.hidden_argument(
                trace, self, self._spec, self.read, can_freeze=True
            )
        with tf.name_scope(captures.OUR_OPS):
            return self._read()


class VariableMirror(Mirror):
    """A resource, so that running iterators see each change."""

    def _create(self, array: Any) -> None:
        # Not `tf.Variable`, which a `tf.distribute` scope would replicate.
        self._resource = tf_internals.ResourceVariable(
            array, trainable=False, name=captures.OUR_OPS
        )
        captures.set_source(self._resource.handle, weakref.ref(self))

    def _write(self, array: Any) -> None:
        self._resource.assign(array, read_value=False)

    def _read(self) -> Tensor:
        # The raw op, so that the graph holds the handle and needs nothing else.
        value = tf.raw_ops.ReadVariableOp(
            resource=self._resource.handle, dtype=self._spec.dtype
        )
        value.set_shape(self._spec.shape)
        return value


class AttributeMirror(Mirror):
    """An input that each new iterator gets anew, for what `adapt()` replaces.

    Reading a resource would make the function stateful, which `tf.data` neither
    runs in parallel by itself nor puts into a SavedModel.
    """

    def _create(self, array: Any) -> None:
        self._bytes = array.tobytes()
        self.packed = captures.as_input(tf.constant(array), weakref.ref(self))

    def _write(self, array: Any) -> None:
        if array.tobytes() != self._bytes:
            self._create(array)

    def _read(self) -> Tensor:
        return captures.read_input(self.packed, self._spec)


# By `id`, since variables are unhashable, and a layer must gain no attribute.
mirrors: dict[tuple[int, str], Mirror] = {}
_creation_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # TensorFlow does not survive a fork.
    os.register_at_fork(after_in_child=mirrors.clear)


def read(
    kind: type[Mirror], owner: object, attribute: str, get_value: Callable[[], Any]
) -> Tensor:
    """Reads `owner.attribute` through its mirror, which is made at first use."""
    key = id(owner), attribute
    with _creation_lock:
        if key not in mirrors:
            with scopes.outside_graph():
                mirrors[key] = kind(owner, attribute, get_value())
            weakref.finalize(owner, mirrors.pop, key, None)
    return mirrors[key].read()


def refresh_weights() -> None:
    """Gives all pipelines the present values of the weights that they read.

    Elements that wait in a buffer keep the old values. With weights that PyTorch
    shards over several processes, every process must make the call.

    `assign`, each new iterator and each epoch of `fit` do this by themselves.
    Call it after a write that Keras does not see, such as the step of a PyTorch
    optimizer, if the very next element must have the new values.

    Example:

    >>> scale = keras.Variable(1.0)
    >>> dataset = tf.data.Dataset.from_tensors(3.0).map(lambda x: x * scale)
    >>> _ = scale.assign(2.0)
    >>> refresh_weights()
    >>> float(dataset.get_single_element())
    6.0
    """
    for mirror in mirrors.copy().values():
        mirror.refresh(thoroughly=True)
