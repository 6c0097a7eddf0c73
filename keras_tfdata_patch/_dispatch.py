"""Decides which backend each op call goes to.

An op runs as TensorFlow if it is given something that varies when the graph
runs: a graph tensor, a variable, a seed generator or a function. Given only
constants, it runs natively, once.
"""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch import _compat, _gaps, _scope, _tensors
from keras_tfdata_patch._patching import Function, around, resolve
from keras_tfdata_patch._scope import Mode, state

# Shape inference is always native, and devices have a patch of their own.
_NOT_OPS = frozenset({"compute_output_spec", "device_scope"})
_CUDNN_ONLY = frozenset({"lstm", "gru", "bidirectional_lstm", "bidirectional_gru"})
_64_BIT = ("int64", "uint64", "float64", "complex128")
_FLAGS = ("SUPPORTS_RAGGED_TENSORS", "SUPPORTS_SPARSE_TENSORS")


def routed_module_class(module_class: type) -> type:
    """A class for backend modules whose ops are chosen per thread and per call.

    The modules' dictionaries keep the native functions. `torch.compile` reads
    them there, and `mock.patch` can still assign to them.
    """

    # Not `super()`: another thread may restore the class in the middle of a call.
    look_up: Function = module_class.__getattribute__

    class RoutedModule(module_class):
        def __getattribute__(self, name: str) -> Any:
            if name.startswith("__") or not _scope.routing():
                return look_up(self, name)
            twin = vars(_compat.TENSORFLOW_TWINS[self.__name__]).get(name)
            if name in _FLAGS:
                return twin
            if twin is None and callable(getattr(keras.ops, name, None)):
                if _is_function(vars(self).get(name)):
                    # A native shortcut. Without it, Keras composes the op itself.
                    raise AttributeError(f"TensorFlow has no `{name}` of its own")
            if name in _NOT_OPS or not _is_backend_function(twin):
                return look_up(self, name)
            native = vars(self).get(name, twin)
            return _dispatcher(native, twin)

    return RoutedModule


def _is_backend_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and value.__module__.startswith(
        "keras.src.backend.tensorflow"
    )


@functools.lru_cache(maxsize=4096)
def _dispatcher(native: Function, twin: Function) -> Function:
    name = twin.__name__

    @functools.wraps(twin)
    def op(*args: Any, **kwargs: Any) -> Any:
        if not _scope.routing():  # The caller kept it beyond the trace.
            return native(*args, **kwargs)
        if name in _EITHER_SIDE and not _compat.ON_TENSORFLOW:
            return _EITHER_SIDE[name](*args, **kwargs)
        if native is twin or _needs_tensorflow(twin, args, kwargs):
            return _run_on_tensorflow(twin, args, kwargs)
        args, kwargs = _tensors.map_leaves(_tensors.to_native, (args, kwargs))
        with _scope.changed(mode=Mode.NATIVE):
            return native(*args, **kwargs)

    return op


def _is_tensor(x: Any) -> bool:
    return bool(tf.is_tensor(x) or _compat.native_is_tensor(x))


def _convert_to_numpy(x: Any) -> Any:
    if not any(map(tf.is_tensor, _tensors.leaves(x))):
        return _tensors.to_numpy(x)
    value = tf.get_static_value(x) if tf.is_symbolic_tensor(x) else None
    if value is not None:
        return np.array(value)
    return vars(_compat.tensorflow_ops("core"))["convert_to_numpy"](x)


_EITHER_SIDE: dict[str, Function] = {
    "is_tensor": _is_tensor,
    "convert_to_numpy": _convert_to_numpy,
}


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_64_bit(value: Any) -> bool:
    """Whether `value` names a 64-bit dtype, or is a `tf.Tensor` that has one."""
    dtype = value.dtype if tf.is_tensor(value) else value
    return isinstance(dtype, str | tf.DType) and dtype in _64_BIT


def _is_native_seed(seed: Any) -> bool:
    """Whether `seed` is a constant that the native backend accepts."""
    return isinstance(seed, int | np.integer) or _tensors.is_jax_key(seed)


