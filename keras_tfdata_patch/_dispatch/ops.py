"""Decides which backend each op call goes to.

An op runs as TensorFlow if it is given something that varies when the graph
runs: a graph tensor, a variable, a seed generator or a function. Given only
constants, it runs natively, once.
"""

import contextlib
import functools
import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch import _older_keras
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import context, scopes, tensors
from keras_tfdata_patch._dispatch.context import Mode
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around, replacing, resolve
from keras_tfdata_patch._tracebacks import hide_own_frames

# Shape inference is always native, and devices have a patch of their own.
_NOT_OPS = frozenset({"compute_output_spec", "device_scope"})
_CUDNN_ONLY = frozenset({"lstm", "gru", "bidirectional_lstm", "bidirectional_gru"})
#: A string that is given to one of these is data. Elsewhere it names an option.
_DATA_PARAMETERS = frozenset("a array fill_value inputs values x x1 x2 xs".split())
_FLAGS = ("SUPPORTS_RAGGED_TENSORS", "SUPPORTS_SPARSE_TENSORS")


@replacing(tuple(keras_internals.TENSORFLOW_MODULES), "__class__", while_tracing=True)
def routed_module_class(module_class: type) -> type:
    """Each op is looked up in a module of the backend, so the module must choose it.

    This returns a class for such modules. Their dictionaries keep the native functions.
    `torch.compile` reads them there, and `mock.patch` can still assign to them.
    """

    # Not `super()`: another thread may restore the class in the middle of a call.
    look_up: Function = module_class.__getattribute__

    class RoutedModule(module_class):
        def __getattribute__(self, name: str) -> Any:
            if name.startswith("__") or not context.routing():
                return look_up(self, name)
            tensorflow_module = keras_internals.TENSORFLOW_MODULES[self.__name__]
            tensorflow_op = vars(tensorflow_module).get(name)
            if name in _FLAGS:
                return tensorflow_op
            if tensorflow_op is None and callable(getattr(keras.ops, name, None)):
                if is_function(vars(self).get(name)):
                    # A native shortcut. Without it, Keras composes the op itself.
                    raise AttributeError(f"TensorFlow has no `{name}` of its own")
            if name in _NOT_OPS or not keras_internals.is_tensorflow_op(tensorflow_op):
                return look_up(self, name)
            return _dispatcher(vars(self).get(name, tensorflow_op), tensorflow_op)

    return RoutedModule


@functools.lru_cache(maxsize=4096)
def _dispatcher(native_op: Function, op: Function) -> Function:
    """Returns a function that calls either `native_op`, or TensorFlow's `op`."""

    @functools.wraps(op)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if not context.routing():  # The caller kept it beyond the trace.
            return native_op(*args, **kwargs)
        if op.__name__ == "is_tensor":
            return _is_tensor(*args, **kwargs)
        if op.__name__ == "convert_to_numpy" and native.is_foreign:
            return _convert_to_numpy(*args, **kwargs)
        try:
            return route(native_op, op, args, kwargs)
        except Exception as error:
            hide_own_frames(error)
            raise

    return dispatch


def route(native_op: Function, op: Function, args: Any, kwargs: Any) -> Any:
    """Runs one call on the side that its arguments need."""
    if native_op is op or needs_tensorflow(op, args, kwargs):
        return run_on_tensorflow(op, args, kwargs)
    args, kwargs = tensors.map_leaves(tensors.to_native, (args, kwargs))
    with scopes.natively():
        return native_op(*args, **kwargs)


