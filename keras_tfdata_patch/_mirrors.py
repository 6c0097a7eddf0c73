"""CPU copies of native values, which graphs read and which we keep current."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch import _compat, _graphs, _scope, _tensors, _tf_internals
from keras_tfdata_patch._patching import Function, around

if _compat.NATIVE == "torch":
    import torch
elif _compat.NATIVE == "jax":
    import jax

_SECONDS_TO_WAIT_FOR_A_STEP = 60


class Version:
    """Tells whether a native tensor has changed, without keeping it alive."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = weakref.ref(tensor)
        self._writes = _count_writes(tensor)

    def matches(self, tensor: Any) -> bool:
        return self._tensor() is tensor and self._writes == _count_writes(tensor)


def _count_writes(tensor: Any) -> Any:
    if _compat.NATIVE != "torch" or not isinstance(tensor, torch.Tensor):
        return None  # It is immutable.
    # A write through `.data` leaves `_version` alone, hence the checksum.
    word = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    checksum = local.detach().reshape(-1).view(word).sum(dtype=torch.int32).item()
    return 0 if tensor.is_inference() else tensor._version, checksum


# JAX's `fit` takes the values out of the variables for the length of an epoch.
_taken_by: weakref.WeakKeyDictionary[Any, dict[int, weakref.ref[Any]]]
_taken_by = weakref.WeakKeyDictionary()


@around
def note_taken_values(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    _taken_by[model] = {
        id(variable): weakref.ref(variable._value)
        for variable in model.variables
        if variable._value is not None
    }
    return original(model, *args, **kwargs)


def _is_readable(tensor: Any) -> bool:
    if tensor is None or _compat.NATIVE != "jax" or not isinstance(tensor, jax.Array):
        return tensor is not None
    return not (isinstance(tensor, jax.core.Tracer) or tensor.is_deleted())


def _value_in_training(variable: Any) -> Any:
    for model, taken in list(_taken_by.items()):
        if id(variable) not in taken:
            continue
        candidates = [taken[id(variable)]()]  # Until the first step consumes it.
        for group in ("trainable_variables", "non_trainable_variables"):
            values = (getattr(model, "_jax_state", None) or {}).get(group) or ()
            pairs = zip(getattr(model, group), values, strict=False)
            candidates += [value for owner, value in pairs if owner is variable]
        for value in filter(_is_readable, candidates):
            try:
                # A copy, since the next step will delete `value`.
                return jax.numpy.copy(value).block_until_ready()
            except (RuntimeError, ValueError):
                continue  # It just has.
    return None


def native_value(variable: Any) -> Any:
    """The value of `variable`, even in the middle of JAX's `fit`."""
    if variable._value is None and variable._initializer is not None:
        return variable._initializer(variable.shape, dtype=variable._dtype)
    deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_STEP
    while (value := variable._value) is None:
        if (value := _value_in_training(variable)) is not None:
            break
        is_taken = any(id(variable) in taken for taken in list(_taken_by.values()))
        if not is_taken or time.monotonic() > deadline:
            raise ValueError(
                f"Variable '{variable.path}' has no value for `tf.data` to read, "
                "because a running `fit()` holds it. Make the dataset before "
                "`fit()`, or in a callback between epochs."
            )
        time.sleep(0.001)  # Another thread is in a step.
    return value


class Mirror:
    """A CPU resource that follows one attribute of one native object."""

    def __init__(self, owner: Any, attribute: str, value: Any) -> None:
        self._owner, self._attribute = weakref.ref(owner), attribute
        self._lock = threading.Lock()
        self._version = Version(value)
        self._eager_value: Any = None
        # Not `tf.Variable`, which a `tf.distribute` scope would replicate.
        with tf.device("CPU:0"):
            self._resource = _tf_internals.ResourceVariable(
                _tensors.to_numpy(value), trainable=False, name=_graphs.OUR_OPS
            )
        self._spec = tf.TensorSpec(self._resource.shape, self._resource.dtype)

    def refresh(self) -> None:
        """Copies the native value, if it has changed and can be read now."""
        value = getattr(self._owner(), self._attribute, None)
        with self._lock:
            if _is_readable(value) and not self._version.matches(value):
                version = Version(value)
                with tf.init_scope(), tf.device("CPU:0"):
                    self._resource.assign(_tensors.to_numpy(value), read_value=False)
                self._version, self._eager_value = version, None

    def read(self) -> Any:
        """The current value, eagerly or in the graph that is being traced."""
        self.refresh()
        trace = _graphs.current_trace()
        if trace is None or _tf_internals.in_save_context():
            if self._eager_value is None:
                with tf.init_scope(), tf.device("CPU:0"):
                    self._eager_value = self._read_resource()
            return self._eager_value
        if not trace.per_element:
            return _graphs.hidden_argument(trace, self, self._spec, self.read)
        with tf.name_scope(_graphs.OUR_OPS):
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
            with _scope.outside_graph():
                mirrors[key] = Mirror(owner, attribute, get_value())
            weakref.finalize(owner, mirrors.pop, key, None)
    return mirrors[key].read()


def refresh_all() -> None:
    for mirror in mirrors.copy().values():
        mirror.refresh()
