"""The public base class for layers that live in data pipelines."""

import contextlib
import copy
import os
import threading
from typing import Any

import keras
import numpy as np

from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import context, tensors
from keras_tfdata_patch._loaders import workers
from keras_tfdata_patch._loaders.workers import WorkerSeedGenerator
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import dtypes

_build_lock = threading.RLock()
#: The process that made the first layer, and so started the backend.
_started_in: list[int] = []


def _refuse_after_fork() -> None:
    if not _started_in:
        _started_in.append(os.getpid())
    elif _started_in[0] != os.getpid() and not native.survives_fork:
        raise RuntimeError(
            f"A `DataLayer` cannot run in a forked process: the '{native.name}' "
            "backend has lost its threads there, and would hang. Start the workers "
            'with `spawn`, as in `DataLoader(..., multiprocessing_context="spawn")`.'
        )


def _is_being_traced(leaves: list[Any]) -> bool:
    return (
        workers.is_being_traced()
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

    Write `call` with `keras.ops` and layers, and draw with `seed=self.seed_generator`.
    The layer then works in `tf.data`, in a `Transform`, in a model and in an eager
    call, and no thread, worker or epoch repeats another's draws. Keras's image
    layers inside it take integer images and masks without a channel axis.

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
        _refuse_after_fork()
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self.seed = seed
        self.device = device
        device_is_cpu = str(device).lower().startswith("cpu")
        # A forked worker cannot read an accelerator, and a draw would wait for it.
        with self._on_device(native.steps_read_cpu_state and device_is_cpu):
            generator = keras.random.SeedGenerator(seed, name="seed_generator")
        self.seed_generator = WorkerSeedGenerator.adopt(generator, workers.Home.here())
        self._convert_input_args = self._has_run = False

    def _on_device(self, wanted: bool = True) -> contextlib.AbstractContextManager[Any]:
        if wanted and self.device:
            return native.device(self.device)
        return contextlib.nullcontext()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._check_super_called()
        before, context.thread.in_data_layer = context.thread.in_data_layer, True
        try:
            return self._call_on_device(*args, **kwargs)
        finally:
            context.thread.in_data_layer = before

    def _call_on_device(self, *args: Any, **kwargs: Any) -> Any:
        if context.routing() or _is_being_traced(keras.tree.flatten((args, kwargs))):
            with contextlib.nullcontext() if self.built else _build_lock:
                return super().__call__(*args, **kwargs)
        _refuse_after_fork()
        # Loader threads may all make the first call, which builds the inner layers.
        with contextlib.nullcontext() if self._has_run else _build_lock:
            self._adopt_generators()
            with self._on_device():
                args, kwargs = keras.tree.map_structure(_place, (args, kwargs))
                outputs = super().__call__(*args, **kwargs)
            if not self._has_run:  # Setting an attribute of a layer is slow.
                self._has_run = True
        return outputs

    def _adopt_generators(self) -> None:
        """In a worker, has the layers inside this one draw as this one does."""
        home = self.seed_generator.home
        if home.worker() is None:
            return
        generators = [
            x for layer in self._flatten_layers() for x in layer._seed_generators
        ]
        if home.other_process() is not None:  # A thread has a global one of its own.
            generators.append(keras_internals.global_seed_generator())
        for generator in generators:
            WorkerSeedGenerator.adopt(generator, home)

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
        if not (context.routing() or workers.is_being_traced()):
            self._adopt_generators()  # Those of the layers that `build` has made.

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if keras_internals.is_default(self.get_config):
            return config  # Keras has recorded the constructor's arguments.
        return {**config, "seed": self.seed, "device": self.device}

    get_config._is_default = True  # type: ignore[attr-defined]
