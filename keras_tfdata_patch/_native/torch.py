"""PyTorch as the native backend."""

import contextlib
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch

from keras_tfdata_patch._native.base import Adapter, NativeTensor


class _Indexing(torch.overrides.TorchFunctionMode):
    def __init__(self, index: Callable[..., Any]) -> None:
        super().__init__()
        self._index = index

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__getitem__:
            return self._index(operator.getitem, *args)
        return func(*args, **(kwargs or {}))


class _Torch(Adapter):
    shape_types = (*Adapter.shape_types, torch.Size)
    hides_writes = True
    guards_compiled_code = True
    survives_fork = True
    uint8_accumulator = "int32"
    elastic_fields = 2
    pads_short_frames = True

    def is_dtype(self, value: object) -> bool:
        return isinstance(value, torch.dtype)

    def is_weak(self, tensor: NativeTensor) -> bool:
        return not tensor.ndim

    def indexing(
        self, index: Callable[..., Any]
    ) -> contextlib.AbstractContextManager[Any]:
        return _Indexing(index)

    def is_compiling(self) -> bool:
        return bool(torch.compiler.is_compiling())

    def is_symbolic_dimension(self, value: object) -> bool:
        return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)

    def may_be_traced_size(self, value: Any) -> bool:
        return bool(torch.jit.is_tracing() and self.is_tensor(value) and not value.ndim)

    def stands_for(self, value: Any, number: float) -> bool:
        if self.is_symbolic_dimension(value):
            return bool(value == number)  # The exported program checks it too.
        if not self.may_be_traced_size(value):
            return False
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            rounding = 1e-6 if value.is_floating_point() else 0
            return math.isclose(value.item(), number, rel_tol=rounding)

    def as_output(self, value: object) -> object:
        if isinstance(value, int | float) and torch.jit.is_tracing():
            return torch.full((), value)
        return value

    def count_writes(self, tensor: NativeTensor) -> object:
        if not isinstance(tensor, torch.Tensor):
            return None
        return 0 if tensor.is_inference() else tensor._version

    def needs_all_ranks(self, tensor: NativeTensor) -> bool:
        return hasattr(tensor, "full_tensor")  # A `DTensor`.

    def rank(self) -> int:
        ranks = torch.distributed
        is_joined = ranks.is_available() and ranks.is_initialized()
        return int(ranks.get_rank()) if is_joined else 0

    def get_random_state(self) -> list[Any]:
        device = keras.ops.empty((0,)).device
        states = [torch.get_rng_state()]
        if device.type != "cpu":
            states.append(torch.get_device_module(device).get_rng_state(device))
        return [state.numpy() for state in states]

    def set_random_state(self, state: list[Any]) -> None:
        device = keras.ops.empty((0,)).device
        on_cpu, *others = (torch.tensor(x, device="cpu") for x in state)
        torch.set_rng_state(on_cpu)
        for other in others if device.type != "cpu" else ():
            torch.get_device_module(device).set_rng_state(other, device)

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        if dtype == np.float64:
            return bool(keras.ops.empty((0,)).device.type != "mps")
        return dtype.kind != "u" or dtype.itemsize == 1

    def to_current_device(self, tensor: NativeTensor) -> NativeTensor:
        return keras.ops.convert_to_tensor(tensor, tensor.dtype)


ADAPTER = _Torch()
