"""PyTorch as the native backend."""

import contextlib
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

from keras_tfdata_patch._native import host_copies
from keras_tfdata_patch._native.base import Adapter, NativeTensor

_SMALL_BYTES = 2**20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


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


class _Watching(torch.overrides.TorchFunctionMode):
    def __init__(self, on_use: Callable[[NativeTensor], None]) -> None:
        super().__init__()
        self._on_use = on_use

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(x, torch.Tensor) for x in tf.nest.flatten(result)):
            for argument in tf.nest.flatten((args, kwargs)):
                if isinstance(argument, torch.nn.Parameter):
                    self._on_use(argument)
        return result


def _local(tensor: NativeTensor) -> NativeTensor:
    """The part that this process has, which is all of it except in a `DTensor`."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _bits(tensor: NativeTensor) -> NativeTensor:
    flat = tensor.contiguous().view(-1).as_strided((tensor.numel(),), (1,))
    return flat.view(_INTEGERS.get(tensor.element_size(), torch.int64))


class _HostCopy(host_copies.HostCopy):
    """Fused optimizers and `.data` write without a trace, so it compares bits.

    For that it keeps a clone on the tensor's device. On the CPU, that is the memory
    which TensorFlow reads. It is never the tensor's own, which PyTorch may free.
    """

    def __init__(self, value: NativeTensor) -> None:
        self._clone = _local(value).clone(memory_format=torch.contiguous_format)
        whole = value.full_tensor() if hasattr(value, "full_tensor") else self._clone
        dtype = tf.as_dtype(keras.backend.standardize_dtype(value.dtype))
        # By way of the bits, since PyTorch has no NumPy dtype for bfloat16.
        self._array = _bits(whole.detach().cpu()).numpy().view(dtype.as_numpy_dtype)
        self.tensor = host_copies.view_as_tensor(self._array.reshape(value.shape))
        self._view = None
        is_plain = value.is_cpu and not hasattr(value, "full_tensor")
        if is_plain and value.is_contiguous() and value.nbytes < _SMALL_BYTES:
            # Making these views would take far longer than comparing a small weight.
            self._view, self._address = value.detach(), value.data_ptr()
            self._live = _bits(self._view).numpy()

    def matches(self, value: NativeTensor) -> bool:
        if self._is_in_place(value):
            return bool(self._live.tobytes() == self._array.tobytes())
        now, clone = _local(value), self._clone
        if any(
            getattr(now, x) != getattr(clone, x) for x in ("shape", "dtype", "device")
        ):
            return False
        if now.is_cpu:  # NumPy is several times faster at it.
            return host_copies.are_same(_bits(now).numpy(), _bits(clone).numpy())
        return bool(torch.equal(_bits(now), _bits(clone)))

    def _is_in_place(self, value: NativeTensor) -> bool:
        """Whether `value` is still in the memory that `_live` looks at."""
        view = self._view
        if view is None or value.dtype != view.dtype or not value.is_cpu:
            return False
        return bool(value.data_ptr() == self._address and value.is_set_to(view))


class _Torch(Adapter):
    shape_types = (*Adapter.shape_types, torch.Size)
    has_parameters = True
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

    def leaves_backend(self, model: keras.Model, specs: Any) -> bool:
        reads = []

        class FromInput(torch.Tensor):  # Each op hands this class on to its results.
            def numpy(self, **options: Any) -> Any:
                reads.append(self)
                return super().numpy(**options)

            def __array__(self, *_: Any, **__: Any) -> Any:
                return self.numpy(force=True)

            def tolist(self) -> Any:
                return self.numpy(force=True).tolist()

        def example(spec: Any) -> NativeTensor:
            shape = [size or 1 for size in spec.shape]
            return keras.ops.ones(shape, spec.dtype).as_subclass(FromInput)

        with torch.no_grad(), keras.StatelessScope():
            model(*keras.tree.map_structure(example, specs))
        return bool(reads)

    def copy_to_host(self, tensor: NativeTensor) -> host_copies.HostCopy:
        return _HostCopy(tensor)

    def is_parameter(self, value: object) -> bool:
        return isinstance(value, torch.nn.Parameter)

    def watching_parameters(
        self, on_use: Callable[[NativeTensor], None]
    ) -> contextlib.AbstractContextManager[Any]:
        return _Watching(on_use)

    def needs_all_ranks(self, tensor: NativeTensor) -> bool:
        return hasattr(tensor, "full_tensor")  # A `DTensor`.

    def rank(self) -> int:
        return int(torch.distributed.get_rank()) if self.process_count() > 1 else 0

    def process_count(self) -> int:
        ranks = torch.distributed
        is_joined = ranks.is_available() and ranks.is_initialized()
        return int(ranks.get_world_size()) if is_joined else 1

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
        if others and device.type != "cpu":
            torch.get_device_module(device).set_rng_state(others[0], device)

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        if dtype == np.float64:
            return bool(keras.ops.empty((0,)).device.type != "mps")
        return dtype.kind != "u" or dtype.itemsize == 1

    def to_current_device(self, tensor: NativeTensor) -> NativeTensor:
        return keras.ops.convert_to_tensor(tensor, tensor.dtype)


ADAPTER = _Torch()
