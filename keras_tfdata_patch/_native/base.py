"""The questions that the package asks of a backend, with the usual answers."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._native.host_copies import HostCopy

#: A tensor of the native backend.
NativeTensor: TypeAlias = Any


class Adapter:
    name = keras_internals.NATIVE
    #: False if graphs are the backend's own, so that nothing needs converting.
    is_foreign = True
    #: The classes that stand for a shape, beside tuples.
    shape_types: tuple[type, ...] = (tf.TensorShape,)
    #: The tensor classes whose `__getitem__` has to be patched.
    indexed_classes: tuple[str, ...] = ()
    #: It has no 64-bit tensors by default.
    truncates_64_bits = False
    #: An integer or an empty `...` among index arrays counts, as it does in NumPy.
    indexes_like_numpy = False
    #: Its compiled code checks, at each run, that no function has been replaced.
    guards_compiled_code = False
    #: `fit` takes the values out of the variables while it runs.
    empties_variables = False
    #: Its own weights are tensors, which need no `keras.Variable` around them.
    has_parameters = False
    #: A step that is compiled for an accelerator can read a variable on the CPU.
    steps_read_cpu_state = True
    #: It can compute in a process that was forked after it had started.
    survives_fork = False
    #: The dtype in which it adds up uint8.
    uint8_accumulator = "uint32"
    #: How many fields of noise `elastic_transform` draws for its two axes.
    elastic_fields = 1
    #: `map_coordinates` takes the pixel farther from 0 at a tie, not the even one.
    rounds_ties_away = False
    #: Without a window, `stft` still zeroes what lies beyond `sequence_length`.
    pads_short_frames = False

    # Tensors.

    def is_tensor(self, value: object) -> bool:
        return bool(keras_internals.native_is_tensor(value))

    def to_numpy(self, value: NativeTensor) -> Any:
        return keras_internals.native_to_numpy(value)

    def is_dtype(self, value: object) -> bool:
        """Whether `value` is a dtype object that TensorFlow cannot read."""
        return False

    def is_weak(self, tensor: NativeTensor) -> bool:
        """Whether `tensor` takes its width from the other operand, as `1.0` does."""
        return False

    def is_key(self, value: object) -> bool:
        """Whether `value` is a seed in the backend's own form."""
        return False

    def indexing(
        self, index: Callable[..., Any]
    ) -> contextlib.AbstractContextManager[Any]:
        """Has `index(original, tensor, key)` index native tensors in a block."""
        return contextlib.nullcontext()

    # The backend's own tracing.

    def is_compiling(self) -> bool:
        """Whether the backend's compiler is reading this thread's Python code."""
        return False

    def folding_constants(self) -> contextlib.AbstractContextManager[Any]:
        """Computes ops on constants at once, even while the backend traces."""
        return contextlib.nullcontext()

    def is_tracer(self, value: object) -> bool:
        return False

    def is_symbolic_dimension(self, value: object) -> bool:
        return False

    def may_be_traced_size(self, value: object) -> bool:
        """Whether `value` is a tensor of the kind that a tracer makes of a size."""
        return False

    def stands_for(self, value: object, number: float) -> bool:
        """Whether `value` is what the backend's tracer has made of `number`."""
        return False

    def as_output(self, value: object) -> object:
        """A Python value in the form in which a traced model can return it."""
        return value

    def leaves_backend(self, model: keras.Model, specs: Any) -> bool:
        """Whether its exporters would miss what `model` does with inputs of `specs`."""
        return False

    def map_predictions(self, convert: Callable[[Any], Any], result: Any) -> Any:
        """Converts the outputs in what `predict_step` returns."""
        return convert(result)

    # Variables.

    def value_of(self, variable: keras.Variable) -> NativeTensor:
        """The value of `variable`, even in the middle of `fit`."""
        if variable._value is None and variable._initializer is not None:
            return variable._initializer(variable.shape, dtype=variable._dtype)
        return variable._value

    def note_emptied(self, model: keras.Model, groups: list[str]) -> None:
        """Keeps the values of the `groups` of variables that `fit` is to empty."""

    def is_readable(self, tensor: NativeTensor) -> bool:
        return tensor is not None

    def copy_to_host(self, tensor: NativeTensor) -> HostCopy:
        return HostCopy(tensor, self.to_numpy)

    def is_parameter(self, value: object) -> bool:
        return False

    def watching_parameters(
        self, on_use: Callable[[NativeTensor], None]
    ) -> contextlib.AbstractContextManager[Any]:
        """Reports each parameter from which a block computes a native tensor."""
        return contextlib.nullcontext()

    def is_on_other_hosts(self, tensor: NativeTensor) -> bool:
        """Whether this process cannot get all of `tensor`."""
        return False

    def needs_all_ranks(self, tensor: NativeTensor) -> bool:
        """Whether reading `tensor` waits for the other processes to read it too."""
        return False

    # Backups.

    def rank(self) -> int:
        """Which of the processes that train together this one is."""
        return 0

    def process_count(self) -> int:
        """How many processes train together."""
        return 1

    def get_random_state(self) -> list[Any]:
        """The state of the backend's own generators, as arrays."""
        return []

    def set_random_state(self, state: list[Any]) -> None:
        """The inverse of `get_random_state`."""

    # Devices.

    def device(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """`keras.device`, for a device of this host."""
        return keras.device(name)

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        """Whether an array of numbers keeps `dtype` when it becomes a tensor."""
        return True

    def to_current_device(self, tensor: NativeTensor) -> NativeTensor:
        return tensor
