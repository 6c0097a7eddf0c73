"""JAX as the native backend."""

import contextlib
import time
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.export
import keras
import numpy as np

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._native.base import Adapter, NativeTensor

require_attributes({"keras:Model": "_jax_state"})

_SECONDS_TO_WAIT_FOR_A_STEP = 60


def _is_typed_key(value: object) -> bool:
    return isinstance(value, jax.Array) and bool(
        jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    )


class _Jax(Adapter):
    indexed_classes = ("jax._src.array:ArrayImpl",)
    truncates_64_bits = True
    rounds_ties_away = True
    indexes_like_numpy = True
    empties_variables = True

    def __init__(self) -> None:
        #: For each model in `fit`, the last value of each variable, by its `id`.
        self._taken: weakref.WeakKeyDictionary[Any, dict[int, weakref.ref[Any]]]
        self._taken = weakref.WeakKeyDictionary()

    def rank(self) -> int:
        return jax.process_index()

    def process_count(self) -> int:
        return jax.process_count()

    def to_numpy(self, value: NativeTensor) -> Any:
        is_key = _is_typed_key(value)
        return super().to_numpy(jax.random.key_data(value) if is_key else value)

    def is_weak(self, tensor: NativeTensor) -> bool:
        return bool(getattr(tensor, "weak_type", False))

    def is_key(self, value: object) -> bool:
        is_raw_key = isinstance(value, jax.Array) and value.dtype == np.uint32
        return _is_typed_key(value) or is_raw_key

    def folding_constants(self) -> contextlib.AbstractContextManager[Any]:
        return jax.ensure_compile_time_eval()

    def is_tracer(self, value: object) -> bool:
        return isinstance(value, jax.core.Tracer)

    def is_symbolic_dimension(self, value: object) -> bool:
        return bool(jax.export.is_symbolic_dim(value))

    def map_predictions(self, convert: Callable[[Any], Any], result: Any) -> Any:
        return convert(result[0]), *result[1:]

    def value_of(self, variable: keras.Variable) -> NativeTensor:
        deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_STEP
        while (value := super().value_of(variable)) is None:
            if (value := self._value_in_training(variable)) is not None:
                break
            is_taken = any(id(variable) in x for x in list(self._taken.values()))
            if not is_taken or time.monotonic() > deadline:
                raise ValueError(
                    f"Variable '{variable.path}' has no value for `tf.data` to read, "
                    "because a running `fit()` holds it. Make the dataset before "
                    "`fit()`, or in a callback between epochs."
                )
            time.sleep(0.001)  # Another thread is in a step.
        return value

    def note_emptied(self, model: keras.Model) -> None:
        self._taken[model] = {
            id(variable): weakref.ref(variable._value)
            for variable in model.variables
            if variable._value is not None
        }

    def _value_in_training(self, variable: keras.Variable) -> NativeTensor:
        for model, taken in list(self._taken.items()):
            if id(variable) not in taken:
                continue
            candidates = [taken[id(variable)]()]  # Until the first step consumes it.
            for group in ("trainable_variables", "non_trainable_variables"):
                values = (getattr(model, "_jax_state", None) or {}).get(group) or ()
                pairs = zip(getattr(model, group), values, strict=False)
                candidates += [value for owner, value in pairs if owner is variable]
            for value in filter(self.is_readable, candidates):
                try:
                    # A copy, since the next step will delete `value`.
                    return jax.numpy.copy(value).block_until_ready()
                except (RuntimeError, ValueError):
                    continue  # It just has.
        return None

    def is_readable(self, tensor: NativeTensor) -> bool:
        if not isinstance(tensor, jax.Array):
            return tensor is not None
        return not (self.is_tracer(tensor) or tensor.is_deleted())

    def is_on_other_hosts(self, tensor: NativeTensor) -> bool:
        return isinstance(tensor, jax.Array) and not (
            tensor.is_fully_addressable or tensor.is_fully_replicated
        )

    def device(self, name: str) -> contextlib.AbstractContextManager[Any]:
        # Keras would take the first device of all, which only the first host has.
        platform, _, index = name.lower().partition(":")
        try:
            devices = jax.local_devices(backend=platform)
        except RuntimeError:
            if platform != "cpu":
                raise
            return contextlib.nullcontext()  # `JAX_PLATFORMS` has left it out.
        numbered = [device for device in devices if str(device.id) == index]
        return jax.default_device((numbered or devices[int(index or 0) :])[0])

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        return bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)

    def to_current_device(self, tensor: NativeTensor) -> NativeTensor:
        device = jax.config.jax_default_device
        if device is None or not isinstance(tensor, jax.Array):
            return tensor
        if self.is_tracer(tensor) or tensor.devices() == {device}:
            return tensor
        # By way of NumPy, so that the result is not committed to the device.
        return jax.numpy.asarray(np.asarray(tensor), tensor.dtype)


ADAPTER = _Jax()
