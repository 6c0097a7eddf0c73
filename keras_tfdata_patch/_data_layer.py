"""The public base class for layers that live in data pipelines."""

import contextlib
import copy
import itertools
import multiprocessing
import os
import secrets
import sys
import threading
import weakref
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._core import context, dtypes, generators, tensors
from keras_tfdata_patch._native import native

_build_lock = threading.RLock()
_thread_numbers = itertools.count()
_this_thread = threading.local()
_process_entropy: dict[int, int] = {}
#: Moves on with each draw from a generator that was sent to this process.
_draws_by_copies = [0]


def _loader_process(home: int) -> int | None:
    """A number for this loader process and epoch, or `None` if it is not one."""
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and (worker := torch_data.get_worker_info()):
        return worker.seed  # New each epoch, and set by `torch.manual_seed`.
    if multiprocessing.current_process().daemon or os.getpid() != home:
        return _process_entropy.setdefault(os.getpid(), secrets.randbits(63))
    return None


def _loader_thread(home: weakref.ref[threading.Thread]) -> int | None:
    """A number for this loader thread, or `None` if it is not one."""
    if threading.current_thread() in (threading.main_thread(), home()):
        return None
    if not hasattr(_this_thread, "number"):
        _this_thread.number = next(_thread_numbers)
    return _this_thread.number


class _WorkerSeedGenerator(keras.random.SeedGenerator):
    """A generator with a stream of its own for each loader thread and process.

    Threads would race for the one counter, and processes would each advance a
    copy of it. Equal generators still draw alike within a worker.
    """

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self._base_seed: int | None = None
        self._home_process = os.getpid()
        self._home_thread = weakref.ref(threading.current_thread())
        self._draws: dict[tuple[int | None, ...], int] = {}
        self._copy: tuple[int, ...] = ()

    def mark_as_copy(self) -> None:
        """Gives it a stream that the copies for earlier tasks have not used.

        Copies that arrive together, as for images and masks, get the same one.
        """
        name = multiprocessing.current_process().name
        self._copy = (*_draws_by_copies, *name.encode())

    def next(self, ordered: bool = True) -> Any:
        if _is_being_traced([]) or keras_internals.get_stateless_scope() is not None:
            return super().next(ordered)
        process = _loader_process(self._home_process)
        worker = process, _loader_thread(self._home_thread), *self._copy
        if worker == (None, None) or context.routing():
            return super().next(ordered)
        _draws_by_copies[0] += bool(self._copy)
        count = self._draws[worker] = self._draws.get(worker, 0) + 1
        if self._base_seed is None:  # Once, since JAX's `fit` may hold the state.
            self._base_seed = generators.base_seed(self)
        stream = generators.mix(self._base_seed, *worker) % (2**31 - 2)
        return keras.ops.convert_to_tensor([stream, count], dtype=self.state.dtype)


def _is_being_traced(leaves: list[Any]) -> bool:
    return (
        native.is_compiling()
        or not tf.executing_eagerly()
        or keras_internals.in_symbolic_scope()
        or any(isinstance(leaf, keras.KerasTensor) for leaf in leaves)
        or any(map(native.is_tracer, leaves))
    )


def _place(value: Any) -> Any:
    """Makes an array a tensor on the current device, if that keeps its dtype."""
    if native.is_tensor(value):
        return _keeping_mask(value, native.to_current_device(value))
    if isinstance(value, np.ndarray) and dtypes.survives_conversion(value.dtype):
        return keras.ops.convert_to_tensor(value, value.dtype.name)
    return value


def _keeping_mask(old: Any, new: Any) -> Any:
    if (mask := keras_internals.get_keras_mask(old)) is not None and new is not old:
        keras_internals.set_keras_mask(new, _place(mask))
    return new


@keras.saving.register_keras_serializable("keras_tfdata_patch")
class DataLayer(keras.Layer):
    """A base class for layers that preprocess or augment data.

    Its inputs are not cast to `compute_dtype`, so cast them yourself. An array
    whose dtype the backend lacks, such as strings, or int64 on JAX, reaches
    `call` as a NumPy array.

    Write `call` with `keras.ops`, and draw with `seed=self.seed_generator`.
    The layer then works in `tf.data`, in Grain, in PyTorch's `DataLoader` and
    in a model, and no thread, worker or epoch repeats another's draws.

    Args:
        seed: An integer, or `None` for a seed that follows
            `keras.utils.set_random_seed`. Layers with the same seed draw alike.
        device: Where to compute when called eagerly on data, as a name for
            `keras.device`. The default keeps preprocessing off the GPU. With
            `None` the layer runs where the model does, as it always does in
            a compiled JAX or TensorFlow step.
        **kwargs: The arguments of `keras.Layer`.

    Example:

    >>> class RandomGain(DataLayer):
    ...     def call(self, x):
    ...         return x * keras.random.uniform((), 1, 2, seed=self.seed_generator)
    >>> dataset = tf.data.Dataset.from_tensors(1.0).repeat(3).map(RandomGain(seed=0))
    >>> len(set(dataset.as_numpy_iterator()))
    3
    """

    _tfdata_places_inputs = True

    def __init__(
        self, seed: int | None = None, device: str | None = "cpu", **kwargs: Any
    ) -> None:
        if device is not None and not isinstance(device, str):
            raise TypeError(
                "`device` must be a name such as 'cpu' or 'gpu:0', or `None` to "
                f"run where the model does. Received: device={device!r}"
            )
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self.seed = seed
        self.device = device
        device_is_cpu = str(device).lower().startswith("cpu")
        # A forked worker cannot read an accelerator, and a draw would wait for it.
        with self._on_device(native.steps_read_cpu_state and device_is_cpu):
            self.seed_generator = _WorkerSeedGenerator(seed, name="seed_generator")
        self._convert_input_args = False

    def _on_device(self, wanted: bool = True) -> contextlib.AbstractContextManager[Any]:
        if wanted and self.device:
            return native.device(self.device)
        return contextlib.nullcontext()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._check_super_called()
        # Loader threads may all make the first call at once.
        with contextlib.nullcontext() if self.built else _build_lock:
            if context.routing() or _is_being_traced(
                keras.tree.flatten((args, kwargs))
            ):
                return super().__call__(*args, **kwargs)
            with self._on_device():
                args, kwargs = keras.tree.map_structure(_place, (args, kwargs))
                return super().__call__(*args, **kwargs)

    def _maybe_build(self, call_spec: Any) -> None:
        if self.built:
            return
        # Keras takes shapes from tensors only, and some inputs are still arrays.
        arrays = {
            name: tensors.with_shapes_only(value)
            for name, value in call_spec.arguments_dict.items()
            if any(hasattr(leaf, "shape") for leaf in keras.tree.flatten(value))
        }
        with_arrays = copy.copy(call_spec)
        with_arrays.tensor_arguments_dict = arrays
        with_arrays.nested_tensor_argument_names = list(arrays)
        super()._maybe_build(with_arrays)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if keras_internals.is_default(self.get_config):
            return config  # Keras has recorded the constructor's arguments.
        return {**config, "seed": self.seed, "device": self.device}

    get_config._is_default = True  # type: ignore[attr-defined]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = super().from_config(config)
        if multiprocessing.parent_process():  # Keras unpickles by way of the config.
            layer.seed_generator.mark_as_copy()
        return layer
