"""CPU copies of native values, which graphs read and which we keep current."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._core import captures, scopes, tensors
from keras_tfdata_patch._native import native


class Version:
    """Tells whether a native tensor has changed, without keeping it alive."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = weakref.ref(tensor)
        self._writes = native.count_writes(tensor)

    def matches(self, tensor: Any) -> bool:
        return self._tensor() is tensor and self._writes == native.count_writes(tensor)


class Mirror:
    """A CPU resource that follows one attribute of one native object."""

    def __init__(self, owner: Any, attribute: str, value: Any) -> None:
        self._owner, self._attribute = weakref.ref(owner), attribute
        self._lock = threading.Lock()
        self._version = Version(value)
        self._eager_value: Any = None
        # Not `tf.Variable`, which a `tf.distribute` scope would replicate.
        with tf.device("CPU:0"):
            self._resource = tf_internals.ResourceVariable(
                tensors.to_numpy(value), trainable=False, name=captures.OUR_OPS
            )
        self._spec = tf.TensorSpec(self._resource.shape, self._resource.dtype)

    def refresh(self) -> None:
        """Copies the native value, if it has changed and can be read now."""
        value = getattr(self._owner(), self._attribute, None)
        with self._lock:
            if native.is_readable(value) and not self._version.matches(value):
                version = Version(value)
                with tf.init_scope(), tf.device("CPU:0"):
                    self._resource.assign(tensors.to_numpy(value), read_value=False)
                self._version, self._eager_value = version, None

    def read(self) -> Any:
        """The current value, eagerly or in the graph that is being traced."""
        self.refresh()
        trace = captures.current_trace()
        if trace is None or tf_internals.in_save_context():
            if self._eager_value is None:
                with tf.init_scope(), tf.device("CPU:0"):
                    self._eager_value = self._read_resource()
            return self._eager_value
        if not trace.per_element:
            return captures.hidden_argument(trace, self, self._spec, self.read)
        with tf.name_scope(captures.OUR_OPS):
            return self._read_resource()

    def _read_resource(self) -> Any:
        # The raw op, so that the graph holds the handle and needs nothing else.
        value = tf.raw_ops.ReadVariableOp(
            resource=self._resource.handle, dtype=self._spec.dtype
        )
        value.set_shape(self._spec.shape)
        return value


# By `id`, since variables are unhashable, and a layer must gain no attribute.
mirrors: dict[tuple[int, str], Mirror] = {}
_creation_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # TensorFlow does not survive a fork.
    os.register_at_fork(after_in_child=mirrors.clear)


def read(owner: Any, attribute: str, get_value: Callable[[], Any]) -> Any:
    """Reads `owner.attribute` through its mirror, which is made at first use."""
    key = id(owner), attribute
    with _creation_lock:
        if key not in mirrors:
            with scopes.outside_graph():
                mirrors[key] = Mirror(owner, attribute, get_value())
            weakref.finalize(owner, mirrors.pop, key, None)
    return mirrors[key].read()


def refresh_all() -> None:
    for mirror in mirrors.copy().values():
        mirror.refresh()