def needs_tensorflow(op: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    if context.current().mode is Mode.TENSORFLOW:
        return True
    if "seed" in kwargs and not is_native_seed(kwargs["seed"]):
        return True
    given = dict(zip(_parameters_of(op), args, strict=False)) | kwargs
    data = tensors.leaves([given[name] for name in given.keys() & _DATA_PARAMETERS])
    if any(isinstance(leaf, str | bytes) for leaf in data):
        return True
    return any(map(is_beyond_native, tensors.leaves((args, kwargs))))


@functools.cache
def _parameters_of(op: Function) -> list[str]:
    return list(inspect.signature(op).parameters)


def is_native_seed(seed: Any) -> bool:
    """Whether `seed` is a constant that the native backend accepts."""
    return isinstance(seed, int | np.integer) or native.is_key(seed)


def is_beyond_native(value: Any) -> bool:
    """Whether `value` varies when the graph runs, or only TensorFlow can hold it."""
    if tensors.is_graph_value(value) or is_function(value):
        return True
    if tensors.is_variable(value) or isinstance(value, keras.random.SeedGenerator):
        return True
    return isinstance(value, np.ndarray) and value.dtype.kind in "OSU"


def run_on_tensorflow(op: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    context.note_keras_call(op.__name__)
    if context.in_pipeline():
        # cuDNN cannot run on the CPU, and asking for it initialises the GPU.
        if op.__name__ == "cudnn_ok":
            return False
        if op.__name__ in _CUDNN_ONLY:
            raise NotImplementedError
    with scopes.pipeline_device():
        args, kwargs = convert_arguments(op, args, kwargs)
        if native.is_foreign:
            args, kwargs = tensors.map_leaves(_as_callback, (args, kwargs))
        with context.changed(mode=Mode.TENSORFLOW):
            return call(op, args, kwargs)


def convert_arguments(op: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    return tensors.map_leaves(tensors.to_tensorflow, (args, kwargs))


def call(op: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def _is_tensor(x: Any) -> bool:
    return bool(tf.is_tensor(x) or native.is_tensor(x))


def _convert_to_numpy(x: Any) -> Any:
    if not any(map(tf.is_tensor, tensors.leaves(x))):
        return tensors.to_numpy(x)
    value = tf.get_static_value(x) if tf.is_symbolic_tensor(x) else None
    if value is not None:
        return np.array(value)
    return keras_internals.tensorflow_op("core", "convert_to_numpy")(x)


def is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _as_callback(value: Any) -> Any:
    """Makes the body of a `cond` or a loop run in its caller's mode."""
    if not is_function(value):
        return value
    mode = context.current().mode

    def callback(*args: Any, **kwargs: Any) -> Any:
        with context.changed(mode=mode):
            return tensors.map_leaves(tensors.to_tensorflow, value(*args, **kwargs))

    return callback


@functools.cache
def _tensorflow_ops_by_native_id() -> dict[int, Function]:
    return {
        id(native_op): vars(tensorflow_module)[name]
        for module, tensorflow_module in keras_internals.TENSORFLOW_MODULES.items()
        for name, native_op in vars(resolve(module)).items()
        if keras_internals.is_tensorflow_op(vars(tensorflow_module).get(name))
    }


@around(
    (
        "keras.src.ops.operation:ElementwiseUnaryOperation",
        "keras.src.ops.operation:ElementwiseBinaryOperation",
    ),
    "__call__",
    while_tracing=True,
    needed=_older_keras.HAS_CALL_FN,
)
def route_call_fn(original: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Elementwise op classes take their native function at import."""
    tensorflow_op = (
        _tensorflow_ops_by_native_id().get(id(op.call_fn))
        if context.routing()
        else None
    )
    if tensorflow_op is None or tensors.has_keras_tensor((args, kwargs)):
        return original(op, *args, **kwargs)
    routed = object.__new__(type(op))  # A copy, since other threads may run `op`.
    vars(routed).update(vars(op), call_fn=_dispatcher(op.call_fn, tensorflow_op))
    return original(routed, *args, **kwargs)


@around(
    "keras.ops",
    ("custom_gradient", *["grad"] * _older_keras.HAS_GRAD),
    also=(("keras", "remat"),),
    in_place=True,
    needed=native.is_foreign,
)
@around("keras.ops", "vectorize", in_place=True)
def transform_at_each_call(original: Function, *args: Any, **kwargs: Any) -> Any:
    """These decorators would bind a function to the native backend for good."""
    with scopes.natively() if context.current().mode else contextlib.nullcontext():
        native_op = original(*args, **kwargs)

    @functools.wraps(native_op, updated=())
    def transformed(*inputs: Any, **options: Any) -> Any:
        if not context.routing():
            return native_op(*inputs, **options)
        inputs = tensors.map_leaves(tensors.to_tensorflow, inputs)
        return original(*args, **kwargs)(*inputs, **options)

    return transformed