def _needs_tensorflow(twin: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    if state.mode is Mode.TENSORFLOW:
        return True
    if "seed" in kwargs and not _is_native_seed(kwargs["seed"]):
        return True
    if twin.__name__ == "convert_to_tensor" and args:
        if any(isinstance(leaf, str | bytes) for leaf in _tensors.leaves(args[0])):
            return True
    return any(map(_beyond_native, _tensors.leaves((args, kwargs))))


def _beyond_native(value: Any) -> bool:
    if _tensors.is_graph_value(value) or _is_function(value):
        return True
    if isinstance(value, keras.Variable | keras.random.SeedGenerator):
        return True
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OSU"
    # JAX would truncate a constant that is meant to match a 64-bit element.
    from_element = isinstance(value, tf.DType) or (
        state.in_layer and isinstance(value, str)
    )
    return _compat.NATIVE == "jax" and from_element and _is_64_bit(value)


def _run_on_tensorflow(twin: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if _scope.in_pipeline():
        # cuDNN cannot run on the CPU, and asking for it initialises the GPU.
        if twin.__name__ == "cudnn_ok":
            return False
        if twin.__name__ in _CUDNN_ONLY:
            raise NotImplementedError
    with _scope.pipeline_device():
        if not _compat.ON_TENSORFLOW:
            args, kwargs = _convert_arguments((args, kwargs))
        with _scope.changed(mode=Mode.TENSORFLOW):
            return _gaps.closed(twin)(*args, **kwargs)


def _convert_arguments(arguments: Any) -> Any:
    arguments = _tensors.map_leaves(_tensors.to_tensorflow, arguments)
    with _scope.changed(mode=Mode.NATIVE):
        keeps_64_bits = _compat.native_keeps_64_bits()
    if not keeps_64_bits and not any(map(_is_64_bit, _tensors.leaves(arguments))):
        arguments = _tensors.map_leaves(_tensors.narrow, arguments)
    return _tensors.map_leaves(_as_callback, arguments)


def _as_callback(value: Any) -> Any:
    """Makes the body of a `cond` or a loop run in its caller's mode."""
    if not _is_function(value):
        return value
    mode = state.mode

    def callback(*args: Any, **kwargs: Any) -> Any:
        with _scope.changed(mode=mode):
            return _tensors.map_leaves(_tensors.to_tensorflow, value(*args, **kwargs))

    return callback


@functools.cache
def _twins_by_native_id() -> dict[int, Function]:
    return {
        id(native): vars(twin_module)[name]
        for module, twin_module in _compat.TENSORFLOW_TWINS.items()
        for name, native in vars(resolve(module)).items()
        if _is_backend_function(vars(twin_module).get(name))
    }


def route_call_fn(original: Function) -> Function:
    """`__getattribute__` for op classes that took their function at import."""

    def get(operation: Any, name: str) -> Any:
        value = original(operation, name)
        if name == "call_fn" and (twin := _twins_by_native_id().get(id(value))):
            return _dispatcher(value, twin)
        return value

    return get


@around
def transform_at_each_call(
    original: Function, f: Any, *args: Any, **kwargs: Any
) -> Any:
    """Makes a decorator such as `custom_gradient` choose its backend late."""
    with _scope.changed(mode=Mode.NATIVE) if state.mode else contextlib.nullcontext():
        native = original(f, *args, **kwargs)

    def transformed(*inputs: Any, **options: Any) -> Any:
        if not _scope.routing():
            return native(*inputs, **options)
        inputs = _tensors.map_leaves(_tensors.to_tensorflow, inputs)
        return original(f, *args, **kwargs)(*inputs, **options)

    return transformed


@around
def answer_tensorflow(original: Function) -> Any:
    return "tensorflow" if _scope.routing() else original()


def dynamic_backend_name(_: None) -> property:
    """`DynamicBackend._backend`, answered per thread and never switched."""

    def get(backend: Any) -> str:
        name: str = vars(backend)["_backend"]
        return "tensorflow" if name == _compat.NATIVE and _scope.routing() else name

    def set_(backend: Any, name: str) -> None:
        if name == "tensorflow" and _scope.routing():
            if vars(backend).get("_backend") == name:
                return
            name = _compat.NATIVE
        vars(backend)["_backend"] = name

    return property(get, set_)


@around
def also_place_graph_ops(original: Function, device_name: Any) -> Any:
    @contextlib.contextmanager
    def both() -> Iterator[None]:
        with original(device_name), tf.device(device_name.replace("cuda", "gpu")):
            yield

    if isinstance(device_name, str) and _scope.routing():
        return both()
    return original(device_name)


@around
def skip_graph_tensors(original: Function, tensor: Any, layout: Any) -> Any:
    if _scope.routing() and any(map(_tensors.is_graph_value, _tensors.leaves(tensor))):
        return tensor
    return original(tensor, layout)
