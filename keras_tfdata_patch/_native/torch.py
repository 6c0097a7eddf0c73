"""PyTorch as the native backend."""

import contextlib
import operator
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
    uint8_accumulator = "int32"
    elastic_fields = 2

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

    def count_writes(self, tensor: NativeTensor) -> object:
        if not isinstance(tensor, torch.Tensor):
            return None
        return 0 if tensor.is_inference() else tensor._version

    def needs_all_ranks(self, tensor: NativeTensor) -> bool:
        return hasattr(tensor, "full_tensor")  # A `DTensor`.

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        if dtype == np.float64:
            return bool(keras.ops.empty(0).device.type != "mps")
        return dtype.kind != "u" or dtype.itemsize == 1

    def to_current_device(self, tensor: NativeTensor) -> NativeTensor:
        return keras.ops.convert_to_tensor(tensor, tensor.dtype)


ADAPTER = _Torch()
