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


def _variables(model: keras.Model, group: str) -> list[keras.Variable]:
    is_of_optimizer = group == "optimizer_variables"
    return model.optimizer.variables if is_of_optimizer else getattr(model, group)


class _Jax(Adapter):
    indexed_classes = ("jax._src.array:ArrayImpl",)
    truncates_64_bits = True
    rounds_ties_away = True
    indexes_like_numpy = True
    empties_variables = True

    def __init__(self) -> None:
        #: The models whose variables have been emptied by `fit` or its kin.
        self._emptied: weakref.WeakSet[keras.Model] = weakref.WeakSet()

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
            held = self._values_in_training(variable)
            for value in filter(self.is_readable, held):
                # A copy, since the next step will delete `value`, if it has not yet.
                with contextlib.suppress(RuntimeError, ValueError):
                    return jax.numpy.copy(value).block_until_ready()
            if (not held and variable._value is None) or time.monotonic() > deadline:
                raise ValueError(
                    f"Variable '{variable.path}' has no value for `tf.data` to read, "
                    "because a running `fit()` holds it. Make the dataset before "
                    "`fit()`, or in a callback between epochs."
                )
            time.sleep(0.001)  # Another thread is in a step.
        return value

    def note_emptied(self, model: keras.Model, groups: list[str]) -> None:
        # Keras keeps the state here too, but only from the end of the first step on.
        self._emptied.add(model)
        model._jax_state = {
            group: [variable._value for variable in _variables(model, group)]
            for group in groups
        }

    def _values_in_training(self, variable: keras.Variable) -> list[NativeTensor]:
        return [
            value
            for model in list(self._emptied)
            for group, values in list((model._jax_state or {}).items())
            for owner, value in zip(_variables(model, group), values, strict=False)
            if owner is variable
        ]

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
